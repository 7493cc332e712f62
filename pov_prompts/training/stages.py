"""Training a wrapped model in stages, each with its own checkpoint and its line in a record."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pov_prompts._utils.identity import job_hash
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.loop import Objective, Schedule, fit
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.tuning import Budget, Tuning


@dataclass
class Stages:
    """Where and how stages run.

    Attributes:
        checkpoints: A folder for the state after each epoch, from which the same stages go on.
        record: Each finished stage's schedule and losses, by its name.
    """

    runtime: Runtime
    tuning: Tuning = field(default_factory=Tuning)
    checkpoints: Path | None = None
    record: dict[str, Any] = field(default_factory=dict)

    def tuned(self, **changes: Any) -> Stages:
        """The same stages and record, under other options."""
        return replace(self, tuning=replace(self.tuning, **changes))

    def learn(self, name: str, objective: Objective, items: Items, budget: Budget) -> None:
        """Run one stage. The objective holds the wrapped model as its `model`."""
        schedule = Schedule(**budget.plan(self.tuning, len(items)))
        model: Any = objective.model
        # A stage's state is of no use once an earlier stage has run differently.
        earlier = [entry.get("losses") for entry in self.record.values() if isinstance(entry, dict)]
        stem = job_hash(name, replace(schedule, accumulation=1), earlier)
        file = self.checkpoints and self.checkpoints / f"{stem}.safetensors"
        before, model.token_dropout = model.token_dropout, budget.dropout(self.tuning)
        try:
            losses = fit(objective, items, schedule, self.runtime, title=name, checkpoint=file)
        finally:
            model.token_dropout = before
        self.record[name] = {"schedule": asdict(schedule), "losses": losses}


@contextmanager
def modes_kept(model: PromptedModel) -> Iterator[None]:
    """Put back each module's mode and `requires_grad` flags. By name, since views make new ones."""
    flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    modes = {name: module.training for name, module in model.named_modules()}
    try:
        yield
    finally:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(flags.get(name, True))
        for name, module in model.named_modules():
            module.training = modes.get(name, modes[""])
