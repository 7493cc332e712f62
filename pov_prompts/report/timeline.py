"""Timed rows as a table, JSON, CSV, WebVTT chapters or a timeline picture.

A row is a dictionary with `start` and `end` in seconds, and a `step` number or a `label`.
"""

import html
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError, listed, printable
from pov_prompts._utils.files import new_files, refuse_existing
from pov_prompts.report.tables import NONE_OF_THESE, print_table

Rows = Sequence[Mapping[str, Any]]
MAX_LANES = 40


def clock(seconds: float) -> str:
    """As hh:mm:ss.ttt."""
    minutes, thousandths = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{thousandths / 1000:06.3f}"


def _title(row: Mapping[str, Any]) -> str:
    """On one line, with no control characters."""
    title = row["label"] if "label" in row else f"Step {row['step']}"
    return NONE_OF_THESE if title is None else printable(" ".join(title.split()))


def print_rows(title: str, rows: Rows) -> None:
    """Print any rows as a table, with times on a clock."""
    print(printable(f"\n{title}:" if rows else f"\n{title}: none"))
    if rows:
        print_table(list(rows[0]), ([_cell(name, row) for name in row] for row in rows))


def print_timelines(timelines: Rows) -> None:
    """Print what `predict --timeline` found."""
    for timeline in timelines:
        views = ("joint prompt" if view is None else view for view in timeline["views"])
        print_rows(f"{timeline['video']} ({', '.join(views)})", timeline["segments"])


def print_offsets(rows: Rows) -> None:
    """Print what `sync` found."""
    cells = (
        [row["video"], "", "cannot tell", ""]
        if row["offset"] is None
        else [
            row["video"],
            row["cue"] or "",
            f"{row['offset']:+.3f}",
            f"{3600 * row['drift']:+.2f}",
        ]
        for row in rows
    )
    print_table(["video", "found from", "starts at (s)", "drift (s/hour)"], cells, text_columns=2)


def _cell(name: str, row: Mapping[str, Any]) -> str:
    if name in ("start", "end", "time"):
        return clock(row[name])
    if name == "label":
        return _title(row)
    return f"{row[name]:.2f}" if isinstance(row[name], float) else str(row[name])


def rounded(rows: Rows) -> list[dict[str, Any]]:
    """To milliseconds, and scores likewise."""
    return [{k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()} for row in rows]


def _json(path: Path, rows: Rows) -> None:
    path.write_text(json.dumps(rounded(rows), indent=2) + "\n", encoding="utf-8")


def _csv(path: Path, rows: Rows) -> None:
    from pov_prompts.data.table import write_table

    header = list(rows[0]) if rows else ["start", "end", "label"]
    write_table(
        path,
        [header, *(["" if c is None else str(c) for c in row.values()] for row in rounded(rows))],
    )


def _vtt(path: Path, rows: Rows) -> None:
    cues = [
        f"{number}\n{clock(row['start'])} --> {clock(row['end'])}\n"
        f"{html.escape(_title(row), quote=False)}\n"
        for number, row in enumerate(sorted(rows, key=lambda row: row["start"]), 1)
    ]
    path.write_text("\n".join(["WEBVTT\n", *cues]), encoding="utf-8")


def _picture(path: Path, rows: Rows) -> None:
    """A lane for each step, so that nothing rests on telling colours apart."""
    from matplotlib.figure import Figure

    end = max((row["end"] for row in rows), default=1)
    unit, size = ("minutes", 60) if end > 300 else ("seconds", 1)
    lanes: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["start"]):
        full = len(lanes) >= MAX_LANES and _title(row) not in lanes
        lane = lanes["(others)" if full else _title(row)]
        lane.append((row["start"] / size, (row["end"] - row["start"]) / size))
    figure = Figure(figsize=(10, 1 + 0.3 * len(lanes)), dpi=150, layout="constrained")
    axes = figure.subplots()
    for index, bars in enumerate(lanes.values()):
        axes.broken_barh(bars, (index - 0.4, 0.8), color=f"C{index % 10}", linewidth=0.3)
    names = [name if len(name) <= 40 else name[:39] + "…" for name in lanes]
    axes.set_yticks(range(len(lanes)), names, parse_math=False)
    axes.set(
        xlabel=f"Time ({unit})", xlim=(0, end / size), ylim=(len(lanes) - 0.4, -0.6), axisbelow=True
    )
    axes.grid(axis="x", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


_WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    ".json": _json,
    ".csv": _csv,
    ".vtt": _vtt,
    ".png": _picture,
    ".svg": _picture,
}


def check_outputs(paths: Sequence[Path], *, overwrite: bool = False) -> None:
    """Raise, before any work is done, if `write_timeline` would refuse one of `paths`."""
    for path in paths:
        if path.suffix.lower() not in _WRITERS:
            raise InputError(f"{path}: the name must end in one of {listed(_WRITERS)}.")
    refuse_existing(*paths, overwrite=overwrite)


def write_timeline(paths: Sequence[Path], rows: Rows, *, overwrite: bool = False) -> None:
    """Write `rows` to each of `paths`, in the format that its suffix names."""
    check_outputs(paths, overwrite=overwrite)
    by_folder = defaultdict(set)
    for path in paths:
        by_folder[path.parent.resolve()].add(path.name)
    with ExitStack() as stack:  # None is moved into place until all are written.
        for folder, names in by_folder.items():
            staging = stack.enter_context(new_files(folder, names, overwrite=overwrite))
            for name in names:
                _WRITERS[Path(name).suffix.lower()](staging / name, rows)
