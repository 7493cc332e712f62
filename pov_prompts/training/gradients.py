"""The gradient of a batch that goes through the model in parts, so that it fits in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _BatchNorm

from pov_prompts.training.devices import free_bytes
from pov_prompts.training.runtime import Runtime

SHARED_MEMORY_BYTES = 3 * 2**30
"""The bytes of activations that one part of a batch may keep on a CPU or a Mac.

It does not depend on free memory, so that a seed always gives the same split and result.
"""


def activation_budget(device: torch.device, trained: Iterable[Tensor]) -> int:
    """The bytes that one part may keep for its backward pass.

    On a GPU, room for the gradients and AdamW's two moments is set aside first. Half of the rest is
    left for temporary tensors and fragmentation.
    """
    if (free := free_bytes(device)) is None:
        return SHARED_MEMORY_BYTES
    return (free - 3 * sum(p.numel() * p.element_size() for p in trained)) // 2


@contextmanager
def keeping_at_most(most: int, module: nn.Module) -> Iterator[None]:
    """Raise `MemoryError` as soon as autograd keeps more bytes than this, besides the weights."""
    seen, kept = {StorageWeakRef(p.untyped_storage()) for p in module.parameters()}, 0

    def count(tensor: Tensor) -> Tensor:
        nonlocal kept
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if (key := StorageWeakRef(storage)) not in seen:
                seen.add(key)
                kept += storage.nbytes()
        if kept > most:
            raise MemoryError(f"The backward pass would need over {most:,} bytes.")
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers that now normalise by the batch, and so give other results for a part of it."""
    return [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training]


@dataclass
class Step:
    """One batch's backward pass. Both methods add to the gradients, and return the loss.

    Attributes:
        scale: Multiplies the loss, to keep float16 gradients from vanishing.
        budget: If given, a part that keeps more bytes raises `MemoryError`.
    """

    objective: Any
    runtime: Runtime
    seed: int
    scale: Callable[[Tensor], Tensor]
    budget: int | None = None

    def _forward(self, function: Callable[[Any], Any], part: Any, number: int) -> Any:
        limit = self.budget
        guard = nullcontext() if limit is None else keeping_at_most(limit, self.objective)
        with self.runtime.seeded(self.seed + number), self.runtime.autocast(), guard:
            return function(part)

    def accumulated(self, parts: Iterable[Any], weights: Iterable[float]) -> Tensor:
        """Gradient accumulation, for a loss that is a mean over items: sum the weighted parts."""
        losses = []
        for number, (part, weight) in enumerate(zip(parts, weights, strict=True)):
            loss = weight * self._forward(self.objective, part, number)
            self.scale(loss).backward()
            losses.append(loss.detach().float())
        return torch.stack(losses).sum() if losses else torch.zeros((), device=self.runtime.device)

    def cached(self, parts: Iterable[Any]) -> Tensor:
        """For a loss that compares items: gradient caching (Gao and others, 2021).

        The loss is taken once, on all the parts' outputs. Each part then runs again, under the
        same random draws, to carry its rows of the gradient back to the weights.
        """
        parts, encode = list(parts), self.objective.encode
        statistics = {b: b.clone() for m in batch_norms(self.objective) for b in m.buffers()}
        outputs = [
            [x.detach().requires_grad_(x.requires_grad) for x in self._forward(encode, part, n)]
            for n, part in enumerate(parts)
        ]
        # Undo this pass's batch-norm updates, since each part runs again below.
        for buffer, before in statistics.items():
            buffer.copy_(before)
        with self.runtime.seeded(self.seed - 1):
            loss = self.objective.loss(*map(torch.cat, zip(*outputs, strict=True)))
        self.scale(loss).backward()
        for number, (part, rows) in enumerate(zip(parts, outputs, strict=True)):
            if used := [n for n, row in enumerate(rows) if row.grad is not None]:
                again = self._forward(encode, part, number)
                torch.autograd.backward([again[n] for n in used], [rows[n].grad for n in used])
                del again  # An output that the loss ignores would keep its graph.
        return loss.detach().float()
