"""Moving a model to a device, and checking that it still gives the CPU's answer there."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

import torch
from torch import Tensor, nn

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, brief
from pov_prompts._utils.memory import is_out_of_memory
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.devices import missing_kernels
from pov_prompts.training.runtime import Runtime

Trial = Callable[[torch.device], Tensor]
"""Runs a model on one fixed input, which it puts on the given device."""

# The relative error allowed. Even in float32, CUDA's convolutions use TF32's 11 bits.
_TOLERANCES = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.2}
_CPU = torch.device("cpu")


def _one_clip(model: PromptedModel, device: torch.device) -> Tensor:
    prepare = model.preprocessing
    assert prepare is not None
    shape, generator = (1, prepare.num_frames, 3, *prepare.size), torch.Generator().manual_seed(0)
    return model.features(prepare(torch.randint(256, shape, generator=generator).byte().to(device)))


def place[M: nn.Module](module: M, runtime: Runtime, trial: Trial | None = None) -> M:
    """Move `module` to the runtime's device. Refuse a device that fails, or differs from the CPU.

    Without a `trial`, one clip goes through each wrapped model in `module` that has preprocessing.
    A module that does not start on the CPU is not compared. If only the 16-bit type that the
    runtime picked is at fault, the runtime changes to float32.
    """
    if runtime.device == _CPU or not all(p.is_cpu for p in module.parameters()):
        return module.to(runtime.device)
    models = [m for m in module.modules() if isinstance(m, PromptedModel) and m.preprocessing]
    trials = [trial] if trial else [partial(_one_clip, model) for model in models]
    modes = {part: part.training for part in module.modules()}
    try:
        _compare(module.eval(), runtime, trials)
    finally:
        for part, mode in modes.items():
            part.training = mode
    return module


@torch.no_grad()
@cpu_by_default()
def _compare(module: nn.Module, runtime: Runtime, trials: Sequence[Trial]) -> None:
    expected = [trial(_CPU).float() for trial in trials]

    def fault(runtime: Runtime) -> str | None:
        try:
            module.to(runtime.device)
            with runtime.autocast():
                found = [trial(runtime.device).cpu().float() for trial in trials]
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            return f"The model fails on {runtime}: {brief(error)}"
        for there, here in zip(found, expected, strict=True):
            if not (gap := (there - here).norm() / here.norm().clamp_min(1e-6)).isfinite():
                return f"On {runtime}, the model's output is not finite."
            if gap > _TOLERANCES[runtime.precision]:
                return f"On {runtime}, the model's output is {gap:.0%} away from the CPU's."
        return None

    if not (problem := fault(runtime)):
        return
    full = copy(runtime)
    full.precision = "float32"
    if runtime.precision == "float32" or fault(full):
        raise InputError(missing_kernels(runtime.device) or f"{problem} Use --device cpu.")
    if not runtime.picks_precision:
        raise InputError(f"{problem} Use --precision float32.")
    runtime.say(f"{problem} It runs in float32 instead.")
    runtime.precision = "float32"
