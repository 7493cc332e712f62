"""Pooling each clip's result over folds, and printing tables with paired 95% intervals."""

from collections import defaultdict

from sets import unit_of

from pov_prompts import paired_gain

MAIN = ["rig", "rig head", "droid wrist", "ixmas cam3", "ixmas cam4", "robocasa wrist"]


def columns_of(fold, view):
    """The rig's cameras are also pooled."""
    return [f"{fold.data} {view}", *[fold.data] * fold.data.endswith("rig")]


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

    def rows(self):
        return list(dict.fromkeys(row for row, _ in self.hits))

    def print_gains(self, title, over, wanted=None):
        columns = self.columns(wanted)
        cells = [[row, *(self.with_gain(row, over, c) for c in columns)] for row in self.rows()]
        print_table(title, columns, cells)

    def columns(self, wanted=None):
        found = dict.fromkeys(column for _, column in self.hits)
        return [column for column in wanted or found if column in found]


def print_table(title, columns, rows):
    lines = [["", *columns], ["---"] * (len(columns) + 1), *(r for r in rows if any(r[1:]))]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
