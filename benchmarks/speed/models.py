"""Wrapped models beside their stock hosts, with random weights.

The stock host carries no prompts. For tuning it does the least that any prompt method on it must:
two passes, as the cross-view loss needs, each with a backward pass to the first layer.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import timm
import torch
from measuring import Measured, Row, Step, by_operator, ratio_row, speed_up
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pov_prompts import PromptedModel, load_backbone, view_tuning_loss, wrap_with_view_prompts
from pov_prompts.hosts import host_of
from pov_prompts.training.devices import fastest_precision
from pov_prompts.training.runtime import Runtime


class Case(NamedTuple):
    """With no frames, the backbone is a timm image model as it comes."""

    backbone: str
    batch: int
    frames: int
    side: int

    def __str__(self) -> str:
        shape = filter(None, (self.batch, self.frames, self.side, self.side))
        return f"`{self.backbone}`, {' x '.join(map(str, shape))}"


MAIN = Case("torchvision/mvit_v2_s", 4, 4, 224)
VIT = Case("vit_small_patch16_224", 4, 0, 224)
VARIANTS = {
    "long": Case("torchvision/mvit_v2_s", 1, 16, 224),
    "batch": Case("torchvision/mvit_v2_s", 16, 16, 48),
    "v1": Case("torchvision/mvit_v1_b", 1, 16, 112),
    "pytorchvideo": Case("pytorchvideo/mvit_base_16x4", 16, 16, 32),
    "timm": Case("mvitv2_tiny", 2, 0, 224),
}
VARIANT_SHARE = 0.85
MEASURES = {  # Work, baseline, and the targets on a CPU and on a GPU.
    "infer": ("Inference, float32", "stock host", 1.4, 1.5),
    "infer-half": ("Inference, 16 bits", "stock host, 16 bits", 1.5, 1.5),
    "tune": ("Prompt tuning, float32", "two stock passes", 1.6, 2),
    "tune-half": ("Prompt tuning, 16 bits", "two stock passes, 16 bits", 2, 2),
    "train": ("Stage 1 step, float32", "stock host", 1.3, 1.3),
    "train-half": ("Stage 1 step, 16 bits", "stock host, 16 bits", 1.3, 1.3),
    "memory": ("Memory for prompt tuning", "full fine-tuning", 1.5, 1.5),
    "memory-checkpointed": ("The same, checkpointed", "full fine-tuning", 10, 10),
}


@lru_cache(maxsize=1)
def build(case: Case, device: torch.device) -> tuple[nn.Module, PromptedModel]:
    if case.frames:
        shape = {"num_frames": case.frames, "size": case.side}
        stock = load_backbone(case.backbone, **shape, pretrained=False)[0]
    else:
        stock = timm.create_model(case.backbone)
    return stock.to(device).eval(), wrap_with_view_prompts(copy.deepcopy(stock))


def bytes_kept(loss: Callable[[], Tensor], model: nn.Module) -> Counter[str]:
    """The distinct activations that autograd holds once the loss is known, by their shape."""
    held: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        loss()
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    sizes: Counter[str] = Counter()
    for address, tensor in {t.untyped_storage().data_ptr(): t for t in held}.items():
        if address not in weights:
            sizes[str(list(tensor.shape[1:]))] += tensor.untyped_storage().nbytes()
    held.clear()  # The graph holds the hook, and so this list.
    return sizes


def compare(case: Case, measure: str, device: torch.device) -> Measured:
    kind, _, option = measure.partition("-")
    stock, ours = build(case, device)
    runtime = Runtime("auto" if option == "half" else "float32", device=device)
    clips = torch.randn(case.batch, *ours.host.input_shape, device=device)
    labels = torch.arange(case.batch, device=device)
    stock.requires_grad_(kind in ("train", "memory"))
    ours.backbone.requires_grad_(kind == "train")
    ours.gradient_checkpointing = option == "checkpointed"
    next(host_of(stock).blocks[0].parameters()).requires_grad_(True)

    def plain_loss(model: nn.Module = stock) -> Tensor:
        return cross_entropy(model(clips), labels)

    def tuning_loss() -> Tensor:
        return view_tuning_loss(ours, clips, labels, labels % 4)

    def step(forward: Callable[[], Tensor]) -> Step:
        def run() -> None:
            with runtime.autocast(), torch.set_grad_enabled(kind != "infer"):
                output = forward()
            if output.requires_grad:
                output.backward()

        return run

    if kind == "memory":
        kept = bytes_kept(tuning_loss, ours)
        return bytes_kept(plain_loss, stock).total() / kept.total(), lambda: kept
    forwards = {
        "infer": (partial(stock, clips), partial(ours, clips)),
        "tune": (lambda: plain_loss() + plain_loss(), tuning_loss),
        "train": (plain_loss, partial(plain_loss, ours)),
    }
    theirs, mine = map(step, forwards[kind])
    return speed_up(theirs, mine), partial(by_operator, mine)


def rows(device: torch.device) -> list[Row]:
    """Rows in 16 bits are left out where the device would only emulate them."""
    measures = {
        name: (work, baseline, targets[device.type != "cpu"])
        for name, (work, baseline, *targets) in MEASURES.items()
        if "half" not in name or fastest_precision(device) != "float32"
    }
    cases = [(name, *about, MAIN, name) for name, about in measures.items()]
    for name, (work, baseline, _) in measures.items():
        if name.startswith("infer"):
            cases.append((f"vit-{name}", f"ViT-S: {work.lower()}", baseline, 0.95, VIT, name))
    for variant, case in VARIANTS.items():
        for name, (work, baseline, target) in measures.items():
            about = (f"{work}: {case}", baseline, VARIANT_SHARE * target)
            cases.append((f"{variant}/{name}", *about, case, name))
    return [ratio_row(*about, partial(compare, case, name, device)) for *about, case, name in cases]
