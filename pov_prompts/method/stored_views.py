"""The names that a `state_dict` carries, so that loading it cannot swap cameras or classes."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError

KEY = "_extra_state"


def encode(document: Any) -> Tensor:
    """JSON as a tensor, since safetensors holds nothing else; in floats, which EMA can average."""
    return torch.tensor(list(json.dumps(document).encode()), dtype=torch.float32)


def decode(values: Tensor) -> Any:
    try:
        return json.loads(bytes(values.float().round().byte().tolist()))
    except ValueError as error:
        raise InputError(
            "The names in this state_dict are garbled. Was it averaged from models with different "
            "views or classes?"
        ) from error


def reorder(state: dict[str, Any], prefix: str, stored: Sequence[str], own: Sequence[str]) -> None:
    """Put the rows of each tensor under `prefix` from the `stored` order into our `own`."""
    rows = [stored.index(name) for name in own]
    for key, table in list(state.items()):
        if key.startswith(prefix) and stored != own and len(table) == len(rows):
            state[key] = table[rows]
