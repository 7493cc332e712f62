"""What a stopped run needs in order to go on: trained weights, buffers and optimiser moments."""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import new_file
from pov_prompts._utils.tensors import read_tensors, write_tensors


def _changing(objective: nn.Module) -> dict[str, Tensor]:
    trained = {name: p.detach() for name, p in objective.named_parameters() if p.requires_grad}
    return {f"model/{k}": v for k, v in (trained | dict(objective.named_buffers())).items()}


def save_checkpoint(
    path: Path, objective: nn.Module, optimizer: Optimizer, scaler: GradScaler, losses: list[float]
) -> None:
    tensors = _changing(objective) | {"losses": torch.tensor(losses, dtype=torch.float64)}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
    for name, number in scaler.state_dict().items():
        tensors[f"scaler/{name}"] = torch.tensor(number)
    with new_file(path, overwrite=True) as temporary:
        write_tensors(tensors, temporary, allow_empty=True)


def restore_checkpoint(
    path: Path, objective: nn.Module, optimizer: Optimizer, scaler: GradScaler
) -> list[float]:
    """Load `path` if it exists, and return the losses of the epochs that it covers."""
    if not path.exists():
        return []
    try:
        # Copies, since Windows will not replace a file that is still mapped.
        tensors = {k: v.clone() for k, v in read_tensors(path, allow_empty=True).items()}
    except InputError as error:
        raise InputError(f"{error}. Delete it to start this stage again.") from error
    for name, tensor in _changing(objective).items():
        tensor.copy_(tensors.pop(name))
    losses = tensors.pop("losses").tolist()
    scaler.load_state_dict({k: tensors.pop(f"scaler/{k}").item() for k in scaler.state_dict()})
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        _, index, name = key.split("/")
        state[int(index)][name] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
    return losses
