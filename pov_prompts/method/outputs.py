"""The main tensor of a model's output, whether that is a tensor, tuple, dict or other object."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from pov_prompts._utils.errors import InputError


def _parts(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output.items())
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return {} if isinstance(output, Tensor) else dict(getattr(output, "__dict__", {}))


def _holds_values(output: Any) -> bool:
    if isinstance(output, Tensor):
        return output.is_floating_point() and output.ndim > 0
    return any(map(_holds_values, _parts(output).values()))


def _main_key(output: Any) -> Any:
    keys = [key for key, part in _parts(output).items() if _holds_values(part)]
    if not keys:
        raise InputError(
            f"The model gave a {type(output).__name__} with no floating-point row for each input."
        )
    return "logits" if "logits" in keys else keys[0]


def main_tensor(output: Any) -> Tensor:
    """The `logits`, or else the first floating-point tensor that is not a scalar such as a loss."""
    if isinstance(output, Tensor) and _holds_values(output):
        return output
    return main_tensor(_parts(output)[_main_key(output)])


def with_main(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `output`, of the same type, with `change` applied to its main tensor."""
    if isinstance(output, Tensor) and _holds_values(output):
        return change(output)
    key, parts = _main_key(output), _parts(output)
    parts[key] = with_main(parts[key], change)
    if isinstance(output, tuple | list):
        return getattr(output, "_make", type(output))(list(parts.values()))
    if type(output) is dict:  # torch.compile cannot trace a copy.
        return parts
    changed = copy.copy(output)
    if isinstance(changed, MutableMapping):
        changed[key] = parts[key]
    else:
        object.__setattr__(changed, key, parts[key])
    return changed
