"""Time wrapped models beside their stock hosts, and compare the memory kept for backward.

    python benchmarks/models.py [--device cuda] [--only TEXT]

Weights are random. Each figure is the median ratio of alternating runs; above 1 is a gain.
The stock host carries no prompts. For tuning it does the least that any prompt method on it must:
two passes, as the cross-view loss needs, each with a backward pass to the first layer's tokens.
"""

import argparse
import copy
import platform
import statistics
import time
from collections.abc import Callable

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pov_prompts import load_backbone, view_tuning_loss, wrap_with_view_prompts
from pov_prompts.report.tables import print_table

CASES = [  # Backbone, frames (0 for a timm image model as it comes), side and batch size.
    ("torchvision/mvit_v2_s", 4, 224, 4),
    ("torchvision/mvit_v2_s", 4, 64, 16),
    ("torchvision/mvit_v2_s", 16, 224, 1),
    ("torchvision/mvit_v1_b", 4, 224, 1),
    ("pytorchvideo/mvit_base_16x4", 4, 224, 1),
    ("mvitv2_tiny", 0, 224, 4),
    ("vit_small_patch16_224", 0, 224, 4),
]
ROUNDS = 3


def speed_up(
    stock: Callable[[], object], ours: Callable[[], object], device: torch.device
) -> float:
    def seconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    return statistics.median([seconds(stock) / seconds(ours) for _ in range(1 + ROUNDS)][1:])


def bytes_kept(loss: Callable[[], Tensor], model: nn.Module) -> int:
    """The size of the distinct activations that autograd holds once the loss is known."""
    held: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        loss()
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held}
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def measure(name: str, frames: int, side: int, batch: int, device: torch.device) -> list[str]:
    if frames:
        stock = load_backbone(name, num_frames=frames, size=side, pretrained=False)[0]
    else:
        stock = timm.create_model(name).eval()
    ours = wrap_with_view_prompts(copy.deepcopy(stock.to(device)))
    clips = torch.randn(batch, *ours.host.input_shape, device=device)
    labels = torch.arange(batch, device=device)

    def plain_loss(model: nn.Module = stock) -> Tensor:
        return cross_entropy(model(clips), labels)

    def tuning_loss() -> Tensor:
        return view_tuning_loss(ours, clips, labels, labels % 4)

    def two_stock_passes() -> None:
        (plain_loss() + plain_loss()).backward()

    def in_both_precisions(*steps: Callable[[], object]) -> str:
        ratios = []
        for half in (False, True):
            with torch.autocast(device.type, torch.bfloat16, enabled=half, cache_enabled=False):
                ratios.append(f"{speed_up(*steps, device):.2f}")
        return " / ".join(ratios)

    memory = []
    for ours.gradient_checkpointing in (True, False):
        memory.insert(0, f"{bytes_kept(plain_loss, stock) / bytes_kept(tuning_loss, ours):.2f}")
    with torch.no_grad():
        inference = in_both_precisions(lambda: stock(clips), lambda: ours(clips))
    ours.backbone.requires_grad_(True)
    training = in_both_precisions(
        lambda: plain_loss().backward(), lambda: plain_loss(ours).backward()
    )
    ours.backbone.requires_grad_(False)
    # A weight that acts after the patch convolution and before the first layer's attention.
    next(type(ours.host)(stock.requires_grad_(False)).blocks[0].parameters()).requires_grad_(True)
    tuning = in_both_precisions(two_stock_passes, lambda: tuning_loss().backward())
    shape = " x ".join(map(str, filter(None, (batch, frames, side, side))))
    return [name, shape, inference, tuning, training, " / ".join(memory)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", default="", help="Run the backbones whose name has this text.")
    options = parser.parse_args()
    hardware = f"{platform.machine()} {torch.cpu.get_capabilities().get('cpu_name')}"
    if options.device.type == "cuda":
        hardware = torch.cuda.get_device_name(options.device)
    print_table(
        ["backbone", "input", "inference", "prompt tuning", "full training", "memory"],
        [measure(*case, options.device) for case in CASES if options.only in case[0]],
        [
            "Speed is float32 / bfloat16. Memory is full training's over prompt tuning's, "
            "without / with checkpointing.",
            f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}.",
        ],
        text_columns=2,
    )
