"""The one training loop.

Every random draw is seeded by where it happens (the epoch and item, or the step), not by what came
before. So a resumed run equals an unbroken one, and workers and processes see the same data.
"""

import hashlib
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, TrainingError
from pov_prompts._utils.memory import is_out_of_memory
from pov_prompts._utils.progress import track
from pov_prompts.training.checkpoint import restore_checkpoint, save_checkpoint
from pov_prompts.training.feed import Items, Key, feed
from pov_prompts.training.gradients import Step, activation_budget, batch_norms
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime

# float16's first loss scale. PyTorch's 2**16 would make a short fit skip many of its few steps.
_FIRST_LOSS_SCALE = 2.0**10


class Objective(nn.Module):
    """A stage or a baseline: `forward(batch)` gives the mean loss, and what needs gradients trains.

    Define `forward`, or else `encode` and `loss`. State that must survive a restart belongs in
    parameters or buffers.

    Attributes:
        divisible: Whether the loss is a mean over items. If not, every process runs all of a
            batch, and it can only be cut into parts if the objective has `encode` and `loss`.
    """

    divisible = True

    def encode(self, batch: Any) -> tuple[Tensor, ...]:
        """The costly part: tensors with a row for each item, which depends on no other item.

        It may run twice on the same items, so it must change nothing.
        """
        raise NotImplementedError

    def loss(self, *rows: Any, **named: Any) -> Tensor:
        """The loss, from what `encode` gives for a whole batch. It runs outside autocast."""
        raise NotImplementedError

    def forward(self, batch: Any) -> Tensor:
        rows = self.encode(batch)
        if not torch.amp.is_autocast_available(kind := rows[0].device.type):
            return self.loss(*rows)
        with torch.autocast(kind, enabled=False):
            return self.loss(*rows)

    def start_epoch(self, epoch: int) -> None:
        """Called on every process before each epoch. The items may already have been read."""

    def parameter_groups(self, schedule: Schedule) -> list[dict[str, Any]]:
        """The optimiser's groups. By default, biases and norms are spared weight decay."""
        trained = [p for p in self.parameters() if p.requires_grad]
        return [
            {"params": [p for p in trained if p.ndim > 1]},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]


@dataclass(frozen=True)
class Schedule:
    """AdamW under a cosine schedule.

    Attributes:
        batch_size: Items in an optimiser step, over all processes and accumulation steps.
        accumulation: The fewest parts that each process cuts its share of a batch into. It takes
            more if they would not fit in memory.
        warmup: The share of all steps over which the learning rate rises.
        floor: The last learning rate, as a share of the highest.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    warmup: float = 0.1
    floor: float = 0.01
    max_grad_norm: float = 1.0
    accumulation: int = 1
    seed: int = 0

    def rate_factor(self, step: int, steps: int) -> float:
        rising = int(self.warmup * steps)
        if step < rising:
            return (step + 1) / (rising + 1)
        falling = (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
        return self.floor + (1 - self.floor) * falling


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


@dataclass
class _Batches:
    """This process's share of each step's batch, in as many parts as it takes to fit in memory."""

    objective: Objective
    items: Items
    schedule: Schedule
    runtime: Runtime
    collate: Callable[[list[Any]], Any] | None

    def __post_init__(self) -> None:
        self.per_epoch = math.ceil(len(self.items) / self.schedule.batch_size)
        self.num_parts = self.schedule.accumulation
        self._reading: Generator[tuple[Any, list[float]]] | None = None

    def _plans(self, first: int) -> Generator[tuple[list[list[Key]], list[float]]]:
        """For each step from `first`, the parts, and the weight of each part's loss."""
        seed, runtime = self.schedule.seed, self.runtime
        rank, world = (runtime.rank, runtime.world) if self.objective.divisible else (0, 1)
        for epoch in range(first // self.per_epoch, self.schedule.epochs):
            generator = torch.Generator().manual_seed(derived_seed(seed, epoch))
            order = torch.randperm(len(self.items), generator=generator, device="cpu")
            # Even batches, since a last one of a few items would make a noisy step.
            for batch in order.tensor_split(self.per_epoch)[
                max(0, first - epoch * self.per_epoch) :
            ]:
                share = batch.tensor_split(world)[rank]
                parts = [part.tolist() for part in share.tensor_split(self.num_parts) if len(part)]
                keys = [[(i, derived_seed(seed, epoch, i)) for i in part] for part in parts]
                yield keys, [world * len(part) / len(batch) for part in parts]

    def _read(self, first: int) -> Generator[tuple[Any, list[float]]]:
        """One feed serves all the epochs, so its workers start once."""
        ahead, plans = tee(self._plans(first))
        keys = (part for parts, _ in ahead for part in parts)
        with closing(feed(self.items, keys, self.runtime, collate=self.collate)) as parts:
            for _, weights in plans:
                yield map(self.runtime.to_device, islice(parts, len(weights))), weights

    def backward(self, number: int, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Find the gradient of step `number`, and return its loss."""
        objective, runtime = self.objective, self.runtime
        seed = derived_seed(self.schedule.seed, "step", number, runtime.rank)
        while True:
            objective.zero_grad()
            step = Step(objective, runtime, seed, scale)
            if self._reading is None:  # Only CUDA reports running out of memory, so measure it.
                self._reading = self._read(number)
                if self._can_cut():
                    trained = (p for p in objective.parameters() if p.requires_grad)
                    step.budget = activation_budget(runtime.device, trained)
            parts, weights = next(self._reading)
            try:
                if objective.divisible or len(weights) == 1:
                    return step.accumulated(parts, weights)
                return step.cached(parts)
            except (MemoryError, RuntimeError) as error:
                if not (is_out_of_memory(error) and self._can_cut()):
                    raise
            self.close()
            self.num_parts *= 2

    def _can_cut(self) -> bool:
        objective = self.objective
        sharers = self.per_epoch * (self.runtime.world if objective.divisible else 1)
        has_more = self.num_parts < math.ceil(len(self.items) / sharers)
        return has_more and _has_parts(objective) and not batch_norms(objective)

    def close(self) -> None:
        if self._reading is not None:
            self._reading.close()
        self._reading = None


def _has_parts(objective: Objective) -> bool:
    return objective.divisible or type(objective).encode is not Objective.encode


def _has_finite_gradient(
    loss: Tensor, trained: list[Tensor], scaler: Any, optimizer: Any, most: float, runtime: Runtime
) -> bool:
    """Average the loss and the gradients over the processes, then unscale and clip."""
    if runtime.world > 1:
        for parameter in trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        runtime.average([loss, *(p.grad for p in trained if p.grad is not None)])
        for parameter in trained:  # As in one process, a view that no clip used takes no step.
            if parameter.grad is not None and not parameter.grad.any():
                parameter.grad = None
    scaler.unscale_(optimizer)
    return bool(nn.utils.clip_grad_norm_(trained, most).isfinite())


def fit(
    objective: Objective,
    items: Items,
    schedule: Schedule,
    runtime: Runtime,
    *,
    title: str = "training",
    collate: Callable[[list[Any]], Any] | None = None,
    checkpoint: Path | None = None,
) -> list[float]:
    """Train `objective` in place, leave it in eval mode, and return each epoch's mean loss.

    With `checkpoint`, that file holds the state after the latest epoch, and training goes on from
    it if it is there. Batches are moved to the device before `objective` sees them. The global
    random state is left as it was.
    """
    if schedule.accumulation > 1 and not _has_parts(objective):
        raise InputError(
            f"{title}: this loss compares the clips of a batch and has no encode(), so it cannot "
            "be accumulated."
        )
    device = runtime.device.type
    place(objective, runtime)
    optimizer = torch.optim.AdamW(
        objective.parameter_groups(schedule),
        lr=schedule.learning_rate,
        weight_decay=schedule.weight_decay,
        fused=device in ("cpu", "cuda"),
    )
    scaler = torch.amp.GradScaler(device, _FIRST_LOSS_SCALE, enabled=runtime.precision == "float16")
    peaks = [group["lr"] for group in optimizer.param_groups]
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    losses = restore_checkpoint(checkpoint, objective, optimizer, scaler) if checkpoint else []
    runtime.broadcast([*objective.parameters(), *objective.buffers()])
    batches = _Batches(objective, items, schedule, runtime, collate)
    per_epoch = batches.per_epoch
    steps = range(len(losses) * per_epoch, schedule.epochs * per_epoch)

    with closing(batches), torch.enable_grad():
        for step in track(steps, title) if runtime.rank == 0 else steps:
            epoch, position = divmod(step, per_epoch)
            if position == 0:
                with runtime.seeded(derived_seed(schedule.seed, "epoch", epoch)):
                    objective.start_epoch(epoch)
                objective.train()
                total = torch.zeros((), device=runtime.device)

            loss = batches.backward(step, scaler.scale)
            # Gradients are the same on every process, so all of them stop together.
            if _has_finite_gradient(
                loss, trained, scaler, optimizer, schedule.max_grad_norm, runtime
            ):
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * schedule.rate_factor(step, steps.stop)
                optimizer.step()
            elif scaler.get_scale() <= 1 or not loss.isfinite():
                half = ", or use --precision float32" if scaler.is_enabled() else ""
                kept = f" The state after epoch {epoch} is in {checkpoint}." if checkpoint else ""
                raise TrainingError(
                    f"{title}: the loss or its gradient is not finite in epoch {epoch + 1}. "
                    f"Lower the learning rate{half}.{kept if epoch else ''}"
                )
            scaler.update()
            optimizer.zero_grad()
            total += loss

            if position == per_epoch - 1:
                losses.append(total.item() / per_epoch)
                runtime.log({f"{title}/loss": losses[-1]}, epoch + 1)
                runtime.broadcast(list(objective.buffers()))
                if checkpoint and runtime.rank == 0:
                    save_checkpoint(checkpoint, objective, optimizer, scaler, losses)
                if (epoch + 1) % math.ceil(schedule.epochs / 5) == 0:
                    runtime.say(
                        f"{title}: epoch {epoch + 1}/{schedule.epochs}, loss {losses[-1]:.3f}"
                    )

    objective.eval()
    return losses
