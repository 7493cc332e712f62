"""Telling whether weights are the same, even after a cast to half precision."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

Fingerprint = dict[str, str]
"""A hash of some weights in each precision that they can be cast down to."""


def _digest(tensor: Tensor, dtype: torch.dtype) -> str:
    values = tensor.detach().to(dtype).cpu().contiguous().view(-1).view(torch.uint8)
    return f"{tuple(tensor.shape)}{hashlib.sha256(values.numpy().data).hexdigest()}"


def _finest_shared(first: Collection[str], second: Collection[str]) -> str | None:
    return next((name for name in _PRECISIONS if name in first and name in second), None)


def same_fingerprint(first: Fingerprint, second: Fingerprint) -> bool:
    precision = _finest_shared(first, second)
    return precision is not None and first[precision] == second[precision]


@dataclass(frozen=True)
class Snapshot:
    """A hash of each tensor at one moment, by precision and then by name."""

    digests: dict[str, dict[str, str]]

    @classmethod
    def of(cls, weights: Mapping[str, Tensor]) -> Snapshot:
        dtypes = {tensor.dtype for tensor in weights.values()}
        halves = [name for name in ("bfloat16", "float16") if _PRECISIONS[name] in dtypes]
        return cls(
            {
                precision: {name: _digest(t, _PRECISIONS[precision]) for name, t in weights.items()}
                for precision in halves[:1] or _PRECISIONS
            }
        )

    @property
    def names(self) -> set[str]:
        return set(next(iter(self.digests.values())))

    def changed_since(self, earlier: Snapshot) -> set[str]:
        """The names of the tensors that are new or different."""
        precision = _finest_shared(self.digests, earlier.digests)
        if precision is None:
            return self.names
        then = earlier.digests[precision]
        return {name for name, now in self.digests[precision].items() if then.get(name) != now}

    def fingerprint(self, *, without: Collection[str] = ()) -> Fingerprint:
        return {
            precision: hashlib.sha256(
                repr(sorted(item for item in digests.items() if item[0] not in without)).encode()
            ).hexdigest()[:32]
            for precision, digests in self.digests.items()
        }
