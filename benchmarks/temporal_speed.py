"""Speed of the gated convolution and of `steps`, as ratios from one run on synthetic features.

    python benchmarks/temporal_speed.py [--hours 3] [--sklearn-nodes 7000]

Peak memory is read from the operating system, which must be Linux. Targets: twice the speed of each
rival, and three hours of features in 10 s and 2 GB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from pov_prompts.temporal.graph import Nodes
from pov_prompts.temporal.layers import SLOPE, GatedConv

RATE, CHANNELS = 10, 768

# Each prints the seconds that its clustering took, without imports or reading.
READ = """
import sys, time, numpy as np
x = np.load(sys.argv[1]); x /= np.linalg.norm(x, axis=1, keepdims=True)
"""
SKLEARN = """
from sklearn.cluster import SpectralClustering
start = time.perf_counter()
affinity = np.exp((x @ x.T - 1) / 0.5, dtype=float)
SpectralClustering(7, affinity="precomputed", random_state=0).fit(affinity)
print(time.perf_counter() - start)
"""
OURS = """
from pov_prompts.temporal import Features, find_steps
start = time.perf_counter()
find_steps(Features.of(x, rate=4), 7, method=sys.argv[2])
print(time.perf_counter() - start)
"""
# A child's peak starts from its parent's, so a small process starts the one that is measured.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)
"""


def per_edge(layer: GatedConv, nodes: Nodes) -> Callable[[], Tensor]:
    """The same layer over an edge list. Messages are still projected once for each node."""
    index = torch.arange(nodes.x.shape[1])
    gaps = (index[:, None] - index).abs()
    target, source = ((gaps > 0) & (gaps <= layer.reach)).nonzero().T
    x, times, degree = nodes.x[0], nodes.times[0], target.bincount()[:, None]

    def forward() -> Tensor:
        gap = (times[source] - times[target])[:, None]
        messages = leaky_relu(layer.project(x), SLOPE).index_select(0, source)
        messages = messages * (gap.sign() * layer.gate(gap.abs()))
        return (layer.root(x) + torch.zeros_like(x).index_add(0, target, messages) / degree)[None]

    return forward


def convolution() -> None:
    print(
        "| Gated convolution, forward and backward | Per edge | Ours | Ratio |\n|---|---|---|---|"
    )
    for width, reach in ((768, 3), (768, 1), (64, 3)):
        layer, x = GatedConv(width, reach), torch.randn(1, 560, width, requires_grad=True)
        nodes = Nodes.regular(x, torch.ones(1, 560, dtype=torch.bool), 0.5)
        versions = [per_edge(layer, nodes), partial(layer, nodes)]
        torch.testing.assert_close(versions[0](), versions[1](), atol=1e-4, rtol=1e-4)
        seconds, gradient = np.zeros((30, 2)), torch.randn_like(x)
        for repeat, which in np.ndindex(seconds.shape):
            start = time.perf_counter()
            torch.autograd.grad(versions[which](), [x, *layer.parameters()], gradient)
            seconds[repeat, which] = time.perf_counter() - start
        slow, fast = 1000 * np.median(seconds, axis=0)
        print(
            f"| width {width}, reach {reach} | {slow:.1f} ms | {fast:.1f} ms | {slow / fast:.1f}x |"
        )


def write_synthetic(path: Path, rows: int) -> str:
    """Seven steps that come and go, under noise."""
    rng = np.random.default_rng(0)
    steps = rng.integers(7, size=rows // 200 + 1).repeat(200)[:rows]
    values = rng.standard_normal((7, CHANNELS), np.float32)[steps]
    np.save(path, values + 2 * rng.standard_normal(values.shape, np.float32))
    return str(path)


def measured(*arguments: str) -> tuple[str, float, float]:
    """Run Python, and give its output, its seconds and its peak memory in GB."""
    start = time.perf_counter()
    command = [sys.executable, "-c", PEAK, sys.executable, *arguments]
    *output, peak = subprocess.check_output(command, text=True).splitlines()
    return "".join(output), time.perf_counter() - start, float(peak)


def steps(hours: float, size: int) -> None:
    print("\n| Step discovery | Time | Peak memory | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = write_synthetic(Path(folder, "short.npy"), size)
        slow, _, peak = measured("-c", READ + SKLEARN, path)
        print(
            f"| scikit-learn's spectral, {size:,} nodes | {float(slow):.2f} s | {peak:.2f} GB | |"
        )
        for method in ("auto", "spectral"):
            fast, _, peak = measured("-c", READ + OURS, path, method)
            ratio = float(slow) / float(fast)
            print(
                f"| {method}, {size:,} nodes | {float(fast):.2f} s | {peak:.2f} GB | {ratio:.0f}x |"
            )
        path = write_synthetic(Path(folder, "long.npy"), int(hours * 3600 * RATE))
        _, seconds, peak = measured(
            "-m", "pov_prompts", "steps", path, "--rate", str(RATE), "--json"
        )
        print(f"| the whole command, {hours:g} hours | {seconds:.1f} s | {peak:.2f} GB | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=float, default=3)
    parser.add_argument("--sklearn-nodes", type=int, default=7000, help="about 2 GB by default")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} thread(s) on {len(os.sched_getaffinity(0))} core(s)\n")
    convolution()
    steps(options.hours, options.sklearn_nodes)


if __name__ == "__main__":
    main()
