"""Storing view and class names in a `state_dict`, and upgrading older adapters' tensors."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.method.view import START_VALUES

KEY = "_extra_state"


def encode(document: Any) -> Tensor:
    """JSON as a tensor of byte values, since safetensors holds only tensors.

    They are floats, so that an EMA of the model can average them without failing.
    """
    return torch.tensor(list(json.dumps(document).encode()), dtype=torch.float32)


def decode(values: Tensor) -> Any:
    try:
        return json.loads(bytes(values.float().round().byte().tolist()))
    except ValueError as error:
        raise InputError(
            "The names in this state_dict are garbled. Was it averaged from models with different "
            "views or classes?"
        ) from error


def take(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the entries under `prefix`, and give them without it."""
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}


def upgrade(
    state: dict[str, Any],
    prefix: str,
    views: Sequence[str],
    with_bottleneck: Sequence[str],
    with_head: Sequence[str],
) -> None:
    """Rename the tensors of adapter formats 1 to 3, which held all views in shared tables.

    The names give the order of those tables' rows. Tensors of format 4 are left alone.
    """
    places = {view: f"{prefix}by_id.{index}" for index, view in enumerate(views)}
    if state.pop(f"{prefix}placeholder", None) is not None or any(
        key.startswith(f"{prefix}tokens.") for key in state
    ):
        state |= {f"{place}.start": torch.zeros(START_VALUES) for place in places.values()}
    for old, new, owners in (
        ("tokens", "tokens", views),
        ("updates", "bottleneck", with_bottleneck),
    ):
        for name, table in take(state, f"{prefix}{old}.").items():
            if table.shape[:1] != (len(owners),):
                raise InputError(f"{prefix}{old}.{name} needs a row for each of its views.")
            for view, row in zip(owners, table, strict=True):
                state[f"{places[view]}.{new}.{name}"] = row.clone()
    for index, view in enumerate(with_head):
        head = take(state, f"{prefix}heads.{index}.")
        head.pop("support", None)  # A count of its clips, which changed no output.
        state |= {f"{places[view]}.head.{name}": tensor for name, tensor in head.items()}
    for name, matrix in take(state, f"{prefix}starter.").items():
        state[f"{prefix}starter.{name}"] = matrix.squeeze(0) if matrix.ndim == 3 else matrix
