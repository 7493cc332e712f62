"""Checking that a manifest's footage is from the cameras that it names."""

from collections.abc import Sequence

from torch import Tensor

from pov_prompts._utils.progress import say
from pov_prompts.data.manifest import Row
from pov_prompts.runs.run import Run
from pov_prompts.training.appearance import (
    SAMPLE,
    CameraCheck,
    appearances,
    read_looks,
    spread_over,
)
from pov_prompts.training.reading import Chosen
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import indices_by

THOROUGH = 500
"""How many of each camera's rows `check --run` looks at."""


def _looks(run: Run, rows: Sequence[Row], runtime: Runtime) -> Tensor:
    every = Chosen(run.inputs(rows, cache_bytes=0), range(len(rows)))
    return read_looks(run.model, every, runtime)


def wrong_cameras(
    run: Run, rows: Sequence[Row], runtime: Runtime, view: str | None = None, most: int = SAMPLE
) -> list[str]:
    """A sentence for each known camera whose footage is not its own, judged on `most` of its rows.

    If a camera passes as a whole, its single videos may still be another camera's. `view` overrides
    the rows' own.
    """
    problems, known = [], appearances(run.model)
    for name, members in indices_by([view or row.view for row in rows]).items():
        if name not in known:
            continue
        sample = [rows[members[place]] for place in spread_over(len(members), most)]
        looks = _looks(run, sample, runtime)
        if not (whole := CameraCheck.of(run.model, looks, name)).ok:
            problems.append(str(whole))
            continue
        videos = indices_by([row.video for row in sample]).values()
        checks = {own[0]: CameraCheck.of(run.model, looks[own], name) for own in videos}
        problems += [sample[n].locate(str(check)) for n, check in checks.items() if check.swapped]
    return problems


def warn_of_wrong_cameras(
    run: Run, rows: Sequence[Row], runtime: Runtime, view: str | None = None
) -> None:
    for problem in wrong_cameras(run, rows, runtime, view):
        runtime.say(problem)


def recognised_views(run: Run, rows: Sequence[Row], looks: Tensor) -> list[str | None]:
    """For each row, the known camera that its video is clearly from, if any. It says which."""
    videos = indices_by([row.video for row in rows])
    found = {v: CameraCheck.of(run.model, looks[own], None).looks_like for v, own in videos.items()}
    for name, own in indices_by(list(found.values())).items():
        if name is not None:
            what = "The footage looks" if len(found) == 1 else f"{len(own):,} of the videos look"
            say(f"{what} like that of the camera {name!r}, so its view is used.")
    return [found[row.video] for row in rows]


def views_for(
    run: Run, rows: Sequence[Row], runtime: Runtime, view: str | None = None
) -> list[str | None]:
    """The view for each of a few rows: `view`, or the row's own, or the one that it looks like."""
    warn_of_wrong_cameras(run, rows, runtime, view)
    if view is not None:
        return [view] * len(rows)
    if any(row.view for row in rows) or not appearances(run.model):
        return run.views_of(rows)
    return recognised_views(run, rows, _looks(run, rows, runtime))
