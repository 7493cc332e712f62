"""The one training loop.

Every random draw is seeded by where it happens (the epoch and item, or the step), not by what came
before. So a resumed run equals an unbroken one, and workers and processes see the same data.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, TrainingError
from pov_prompts._utils.progress import track
from pov_prompts.training.checkpoint import restore_checkpoint, save_checkpoint
from pov_prompts.training.feed import Items, Key, feed
from pov_prompts.training.runtime import Runtime


class Objective(nn.Module):
    """A stage or a baseline: `forward(batch)` gives the mean loss, and what needs gradients trains.

    State that must survive a restart belongs in parameters or buffers.

    Attributes:
        divisible: Whether the loss is a mean over items. If not, a batch is never cut into parts,
            and every process runs all of it.
    """

    divisible = True

    def start_epoch(self, epoch: int) -> None:
        """Called on every process before each epoch."""

    def parameter_groups(self, schedule: "Schedule") -> list[dict[str, Any]]:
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
        accumulation: How many parts each process cuts its share of a batch into, to save memory.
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
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _shares(
    size: int, epoch: int, schedule: Schedule, rank: int, world: int
) -> Iterator[tuple[list[Key], float]]:
    """This process's parts of each batch, with the weight of each part's loss."""
    generator = torch.Generator().manual_seed(derived_seed(schedule.seed, epoch))
    order = torch.randperm(size, generator=generator)
    parts = world * schedule.accumulation
    # Even batches, since a last one of a few items would make a noisy step.
    for batch in order.tensor_split(math.ceil(size / schedule.batch_size)):
        for part in batch.tensor_split(parts)[rank::world]:
            # A process with nothing to do still joins the step, with a weight of zero.
            indices = part.tolist() or batch[:1].tolist()
            keys = [(index, derived_seed(schedule.seed, epoch, index)) for index in indices]
            yield keys, world * len(part) / len(batch)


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
    it if it is there. Batches are dictionaries, moved to the device before `objective` sees them.
    """
    if schedule.accumulation > 1 and not objective.divisible:
        raise InputError(
            f"{title}: this loss compares the clips of a batch, so it cannot be accumulated. "
            "Use --checkpointing to save memory."
        )
    accelerator = runtime.accelerator
    place = (runtime.rank, runtime.world) if objective.divisible else (0, 1)
    objective.to(runtime.device)
    optimizer = torch.optim.AdamW(
        objective.parameter_groups(schedule),
        lr=schedule.learning_rate,
        weight_decay=schedule.weight_decay,
        fused=True,
    )
    peaks = [group["lr"] for group in optimizer.param_groups]
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    losses = restore_checkpoint(checkpoint, objective, optimizer) if checkpoint else []
    model = accelerator.prepare_model(objective)
    per_epoch = math.ceil(len(items) / schedule.batch_size)
    steps = range(len(losses) * per_epoch, schedule.epochs * per_epoch)

    for step in track(steps, title) if runtime.rank == 0 else steps:
        epoch, position = divmod(step, per_epoch)
        if position == 0:
            objective.start_epoch(epoch)
            objective.train()
            keys, weights = zip(*_shares(len(items), epoch, schedule, *place), strict=True)
            batches = zip(feed(items, keys, runtime, collate=collate), weights, strict=True)
            total: Tensor = torch.zeros((), device=runtime.device)

        torch.manual_seed(derived_seed(schedule.seed, "step", step, runtime.rank))
        for left in reversed(range(schedule.accumulation)):
            batch, weight = next(batches)
            with accelerator.no_sync(model) if left else nullcontext():
                with runtime.autocast():
                    loss = weight * model(batch)
                loss.backward()
            total += loss.detach()

        # Gradients are the same on every process, so all of them stop together.
        if not nn.utils.clip_grad_norm_(trained, schedule.max_grad_norm).isfinite():
            kept = f" The state after epoch {epoch} is in {checkpoint}." if checkpoint else ""
            raise TrainingError(
                f"{title}: the loss or its gradient is not finite in epoch {epoch + 1}. "
                f"Lower the learning rate.{kept if epoch else ''}"
            )
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * schedule.rate_factor(step, steps.stop)
        optimizer.step()
        optimizer.zero_grad()

        if position == per_epoch - 1:
            losses.append(accelerator.reduce(total, "mean").item() / per_epoch)
            accelerator.log({f"{title}/loss": losses[-1]}, step=epoch + 1)
            if checkpoint and runtime.rank == 0:
                save_checkpoint(checkpoint, objective, optimizer, losses)
            if (epoch + 1) % math.ceil(schedule.epochs / 5) == 0:
                runtime.say(f"{title}: epoch {epoch + 1}/{schedule.epochs}, loss {losses[-1]:.3f}")

    accelerator.clear()
    objective.eval()
    return losses
