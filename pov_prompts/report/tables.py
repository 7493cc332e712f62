"""Results as tables in the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, stdev
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from pov_prompts._utils.errors import printable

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


def score_rows(scores: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of an evaluation's table, in percent."""
    entries = [
        (view + ("" if entry["seen"] else " (unseen)"), entry["clips"], entry)
        for view, entry in scores["views"].items()
    ]
    entries.append(("all clips", scores["all"]["clips"], scores["all"]))
    if fused := scores.get("fused"):
        entries.append(("fused", fused["events"], fused))
    parts = [part for part in ("verb", "noun") if part in scores["all"]]
    header = ["view", "n", "top-1", "95% interval", "no prompts", "top-5", "mean class"]
    rows = []
    for name, count, entry in entries:
        action = entry["action"]
        shares = (entry["unprompted"]["top1"], action["top5"], action["mean_class"])
        rows.append(
            [name, str(count), f"{100 * action['top1']:.1f}"]
            + ["-".join(f"{100 * end:.0f}" for end in action["interval"])]
            + [f"{100 * share:.1f}" for share in shares]
            + [f"{100 * entry[p]['top1']:.1f} / {100 * entry[p]['top5']:.1f}" for p in parts]
        )
    return header + [f"{part} top-1 / 5" for part in parts], rows


def score_notes(scores: Mapping[str, Any]) -> list[str]:
    """What a reader must know beside an evaluation's table."""
    notes = ["Scores are in percent. 'no prompts' is the top-1 of the backbone alone."]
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
    return notes + [f"Leak: {leak}" for leak in scores["leaks"]] + [SYNTHETIC] * scores["synthetic"]


def print_scores(scores: Mapping[str, Any]) -> None:
    print_table(*score_rows(scores), score_notes(scores))


def print_comparison(results: Sequence[Mapping[str, Any]]) -> None:
    """A row for each protocol, method and view, with the mean and deviation over seeds."""
    groups = defaultdict(list)
    for result in results:
        groups[result["protocol"], result["method"], result["view"]].append(result)
    columns = [
        (part, top) for part in ("action", "verb", "noun") for top in "15" if part in results[0]
    ]

    def cell(shares: list[float]) -> str:
        spread = f" ± {100 * stdev(shares):.1f}" if len(shares) > 1 else ""
        return f"{100 * mean(shares):.1f}{spread}"

    protocols = list(dict.fromkeys(protocol for protocol, _, _ in groups))
    rows = [
        [*key, *(cell([result[part][f"top{top}"] for result in group]) for part, top in columns)]
        for key, group in sorted(
            groups.items(), key=lambda item: (protocols.index(item[0][0]), item[0][2])
        )
    ]
    seeds = len({result["seed"] for result in results})
    notes = [f"In percent: the mean ± standard deviation over {seeds} seed{'s' * (seeds > 1)}."]
    notes += dict.fromkeys(f"Leak: {leak}" for result in results for leak in result["leaks"])
    header = ["protocol", "method", "view", *(f"{part} top-{top}" for part, top in columns)]
    print_table(header, rows, notes + [SYNTHETIC] * results[0]["synthetic"], text_columns=3)


def print_predictions(results: Iterable[Mapping[str, Any]]) -> None:
    console = _console()
    for result in results:
        times = "".join(f", {key} {result[key]:g} s" for key in ("start", "end") if key in result)
        prompt = "joint prompt" if result["view"] is None else f"view {result['view']}"
        lines = [f"{result['video']} ({prompt}{times})"]
        lines += [f"  {one['probability']:6.1%}  {one['label']}" for one in result["predictions"]]
        console.print(printable("\n".join(lines)), soft_wrap=True)
