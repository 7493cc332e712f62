"""Which of a backbone's tensors differ from its base by more than rounding.

An EMA copy averages frozen weights with themselves, which changes their last bits. A hash cannot
tell that from training. So each tensor also gets a *sketch*, a small random projection of its bit
patterns. The distance between two sketches estimates how many units in the last place (ULPs) the
values have moved.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.backbones.weights.snapshot import Snapshot

ROUNDING = 2**12
"""The root-mean-square change, in float32 ULPs, that one cast to float16 can cause."""

_SUMS, _COLUMNS = 8, 256


def _sketch(tensor: Tensor) -> Tensor:
    bits = tensor.detach().cpu().float().flatten().contiguous().view(torch.int32)
    table = F.pad(bits, (0, -len(bits) % _COLUMNS)).view(-1, _COLUMNS).double()
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.randn(_SUMS, n, generator=generator, device="cpu").double() for n in table.shape
    )
    return left @ table @ right.T / (_SUMS * len(bits) ** 0.5)


@dataclass(frozen=True)
class Baseline:
    """A `snapshot` of the base, and `sketches` of the tensors that equalled it at wrapping."""

    snapshot: Snapshot
    sketches: dict[str, Tensor]

    @classmethod
    def of(cls, weights: Mapping[str, Tensor], now: Snapshot, base: Snapshot) -> Baseline:
        same = weights.keys() - now.changed_since(base)
        return cls(base, {n: _sketch(weights[n]) for n in same if weights[n].is_floating_point()})

    def changed(
        self, weights: Mapping[str, Tensor], now: Snapshot, trained: Collection[str]
    ) -> set[str]:
        """The names of the tensors to save: those that differ from the base.

        Changes as small as rounding errors are ignored. But if a parameter outside `trained` has
        really changed, the backbone was fine-tuned, so small changes may be real and all are saved.
        """
        changed, rounded = now.changed_since(self.snapshot), set()
        for name in changed & self.sketches.keys():
            if (_sketch(weights[name]) - self.sketches[name]).norm() <= ROUNDING:
                rounded.add(name)
            elif isinstance(weights[name], nn.Parameter) and name not in trained:
                return changed
        return changed - rounded
