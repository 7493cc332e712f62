"""`demo`: the whole workflow on a synthetic scene."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options

UNFILMED = ("lift block", "lower ball", "separate pyramid")


def demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for its files.")] = Path("pov-demo"),
    epochs: Annotated[
        int, typer.Option(help="How many passes stage 1 makes over the clips.", min=1)
    ] = 15,
    repeats: Annotated[
        int, typer.Option(help="How often each action is filmed for training.", min=2)
    ] = 10,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Film a synthetic scene with five cameras, train on four, then add the head camera.

    Example: pov-prompts demo --out pov-demo
    """
    import shlex

    from pov_prompts._utils.errors import listed
    from pov_prompts._utils.files import refuse_existing
    from pov_prompts._utils.progress import say
    from pov_prompts.data.demo import FIXED_VIEWS, HEAD_VIEW, write_demo
    from pov_prompts.data.manifest import Manifest, read_manifest
    from pov_prompts.report.tables import print_scores
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.training.runtime import Runtime

    run, adapted = out / "run", out / "adapted"
    refuse_existing(run / "config.json", adapted / "config.json", overwrite=overwrite)
    say(f"Filming a synthetic scene into {out}.")
    if overwrite or not (out / "train.csv").exists():
        sizes = {
            "train_repeats": repeats,
            "test_repeats": repeats // 2,
            "adapt_repeats": repeats // 2,
        }
        write_demo(out, **sizes, unfilmed=UNFILMED, overwrite=overwrite)
    recipe = ["--backbone", "mvit-tiny", "--epochs", epochs, "--view-epochs", 1, "--no-starter"]
    for command in (
        ["train", out / "train.csv", "--views", ",".join(FIXED_VIEWS), *recipe, "--out", run],
        ["adapt", run, out / "adapt.csv", "--view", HEAD_VIEW, "--out", adapted],
    ):
        arguments = [str(part) for part in command] + ["--overwrite"] * overwrite
        arguments += [] if device == "auto" else ["--device", device]
        say(f"\n$ pov-prompts {shlex.join(arguments)}")
        context.find_root().command.main(arguments, standalone_mode=False)

    say(f"\n$ pov-prompts {shlex.join(['evaluate', str(adapted), str(out / 'test.csv')])}")
    test, runtime = read_manifest(out / "test.csv"), Runtime(device=device)
    loaded = options.load_run(str(adapted))
    scores = evaluate(loaded, test, runtime).scores
    print_scores(scores)
    unfilmed = [row for row in test.rows if row.view == HEAD_VIEW and row.label in UNFILMED]
    for what, found in {
        "all actions": scores,
        f"the actions that it never filmed, {listed(UNFILMED)}": evaluate(
            loaded, Manifest(test.path, unfilmed), runtime
        ).scores,
    }.items():
        first, last = (found["views"][HEAD_VIEW][key]["top1"] for key in ("before", "action"))
        typer.echo(
            f"The head camera scores {first:.0%} before adapting and {last:.0%} after, on {what}."
        )
