"""The installed versions of this package and of the libraries that shape its results."""

import platform

PACKAGE = "pov-prompts"
LIBRARIES = (
    *("torch", "torchvision", "numpy", "av", "pillow", "accelerate"),
    *("timm", "transformers", "pytorchvideo", "peft"),
)


def version_of(package: str) -> str | None:
    from importlib import metadata  # It is slow to import.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    found = {name: version for name in (PACKAGE, *LIBRARIES) if (version := version_of(name))}
    return {"python": platform.python_version(), **found}
