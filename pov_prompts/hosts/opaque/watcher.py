"""Intercepting a forward pass's torch functions, per thread and without changing any module.

An *ending* is a final softmax, log-softmax or sigmoid. Heads correct the logits before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from pov_prompts.hosts.opaque.taps import Taps
from pov_prompts.hosts.opaque.wiring import linear_layers

ENDINGS = ("softmax", "log_softmax", "sigmoid")
_REARRANGING = {
    *("view", "reshape", "flatten", "squeeze", "permute", "transpose", "contiguous", "clone"),
    *("float", "to", "mean", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
}
"""Operations that only move or average values, and so may follow a classifier or an ending."""


class Ending(NamedTuple):
    """One of `ENDINGS`, over `axis`. Without it, `output` would have been `logits`."""

    name: str
    axis: int
    output: Tensor
    logits: Tensor

    def apply(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.name == "sigmoid" else logits.log_softmax(self.axis)


class Watcher(TorchFunctionMode):
    """Passes each operation to `taps`, and keeps the logits behind each ending in `names`."""

    def __init__(self, taps: Taps, names: tuple[str, ...]) -> None:
        super().__init__()
        self.taps, self.names = taps, names
        self.endings: list[Ending] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if args and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            self.taps.note(name, args, result)
            self._follow(name, func, args, kwargs, result)
        self.trace(name, args, kwargs, result)
        return result

    def trace(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """Called after each operation. `Tracer` overrides it."""

    def ending_of(self, tensor: Tensor) -> Ending | None:
        for ending in self.endings:
            if ending.output is tensor:
                return ending
        return None

    def without_softmax(self, tensor: Tensor) -> Tensor:
        ending = self.ending_of(tensor)
        return ending.logits if ending is not None and ending.name == "softmax" else tensor

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if name in self.names:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            self._add(Ending(name, 1 if axis is None else axis, result, args[0].to(result.dtype)))
        elif (earlier := self.ending_of(args[0])) is None:
            return
        elif name == "log" and earlier.name == "softmax" and "log_softmax" in self.names:
            self._add(Ending("log_softmax", earlier.axis, result, earlier.logits))
        elif name in _REARRANGING:
            axis = earlier.axis
            if earlier.name == "log_softmax" and result.shape != args[0].shape:
                if result.shape[1:] != (args[0].shape[axis],):
                    return  # The classes' axis is lost.
                axis = 1
            self._add(Ending(earlier.name, axis, result, func(earlier.logits, *args[1:], **kwargs)))
        elif result is args[0] and name.endswith("_"):  # It was changed in place.
            self.endings = [ending for ending in self.endings if ending.output is not result]

    def _add(self, new: Ending) -> None:
        # Drop earlier attention maps and gates, to free their memory. Keep `[B, K]` outputs, which
        # are small and may belong to another of the model's heads.
        kept = [old for old in self.endings if old.output.ndim == 2 or old.name != new.name]
        self.endings = [*kept, new]


class Source(NamedTuple):
    """The last linear layer that a tensor depends on.

    Attributes:
        order: Later layers have higher numbers.
        inputs: The layer's input, if it was called in the usual way.
        is_linear: Whether the tensor is its output, but for rearranging and an ending.
    """

    order: int
    name: str
    inputs: Tensor | None
    is_linear: bool


class Tracer(Watcher):
    """Also finds each tensor's `Source`. It is slower and cannot be compiled, so it runs once."""

    def __init__(self, taps: Taps, names: tuple[str, ...], model: nn.Module) -> None:
        super().__init__(taps, names)
        layers = linear_layers(model).items()
        self.layers = {id(p): name for name, layer in layers for p in layer.parameters()}
        self.sources, self.count = WeakIdKeyDictionary(), 0

    def trace(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in ("to", "type_as", "view_as", "expand_as"):  # The rest only give a type or shape.
            given = given[:1]
        if layers := [self.layers[id(t)] for t in given if id(t) in self.layers]:
            self.count += 1
            is_call = name == "linear"
            source = Source(self.count, layers[-1], given[0] if is_call else None, is_call)
        elif earlier := [self.sources[t] for t in given if t in self.sources]:
            source = max(earlier, key=lambda one: one.order)
            if name not in _REARRANGING and name not in self.names:
                source = source._replace(is_linear=False)
        else:
            return
        for tensor in given[:1] if name == "__setitem__" else tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.sources[tensor] = source
