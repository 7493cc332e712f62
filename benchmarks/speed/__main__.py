"""Print the tables of docs/speed.md as Markdown.

    python benchmarks/speed [ROW ...] [--device cuda] [--profile [all]]

A ROW is a name from the tables, or a pattern such as 'infer*', 'timm/*' or '*/memory'.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import av
import footage
import models
import starting
import torch
from measuring import Result, Row, Shares


def print_table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    if lines:
        print()
        for cells in (header, ["---"] * len(header), *lines):
            print(f"| {' | '.join(cells)} |")


def hardware(device: str) -> str:
    name = torch.cpu.get_capabilities().get("cpu_name")
    gpu = f"{torch.cuda.get_device_name()}; " if device == "cuda" else ""
    versions = f"torch {torch.__version__}, PyAV {av.__version__}"
    return f"Measured on {gpu}{name}, {torch.get_num_threads()} threads; {versions}."


def largest(shares: Shares) -> str:
    total, parts = sum(shares.values()), Counter(shares).most_common(6)
    return ", ".join(f"`{name}` {part / total:.0%}" for name, part in parts if part > total / 50)


def print_results(results: Sequence[tuple[Row, Result]]) -> None:
    """The variants' rows are many, so they go in a grid of their own."""
    lines, grid, targets = [], defaultdict(dict), {}
    for row, result in results:
        variant, _, measure = row.name.rpartition("/")
        if variant:
            targets[measure] = row.target
            text = result.text if result.met else f"**{result.text}**"
            grid[f"`{variant}/`", row.work][measure] = text
        else:
            met = "yes" if result.met else "**no**"
            lines.append([f"`{row.name}`", row.work, row.baseline, row.target, result.text, met])
    print_table(["Row", "Work", "Baseline", "Target", "Measured", "Met"], lines)
    if grid:
        print("\nOther MViTs and shapes, beside the same baselines. Figures in bold miss.")
        lines = [[*key, *(cells.get(name, "") for name in targets)] for key, cells in grid.items()]
        header = ["Row", "Backbone, batch x clip", *(f"`{name}`" for name in targets)]
        print_table(header, [["Target", "", *targets.values()], *lines])


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], metavar="ROW")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--profile", nargs="?", const="missed", choices=("missed", "all"))
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Commands take the best device that they see.
    elif not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device.")
    rows = models.rows(options.device) + footage.rows(folder, options.device)
    rows += starting.rows(folder)
    for pattern in options.rows:
        if not any(fnmatch(row.name, pattern) for row in rows):
            parser.error(f"No row is like {pattern!r}. They are: {' '.join(r.name for r in rows)}")

    results, profiles, start = [], [], time.perf_counter()
    for row in rows:
        if any(fnmatch(row.name, pattern) for pattern in options.rows):
            result = row.measure()
            if options.profile == "all" or (options.profile and not result.met):
                profiles.append([f"`{row.name}`", largest(result.profile())])
            results.append((row, Result(result.text, result.met)))  # A profile holds its models.
            print(f"{time.perf_counter() - start:4.0f} s {row.name} {result.text}", file=sys.stderr)
    print(hardware(options.device))
    print_results(results)
    print_table(["Row", "Where our time or memory goes"], profiles)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
