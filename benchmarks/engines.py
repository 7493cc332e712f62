"""Speed and accuracy of a trained run under other ways of running it on the CPU.

    python benchmarks/engines.py RUN test.csv [ENGINE ...]

Clips are decoded first, and all get the joint prompt. Times are the process's CPU time, so set
OMP_NUM_THREADS=1. `torchao-int8` needs `pip install torchao`, and `compiled` a C++ compiler.
"""

import argparse
import copy
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pov_prompts import paired_gain
from pov_prompts.data.manifest import read_manifest
from pov_prompts.kernels.int8 import Int8Layers
from pov_prompts.kernels.still import skip_still
from pov_prompts.model.export import export_onnx
from pov_prompts.runs.rows import label_ids
from pov_prompts.runs.run import Run

BATCH = 8
Engine = Callable[[Tensor], Tensor]


def in_torch(
    run: Run,
    *,
    half: bool = False,
    int8: bool = False,
    still: bool = False,
    torchao: bool = False,
    compiled: bool = False,
) -> Engine:
    model = copy.deepcopy(run.model).eval()
    if torchao:
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        for block in model.host.blocks:
            quantize_(block, Int8DynamicActivationInt8WeightConfig())
    both = torch.compile(model.features_and_logits) if compiled else model.features_and_logits
    kernels = Int8Layers() if int8 else nullcontext()

    def logits(clips: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast("cpu", enabled=half), kernels, skip_still.set(still):
            return both(run.preprocessing(clips))[1]

    return logits


def in_onnxruntime(run: Run, *, int8: bool = False) -> Engine:
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(run.model, path := Path(folder, "model.onnx"))
        if int8:
            model = onnx.load(path)
            del model.graph.value_info[:]  # The quantiser infers shapes again, and differently.
            quantize_dynamic(
                model, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
            )
        session = onnxruntime.InferenceSession(path, options)
    return lambda clips: torch.tensor(session.run(None, {"clips": clips.numpy()})[0])


ENGINES = {
    "float32": in_torch,
    "bfloat16": partial(in_torch, half=True),
    "int8": partial(in_torch, int8=True),
    "int8-bfloat16": partial(in_torch, int8=True, half=True),
    "skip-still": partial(in_torch, still=True),
    "skip-still-int8": partial(in_torch, still=True, int8=True),
    "compiled": partial(in_torch, compiled=True),
    "torchao-int8": partial(in_torch, torchao=True),
    "onnx": in_onnxruntime,
    "onnx-int8": partial(in_onnxruntime, int8=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Run.load)
    parser.add_argument("manifest", type=read_manifest)
    parser.add_argument("engines", nargs="*", default=list(ENGINES), help=", ".join(ENGINES))
    options = parser.parse_args()
    run, rows = options.run, options.manifest.rows
    batches = torch.stack([item["clip"] for item in run.clips(rows, cache_bytes=0)]).split(BATCH)
    labels, names = label_ids(rows, run.classes), dict.fromkeys(["float32", *options.engines])
    engines, setups, seconds, outputs = {}, {}, Counter(), defaultdict(list)
    for name in names:
        start = time.process_time()
        engines[name] = ENGINES[name](run)
        engines[name](batches[0]), engines[name](batches[-1])
        setups[name] = time.process_time() - start
    for batch in batches:  # In turn, so that a busy moment slows all alike.
        for name, engine in engines.items():
            start = time.process_time()
            outputs[name].append(engine(batch).argmax(1))
            seconds[name] += time.process_time() - start
    takes = [row.extra.get("subject") or row.recording or row.event for row in rows]
    print("| Engine | Start | Speed | Top-1 | Its change | Labels changed |\n|" + "---|" * 6)
    for name in names:
        found, expected = torch.cat(outputs[name]), torch.cat(outputs["float32"])
        top1, changed = (found == labels).float().mean(), (found != expected).sum()
        speed = seconds["float32"] / seconds[name]
        gain = paired_gain(expected == labels, found == labels, takes if all(takes) else None)
        change = "{:+.1%} ({:+.1%} to {:+.1%})".format(gain.gain, *gain.interval)
        cells = f"{setups[name]:.0f} s | {speed:.2f}x | {top1:.1%} | {change}"
        print(f"| {name} | {cells} | {changed} of {len(rows)} |")
