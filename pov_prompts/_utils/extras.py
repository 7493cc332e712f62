"""Telling the user which extra brings a library that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

EXTRAS = {
    "train": ("accelerate", "av", "PIL", "torchvision", "typer"),
    "timm": ("timm",),
    "pytorchvideo": ("pytorchvideo",),
    "transformers": ("transformers",),
    "peft": ("peft",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "analysis": ("jinja2", "matplotlib", "scipy", "sklearn"),
    "lerobot": ("pyarrow",),
    "rig": ("metaworld",),
}
"""Each extra's libraries, by the names that they are imported under."""


@contextmanager
def naming_extras() -> Iterator[None]:
    """A context or decorator that adds the `pip install` command to a missing library's error."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        for extra, libraries in EXTRAS.items():
            if library in libraries:
                # Double quotes are the only ones that cmd.exe, PowerShell, bash and zsh all take.
                advice = f'This needs {library}. Get it with: pip install "pov-prompts[{extra}]"'
                raise ModuleNotFoundError(advice, name=error.name) from None
        raise
