"""How well `pov-prompts views` agrees with the true cameras.

    python benchmarks/cameras.py [MANIFEST ...] [--demo-seed 1] [--scale 100000]

Each manifest needs true views, which are hidden from the grouping. `--demo-seed` adds the test
clips of the synthetic scene. `--scale` times the grouping alone, on noisy copies of the first
manifest's videos.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from pov_prompts import InputError
from pov_prompts.data.demo import write_demo
from pov_prompts.data.grouping import assign, describe, group_by_camera, may_merge_cameras
from pov_prompts.data.manifest import Manifest, read_manifest
from pov_prompts.report.tables import print_table


def agreement(name: str, manifest: Manifest) -> list[list[str]]:
    truth, lines = [row.view for row in manifest.rows], []
    for events, count in product((True, False), (None, len(manifest.views))):
        rows = [replace(r, view="", event=r.event if events else None) for r in manifest.rows]
        began = time.process_time()
        case = [f"{name}, {len(rows)} clips", "yes" if events else "no", str(count or "no")]
        try:
            grouping = group_by_camera(Manifest(manifest.path, rows), count)
        except InputError:
            lines.append([*case, "refused", "", "", ""])
            continue
        seconds, found = time.process_time() - began, [row.view for row in grouping.rows]
        table = contingency_matrix(truth, found)
        accuracy = table[linear_sum_assignment(table, maximize=True)].sum() / len(rows)
        lines.append(
            [
                *case,
                str(len(grouping.views)),
                f"{100 * accuracy:.1f}",
                f"{adjusted_rand_score(truth, found):.3f}",
                f"{seconds:.1f}",
            ]
        )
    return lines


def counts_on_subsets(manifest: Manifest, size: int) -> list[int | None]:
    """The count found, with no events, on each choice of `size` cameras. None is a refusal."""
    looks = np.stack([describe(row) for row in manifest.rows])
    views = [row.view for row in manifest.rows]
    counts = []
    for some in combinations(manifest.views, size):
        own = looks[np.isin(views, some)]
        groups = assign(own, [], None)
        counts.append(None if may_merge_cameras(own, groups) else len(set(groups)))
    return counts


def time_grouping(manifest: Manifest, size: int) -> None:
    real = np.stack([describe(row) for row in manifest.rows])
    noise = np.random.default_rng(0).standard_normal((size, real.shape[1]), np.float32)
    looks = np.resize(real, noise.shape) + 0.1 * real.std(0) * noise
    count = len(manifest.views)
    events = np.arange(size // count * count).reshape(-1, count).tolist()
    for name, arguments in (("with events", (events, count)), ("without", ([], None))):
        began = time.process_time()
        assign(looks, *arguments)
        print(f"{size:,} videos, {name}: {time.process_time() - began:.1f} s after decoding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="*", type=Path)
    parser.add_argument("--demo-seed", type=int)
    parser.add_argument("--scale", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        manifests = {f"{p.parent.name}/{p.name}": read_manifest(p) for p in arguments.manifests}
        if arguments.demo_seed is not None:
            write_demo(folder, seed=arguments.demo_seed, train_repeats=1)
            manifests["demo (synthetic)"] = read_manifest(Path(folder, "test.csv"))
        if not manifests:
            parser.error("give a manifest or --demo-seed")
        header = ["data", "events", "count given", "count found", "accuracy", "ARI", "CPU seconds"]
        print_table(header, [line for item in manifests.items() for line in agreement(*item)])
        for (name, manifest), size in product(manifests.items(), (1, 2, 3)):
            print(f"{name}, {size} at a time, count found: {counts_on_subsets(manifest, size)}")
        if arguments.scale:
            time_grouping(next(iter(manifests.values())), arguments.scale)


if __name__ == "__main__":
    main()
