"""Results as tables in the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from pov_prompts._utils.errors import printable

NONE_OF_THESE = "(none of these)"
SYNTHETIC = "These clips are synthetic. The scores say nothing about real footage."


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # A pipe or a file has no edge to wrap at.
        console.width = 10_000
    return console


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    notes: Iterable[str] = (),
    text_columns: int = 1,
) -> None:
    """Print a table that is also valid Markdown, with notes below it."""
    columns = [
        Column(name, justify="left" if i < text_columns else "right", overflow="fold")
        for i, name in enumerate(header)
    ]
    table, console = Table(*columns, box=box.MARKDOWN, show_edge=False), _console()
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)
    for note in notes:
        console.print(printable(note), soft_wrap=True)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _range(ends: Iterable[float]) -> str:
    return "-".join(f"{100 * end:.0f}" for end in ends)


def _resampling(entry: Mapping[str, Any]) -> str:
    if (column := entry.get("grouped_by", "clip")) == "clip":
        return "Intervals take the clips to be independent."
    return f"Intervals resample by {column} ({entry['groups']:,} in all)."


def _entries(scores: Mapping[str, Any]) -> list[tuple[str, int, Mapping[str, Any]]]:
    """The name, size and scores of each row of an evaluation's table."""
    entries = [
        (view + ("" if entry["seen"] else " (unseen)"), entry["clips"], entry)
        for view, entry in scores["views"].items()
    ]
    entries.append(("all clips", scores["all"]["clips"], scores["all"]))
    if fused := scores.get("fused"):
        entries.append(("fused", fused["events"], fused))
    return entries


def score_rows(scores: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of an evaluation's table, in percent."""
    parts = [part for part in ("verb", "noun") if part in scores["all"]]
    rows = [
        [name, str(count), _percent(entry["action"]["top1"]), _range(entry["action"]["interval"])]
        + [_percent(entry["action"][key]) for key in ("top5", "mean_class")]
        + [" / ".join(_percent(entry[part][key]) for key in ("top1", "top5")) for part in parts]
        for name, count, entry in _entries(scores)
    ]
    header = ["view", "n", "top-1", "95% interval", "top-5", "mean class"]
    return header + [f"{part} top-1 / 5" for part in parts], rows


def gain_rows(scores: Mapping[str, Any], baseline: str) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the paired comparison of top-1 with `"before"` or `"against"`."""
    rows = []
    for name, _, entry in _entries(scores):
        if baseline in entry:
            gain = entry[baseline]["gain"]
            points, low, high = (f"{100 * x:+.1f}" for x in (gain["top1"], *gain["interval"]))
            p_value = "< 0.001" if gain["p_value"] < 0.001 else f"{gain['p_value']:.3f}"
            shares = (_percent(entry[key]["top1"]) for key in (baseline, "action"))
            rows.append([name, *shares, points, f"{low} to {high}", p_value])
    sides = ("before", "after") if baseline == "before" else ("other run", "this run")
    return ["view", *sides, "gain", "95% interval", "p"], rows


def before_notes(scores: Mapping[str, Any]) -> list[str]:
    """What was trained for each camera that has a `before`, and what that figure is of."""
    meanings = {
        "joint prompt": "the score as an unseen camera",
        "backbone alone": "the backbone alone",
    }
    views = defaultdict(list)
    for view, entry in scores["views"].items():
        if "before" in entry:
            trained = ", ".join(entry["trained"]) or "nothing"
            views[trained, meanings[entry["before"]["baseline"]]].append(view)
    return [
        f"Trained for {', '.join(names)}: {trained}. 'before' is {meaning}."
        for (trained, meaning), names in views.items()
    ]


def score_notes(scores: Mapping[str, Any]) -> list[str]:
    """What a reader must know beside an evaluation's table."""
    notes = [f"Scores are in percent. {_resampling(scores['all'])}"]
    if scores["backbone_adapted"]:
        notes.append("Adapting changed the backbone. For the gain, use --against the earlier run.")
    if not all(entry["seen"] for entry in scores["views"].values()):
        notes.append("Unseen cameras use the joint prompt.")
    if fused := scores.get("fused"):
        notes.append(f"'fused' scores each event by the {fused['rule']} over its views.")
    if scores["skipped"] or scores["unlabelled"]:
        notes.append(
            f"{scores['scored']} scored, {scores['skipped']} skipped as unreadable, "
            f"{scores['unlabelled']} unlabelled."
        )
    if unknown := scores["unknown_labels"]:
        notes.append(f"The run has no class for {', '.join(unknown)}; those clips count as wrong.")
    if not scores["checked_for_leaks"]:
        notes.append("This run has no record of its training clips, so leaks cannot be found.")
    notes += scores.get("wrong_cameras", ())
    return notes + [f"Leak: {leak}" for leak in scores["leaks"]] + [SYNTHETIC] * scores["synthetic"]


def print_scores(scores: Mapping[str, Any]) -> None:
    print_table(*score_rows(scores), score_notes(scores))
    for baseline, notes in (("before", before_notes(scores)), ("against", [])):
        if baseline in scores["all"]:
            _console().print()
            print_table(*gain_rows(scores, baseline), notes)


def print_comparison(results: Sequence[Mapping[str, Any]]) -> None:
    """A row for each protocol, method and view, with the mean over seeds."""
    groups = defaultdict(list)
    for result in results:
        groups[result["protocol"], result["method"], result["view"]].append(result)
    others = [
        (part, top) for part in ("action", "verb", "noun") for top in "15" if part in results[0]
    ][1:]
    seeds = len({result["seed"] for result in results})

    def cells(group: Sequence[Mapping[str, Any]]) -> list[str]:
        top1 = [result["action"]["top1"] for result in group]
        ends = zip(*(result["action"]["interval"] for result in group), strict=True)
        return (
            [_percent(mean(top1)), _range(map(mean, ends))]
            + [f"{_percent(min(top1))}-{_percent(max(top1))}"] * (seeds > 1)
            + [_percent(mean(result[p][f"top{top}"] for result in group)) for p, top in others]
        )

    protocols = list(dict.fromkeys(protocol for protocol, _, _ in groups))
    rows = [
        [*key, *cells(group)]
        for key, group in sorted(
            groups.items(), key=lambda item: (protocols.index(item[0][0]), item[0][2])
        )
    ]
    notes = [
        f"In percent, as the mean over {seeds} seed{'s' * (seeds > 1)}. The interval is for the "
        "choice of test clips, which all seeds share."
    ]
    notes += dict.fromkeys(f"Leak: {leak}" for result in results for leak in result["leaks"])
    header = ["protocol", "method", "view", "action top-1", "95% interval"]
    header += ["range of seeds"] * (seeds > 1) + [f"{part} top-{top}" for part, top in others]
    print_table(header, rows, notes + [SYNTHETIC] * results[0]["synthetic"], text_columns=3)


def print_predictions(results: Iterable[Mapping[str, Any]]) -> None:
    console = _console()
    for result in results:
        times = "".join(f", {key} {result[key]:g} s" for key in ("start", "end") if key in result)
        prompt = "joint prompt" if result["view"] is None else f"view {result['view']}"
        lines = [f"{result['video']} ({prompt}{times})"]
        lines += ["  This is probably none of the run's classes. The nearest are:"] * result[
            "none_of_these"
        ]
        lines += [f"  {one['probability']:6.1%}  {one['label']}" for one in result["predictions"]]
        console.print(printable("\n".join(lines)), soft_wrap=True)
