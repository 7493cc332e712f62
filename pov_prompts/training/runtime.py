"""The device, the precision and the processes that a job runs on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from accelerate.utils import send_to_device

from pov_prompts._utils import progress
from pov_prompts._utils.errors import InputError, listed
from pov_prompts.kernels.int8 import has_int8

PRECISIONS = ("auto", "float32", "bfloat16")


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


class Runtime:
    """Picks the best device, and joins the other processes under `torchrun` or `accelerate launch`.

    Args:
        precision: `"auto"` means bfloat16 where the hardware does it natively.
        workers: Processes that load data beside this one. By default four with an accelerator and
            none without, where they would take cores from the model.
        int8: Whether inference runs the wide linear layers in eight bits.
    """

    def __init__(
        self,
        precision: str = "auto",
        workers: int | None = None,
        *,
        device: str = "auto",
        int8: bool = False,
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"Unknown precision {precision!r}. Choose from {listed(PRECISIONS)}.")
        on_cpu = device == "cpu" or not torch.accelerator.is_available()
        self.accelerator = Accelerator(cpu=on_cpu, mixed_precision="no")
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.world: int = self.accelerator.num_processes
        self.workers = (0 if on_cpu else 4) if workers is None else workers
        self.bfloat16 = precision == "bfloat16" or (
            precision == "auto" and has_native_bfloat16(self.device)
        )
        if int8 and not has_int8(self.device):
            raise InputError(
                f"--int8 runs on x86 processors with VNNI, and this {self.device.type} device is "
                "not one. Leave it out."
            )
        self.int8 = int8

    def __str__(self) -> str:
        processes = f" with {self.world} processes" if self.world > 1 else ""
        return f"{self.device.type} in {'bfloat16' if self.bfloat16 else 'float32'}{processes}"

    @contextmanager
    def tracking(self, tracker: str | None, folder: Path) -> Iterator[None]:
        """Send the losses to one of accelerate's trackers. Any files go in `folder`."""
        if tracker is not None:
            installed = [str(name) for name in get_available_trackers()]
            if tracker not in installed:
                raise InputError(
                    f"No tracker {tracker!r} is installed. These are: {listed(installed)}."
                )
            self.accelerator = Accelerator(
                cpu=self.device.type == "cpu",
                mixed_precision="no",
                log_with=tracker,
                project_dir=folder,
            )
            self.accelerator.init_trackers("pov-prompts")
        try:
            yield
        finally:
            for started in self.accelerator.trackers:
                started.finish()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def to_device(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return send_to_device(batch, self.device, non_blocking=self.device.type == "cuda")

    def say(self, message: str) -> None:
        """Tell the user something once, however many processes there are."""
        if self.rank == 0:
            progress.say(message)
