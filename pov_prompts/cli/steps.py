"""`steps`: the steps of long videos, with no labels."""

from pathlib import Path
from statistics import median
from typing import Annotated, Any

from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli import long_video_options as long
from pov_prompts.cli.options import AsJson, Device, Overwrite, print_json

Rows = list[dict[str, Any]]


def steps(
    sources: Annotated[
        list[Path],
        Argument(
            help="Features (.npy, .npz or .safetensors), or videos with --run. Several must show "
            "the same task, and then share their steps."
        ),
    ],
    rate: long.Rate = None,
    steps: Annotated[
        int | None, Option(help="How many different steps to find. By default it is chosen.")
    ] = None,
    out: long.Outputs = None,
    as_json: AsJson = False,
    method: Annotated[
        str,
        Option(
            help="auto, or a simpler rival: sticky, ordered, kmeans, spectral, chunks or random.",
            rich_help_panel=long.MORE,
        ),
    ] = "auto",
    model: Annotated[
        str | None,
        Option(
            help="A trained long-video model, whose features are added to the video's own.",
            rich_help_panel=long.MORE,
        ),
    ] = None,
    run: long.Extractor = None,
    view: long.View = None,
    window: long.Window = None,
    stride: long.Stride = None,
    any_extractor: long.AnyExtractor = False,
    seed: long.Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Find the steps of a video, or those that several share, with no labels.

    Example: pov-prompts steps tea1.safetensors tea2.safetensors --out steps.csv
    """
    from pov_prompts import temporal
    from pov_prompts.report import timeline

    files = _files(out or [], sources)
    timeline.check_outputs(
        [path for paths in files.values() for path in paths], overwrite=overwrite
    )
    loaded = None
    if model:
        from pov_prompts.runs.long_videos import load_model

        loaded = load_model(model, device, any_extractor)
    videos = long.read_features(
        sources,
        loaded.config if loaded else None,
        rate=rate,
        run=run,
        view=view,
        window=window,
        stride=stride,
        device=device,
    )
    if loaded:
        videos = [temporal.enriched(loaded, video) for video in videos]
    found = [
        [{"start": step.start, "end": step.end, "step": step.label} for step in segments]
        for segments in temporal.find_shared_steps(videos, steps, method=method, seed=seed)
    ]
    named = dict(zip(map(str, sources), found, strict=True))
    together = [{"video": name} | row for name, rows in named.items() for row in rows]
    rows = together if len(sources) > 1 else found[0]
    for name, paths in files.items():
        timeline.write_timeline(paths, named[name] if name else rows, overwrite=overwrite)
    if as_json:
        print_json(timeline.rounded(rows))
        return
    for name, own in named.items():
        timeline.print_rows(name, own)
    if len(sources) > 1:
        timeline.print_rows("The usual order", _summary(found))


def _files(out: list[Path], sources: list[Path]) -> dict[str | None, list[Path]]:
    """What to write for all the videos, under None, and for each. A timeline shows only one."""
    if len(set(sources)) < len(sources):
        raise InputError("A video is named twice.")
    apart = [p for p in out if len(sources) > 1 and p.suffix.lower() not in (".csv", ".json")]
    if apart and len({source.stem for source in sources}) < len(sources):
        raise InputError(f"Two of the videos would share a {apart[0].suffix} file. Rename one.")
    files: dict[str | None, list[Path]] = {None: [path for path in out if path not in apart]}
    return files | {str(s): [p.with_stem(f"{p.stem}-{s.stem}") for p in apart] for s in sources}


def _summary(found: list[Rows]) -> Rows:
    summary = []
    for step in sorted({row["step"] for rows in found for row in rows}):
        totals = [sum(r["end"] - r["start"] for r in rows if r["step"] == step) for rows in found]
        seconds = list(filter(None, totals))
        summary.append({"step": step, "videos": len(seconds), "usual seconds": median(seconds)})
    return summary
