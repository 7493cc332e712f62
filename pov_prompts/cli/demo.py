"""`demo`: the whole workflow on a synthetic scene."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options


def demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for its files.")] = Path("pov-demo"),
    epochs: Annotated[int, typer.Option(help="Of stage 1.", min=1)] = 15,
    repeats: Annotated[int, typer.Option(help="Performances of each action.", min=2)] = 10,
    overwrite: options.Overwrite = False,
) -> None:
    """Film a synthetic scene with five cameras, train on four, and score the head camera."""
    import shlex

    from pov_prompts._utils.files import refuse_existing
    from pov_prompts._utils.progress import say
    from pov_prompts.data.demo import FIXED_VIEWS, write_demo

    run = out / "run"
    refuse_existing(run / "config.json", overwrite=overwrite)
    say(f"Filming a synthetic scene into {out}.")
    if overwrite or not (out / "train.csv").exists():
        write_demo(out, train_repeats=repeats, test_repeats=repeats // 2, overwrite=overwrite)
    recipe = ["--backbone", "mvit-tiny", "--epochs", epochs, "--view-epochs", 2]
    commands = [
        ["train", out / "train.csv", "--views", ",".join(FIXED_VIEWS), *recipe, "--out", run]
        + ["--overwrite"] * overwrite,
        ["evaluate", run, out / "test.csv"],
    ]
    for command in commands:
        arguments = [str(part) for part in command]
        say(f"\n$ pov-prompts {shlex.join(arguments)}")
        context.find_root().command.main(arguments, standalone_mode=False)
