"""Print the table of docs/speed.md as Markdown, and then the rows that miss their targets.

    python benchmarks/speed [ROW ...] [--device cuda] [--profile [all]] [--update docs/speed.md]

A ROW is a name from the table, or a pattern such as 'infer*'. Other MViTs and shapes only run when
named: 'timm/*', '*/memory', or '*/*' for all. Run it on a quiet machine.
"""

import argparse
import platform
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import av
import footage
import models
import starting
import torch
from measuring import Row, Shares

from pov_prompts.kernels import machine
from pov_prompts.training.devices import find_device

MARKED = re.compile(r"(?<=<!-- measured -->\n).*(?=\n<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *lines))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def hardware(device: torch.device) -> str:
    name = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name") or platform.processor()
    extras = sorted({"avx512_bf16", "amx_bf16", "avx512_vnni", "avx_vnni"} & machine.FEATURES)
    cpu = f"{name} ({', '.join([torch.backends.cpu.get_cpu_capability(), *extras])})"
    if device.type != "cpu":
        cpu = f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}; {cpu}"
    versions = f"torch {torch.__version__}, PyAV {av.__version__}"
    return f"Measured on {cpu}, {torch.get_num_threads()} threads; {versions}."


def largest(shares: Shares) -> str:
    total, parts = sum(shares.values()), Counter(shares).most_common(6)
    return ", ".join(f"`{name}` {part / total:.0%}" for name, part in parts if part > total / 50)


def is_chosen(row: Row, patterns: Sequence[str]) -> bool:
    return any(fnmatch(row.name, p) and ("/" in p) == ("/" in row.name) for p in patterns)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], metavar="ROW")
    parser.add_argument("--device", type=find_device, default="cpu")
    parser.add_argument("--profile", nargs="?", const="missed", choices=("missed", "all"))
    parser.add_argument("--update", type=Path, help="a page whose marked table to replace")
    options = parser.parse_args()
    rows = models.rows(options.device) + footage.rows(folder, options.device)
    rows += starting.rows(folder)
    for pattern in options.rows:
        if not any(is_chosen(row, [pattern]) for row in rows):
            parser.error(f"No row is like {pattern!r}. They are: {' '.join(r.name for r in rows)}")

    lines, misses, profiles, start = [], [], [], time.perf_counter()
    for row in (row for row in rows if is_chosen(row, options.rows)):
        result = row.measure()
        print(f"{time.perf_counter() - start:4.0f} s {row.name} {result.text}", file=sys.stderr)
        lines.append([f"`{row.name}`", row.work, row.baseline, result.text])
        if not result.met:
            misses.append([f"`{row.name}`", result.text, row.target])
        if options.profile == "all" or (options.profile and not result.met):
            profiles.append([f"`{row.name}`", largest(result.profile())])
        del result  # Its profile holds the models.
    text = f"{hardware(options.device)}\n\n{table(['Row', 'Work', 'Beside', 'Measured'], lines)}"
    print(text)
    if misses:
        print("\n" + table(["Missed", "Measured", "Target"], misses))
    if profiles:
        print("\n" + table(["Row", "Where our time or memory goes"], profiles))
    if options.update:
        page = options.update.read_text("utf-8")
        options.update.write_text(MARKED.sub(lambda _: f"\n{text}\n", page), "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
