"""Pooling each clip's result over folds, and printing tables with paired 95% intervals."""

import json
from collections import defaultdict

from sets import unit_of

from pov_prompts import paired_gain
from pov_prompts._utils.identity import job_hash


def kept(cache, key, work, *arguments):
    """What `work` gives, from the cache if it has been done before."""
    file = cache / "cells" / f"{job_hash(key)}.json"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(work(*arguments)))
    return json.loads(file.read_text())


class Results:
    """Whether each scored clip was right, by the table's row and column."""

    def __init__(self):
        self.hits = defaultdict(dict)

    def add(self, row, columns, clips, hits):
        for column in columns:
            for clip, hit in zip(clips, hits, strict=True):
                self.hits[row, column][unit_of(clip), clip.event, clip.view] = bool(hit)

    def top1(self, row, column):
        hits = self.hits.get((row, column))
        return f"{100 * sum(hits.values()) / len(hits):.1f}" if hits else ""

    def gain(self, row, over, column):
        """On the clips that `row` was scored on."""
        after, before = self.hits.get((row, column)), self.hits.get((over, column))
        if not (after and before) or after.keys() - before.keys() or row == over:
            return ""
        found = paired_gain([before[k] for k in after], [*after.values()], [k[0] for k in after])
        low, high = (100 * end for end in found.interval)
        return f"{100 * found.gain:+.1f} ({low:+.0f} to {high:+.0f})"

    def with_gain(self, row, over, column):
        return ", ".join(filter(None, (self.top1(row, column), self.gain(row, over, column))))

    def columns(self, wanted=None):
        found = dict.fromkeys(column for _, column in self.hits)
        return [column for column in wanted or found if column in found]


def print_table(title, columns, rows):
    lines = [["", *columns], ["---"] * (len(columns) + 1), *(r for r in rows if any(r[1:]))]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
