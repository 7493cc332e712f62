"""The device, the precision and the processes that a job runs on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from pov_prompts._utils import progress
from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.extras import naming_extras
from pov_prompts.training.devices import fastest_precision, find_device

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # torchrun's, and MPI's.


class Runtime:
    """Picks the device, and joins the other processes under `torchrun` or `accelerate launch`.

    In a single process it changes nothing outside itself, so a program may hold several.

    Args:
        precision: `"auto"` means bfloat16, or else float16, where the hardware does it natively.
        workers: Processes that load data beside this one. By default up to four with an
            accelerator and none without, where they would take cores from the model.
        device: `"auto"` for the best one, a name such as `"cuda:1"`, or a `torch.device`.
        int8: Whether inference runs the linear layers in eight bits, which means the CPU.
        skip_still: Whether inference reuses the tokens of patches that have not changed.
    """

    def __init__(
        self,
        precision: str = "auto",
        workers: int | None = None,
        *,
        device: str | torch.device = "auto",
        int8: bool = False,
        skip_still: bool = False,
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"Unknown precision {precision!r}. Choose from {listed(PRECISIONS)}.")
        self.device = find_device("cpu" if int8 and device == "auto" else device)
        self.rank, self.world = 0, 1
        if any(int(os.environ.get(name) or 1) > 1 for name in _WORLD_SIZES):
            self._join(numbered=":" in str(device))
        on_cpu = self.device.type == "cpu"
        if int8 and not on_cpu:
            raise InputError(f"--int8 runs on the CPU, not {self.device}. Leave one of them out.")
        self.picks_precision = precision == "auto"
        if self.picks_precision:
            precision = fastest_precision(self.device)
        self.precision, self.int8, self.skip_still = precision, int8, skip_still
        cores = os.process_cpu_count() or 1
        self.workers = (0 if on_cpu else min(4, cores)) if workers is None else workers
        self._trackers: Any = None

    @naming_extras()
    def _join(self, numbered: bool) -> None:
        from accelerate import PartialState

        state = PartialState(cpu=self.device.type == "cpu")
        self.rank, self.world = state.process_index, state.num_processes
        if self.device.type != "cpu":
            if numbered and self.device != state.device:
                raise InputError(
                    f"Each process takes a device of its own, so ask for {self.device.type!r}, "
                    f"not {str(self.device)!r}."
                )
            self.device = state.device

    def __str__(self) -> str:
        processes = f" with {self.world} processes" if self.world > 1 else ""
        return f"{self.device} in {self.precision}{processes}"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.precision))

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the CPU's and the device's random draws for this block, and then put them back."""
        others = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(others, device_type=self.device.type if others else "cuda"):
            torch.default_generator.manual_seed(seed)
            for device in others:
                state = torch.Generator(device).manual_seed(seed).get_state()
                getattr(torch, device.type).set_rng_state(state, device)
            yield

    def to_device(self, batch: Any) -> Any:
        """Move a tensor, or those in any nest of dictionaries, lists and tuples."""
        if isinstance(batch, Tensor) and batch.is_cpu and self.device.type == "cuda":
            # From pinned memory, the copy does not wait for the work that the device has queued.
            return batch.contiguous().pin_memory().to(self.device, non_blocking=True)
        if hasattr(batch, "to"):
            return batch.to(self.device)
        if isinstance(batch, Mapping):
            return {key: self.to_device(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            return getattr(batch, "_make", type(batch))(map(self.to_device, batch))
        return batch

    def wait(self) -> None:
        """Return once every process has come this far."""
        if self.world > 1:
            distributed.barrier()

    def gather[T](self, results: list[T]) -> list[T]:
        """Every process's list, joined in the order of their ranks."""
        if self.world == 1:
            return results
        lists: list[Any] = [None] * self.world
        distributed.all_gather_object(lists, results)
        return [result for part in lists for result in part]

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.world > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.world)
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every process the first one's values."""
        if self.world > 1:
            for tensor in filter(Tensor.numel, tensors):
                distributed.broadcast(shared := tensor.detach().contiguous(), 0)
                if not tensor.is_contiguous():
                    tensor.detach().copy_(shared)

    @contextmanager
    def tracking(self, tracker: str | None, folder: Path) -> Iterator[None]:
        """Send what `log` gets to one of accelerate's trackers. Any files go in `folder`."""
        if tracker is None:
            yield
            return
        with naming_extras():
            from accelerate import Accelerator
            from accelerate.tracking import get_available_trackers

        if tracker not in (installed := [str(name) for name in get_available_trackers()]):
            raise InputError(
                f"No tracker {tracker!r} is installed. These are: {listed(installed)}."
            )
        self._trackers = Accelerator(log_with=tracker, project_dir=folder)
        self._trackers.init_trackers("pov-prompts")
        try:
            yield
        finally:
            for started in self._trackers.trackers:
                started.finish()
            self._trackers = None

    def log(self, values: dict[str, float], step: int) -> None:
        if self._trackers is not None:
            self._trackers.log(values, step=step)

    def say(self, message: str) -> None:
        """Tell the user something once, however many processes there are."""
        if self.rank == 0:
            progress.say(message)
