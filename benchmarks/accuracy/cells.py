"""A table's cells, each measured on several folds and kept on disk, and the data's splits."""

import json
import time
from collections import defaultdict
from statistics import mean, stdev

from pov_prompts._utils.identity import job_hash
from pov_prompts.data.manifest import Manifest, read_manifest


def rows_of(data, name):
    files = sorted((data / name).glob("*.csv"))
    rows = [row for file in files for row in read_manifest(file).rows]
    return sorted(rows, key=lambda row: (row.event, row.view))


def group_of(row):
    """The number of the row's person or take."""
    return int(row.extra.get("subject", row.extra.get("take")).removeprefix("s"))


def subset(rows, views, groups):
    return Manifest("rows", [r for r in rows if r.view in views and group_of(r) in groups])


class Cells:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.found = folder, defaultdict(lambda: defaultdict(list))

    def kept(self, key, work, *arguments):
        """What `work` gives, as JSON, and the seconds that it took."""
        file = self.folder / f"{job_hash(key)}.json"
        if not file.exists():
            start = time.process_time()
            file.write_text(json.dumps([work(*arguments), time.process_time() - start, key]))
        return json.loads(file.read_text())[:2]

    def add(self, row, column, top1, seconds=None):
        self.found[row][column].append((100 * top1, seconds))

    def measure(self, row, column, fold, work, *arguments):
        """`work` gives a top-1 share, and the seconds of the part that a user would wait for."""
        self.add(row, column, *self.kept([row, column, fold], work, *arguments)[0])

    def table(self):
        columns = list(dict.fromkeys(name for row in self.found.values() for name in row))
        lines = [["", *columns], ["---"] * (len(columns) + 1)]
        lines += [[name, *(_text(row[c]) for c in columns)] for name, row in self.found.items()]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(results):
    if not results:
        return ""
    scores, seconds = zip(*results, strict=True)
    spread = f" ± {stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{mean(scores):.1f}{spread}" + (f" ({mean(seconds):.0f} s)" if seconds[0] else "")
