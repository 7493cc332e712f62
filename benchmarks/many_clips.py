"""The time and memory of `adapt` and `suggest_labels` beyond the model's own, on made-up inputs.

python benchmarks/many_clips.py CLIPS CLASSES
"""

import resource
import sys
import time

import torch
from torch import nn

from pov_prompts import adapt, suggest_labels, wrap_with_view_prompts

WIDTH = 256

if __name__ == "__main__":
    count, classes = map(int, sys.argv[1:])
    torch.manual_seed(0)
    layer, turn = nn.Linear(WIDTH, classes), torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    names = [str(number) for number in range(classes)]
    model = wrap_with_view_prompts(nn.Sequential(layer), ["old"], num_tokens=0, classes=names)
    labels = torch.arange(count) % classes
    old, test = (48 * layer.weight.detach()[labels] + torch.randn(count, WIDTH) for _ in range(2))
    new = old @ turn
    for name, work in {
        "adapt": lambda: adapt(model, "new", new, teachers={"old": old}),
        "suggest_labels": lambda: suggest_labels(model, new, classes),
    }.items():
        start = time.process_time()
        work()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{name}: {time.process_time() - start:.1f} s, {peak:.1f} GiB at the process's peak")
    right = model(test[:5000] @ turn, "new").argmax(1) == labels[:5000]
    print(f"top-1 on fresh clips: {right.float().mean():.1%}")
