"""Training one view never moves another, whatever the loop and the optimiser.

Views are rows of one parameter, so weight decay and momentum would move those that a step did not
use. Around the step of any `torch.optim` optimiser, rows that got no gradient are therefore held
still. The classifier, LoRA and masks serve the source views, and are held when only added views
learn. Gradients are read after DDP has averaged them, so every process holds the same rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.weights.names import is_lora
from pov_prompts.model.parts import ModelParts, living_models

_Rule = Callable[[], Tensor | None]
"""Reads the gradients, and says which values of a parameter to hold."""


def _idle_rows(table: Tensor) -> Tensor | None:
    return None if table.grad is None else ~table.grad.flatten(1).any(1)[:, None, None]


def _only_added_views_learn(model: ModelParts) -> Tensor | None:
    prompts = model.view_prompts
    if (idle := _idle_rows(prompts.tables()[0])) is None:
        return None
    return idle[[prompts.index(view) for view in prompts.sources]].all() & ~idle.all()


def _shared(model: ModelParts) -> list[Tensor]:
    """What trains for all views; nothing if more is unfrozen, to fine-tune the backbone."""
    prompts = model.view_prompts
    if not prompts.num_tokens or len(prompts.sources) == len(prompts.views):
        return []
    classifier = model.host.classifier
    head = set() if classifier is None else set(classifier.parameters())
    trained = {name: p for name, p in model.backbone.named_parameters() if p.requires_grad}
    if not all(p in head or is_lora(name) for name, p in trained.items()):
        return []
    return [*trained.values(), *(model.masks.parameters() if model.masks else ())]


class _Step:
    """One step of an optimiser: the values that it began with, and which of them to put back."""

    def __init__(self, optimizer: Optimizer) -> None:
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        rules: dict[Tensor, _Rule] = {}
        for model in living_models():
            rules |= {table: partial(_idle_rows, table) for table in model.view_prompts.tables()}
            rules |= {p: partial(_only_added_views_learn, model) for p in _shared(model)}
        self.rules = {p: rule for p, rule in rules.items() if p in stepped}
        self.before = {p: p.detach().clone() for p in self.rules}
        self.read_gradients()

    def read_gradients(self) -> None:
        """Now, since some optimisers write their momentum or decay over them."""
        self.idle = {p: rule() for p, rule in self.rules.items()}

    def run(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self.read_gradients()
        return loss

    @torch.no_grad()
    def finish(self) -> None:
        for parameter, idle in self.idle.items():
            if idle is not None:
                parameter.copy_(torch.where(idle, self.before[parameter], parameter))


_steps: "WeakKeyDictionary[Optimizer, list[_Step]]" = WeakKeyDictionary()
"""For each optimiser, its steps in progress: a subclass's calls its parent's."""


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
    step = _Step(optimizer)
    _steps.setdefault(optimizer, []).append(step)

    def watched(argument: Any) -> Any:
        return partial(step.run, argument) if step.rules and callable(argument) else argument

    return (args[0], *map(watched, args[1:])), {k: watched(v) for k, v in kwargs.items()}


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _steps.get(optimizer):
        _steps[optimizer].pop().finish()


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)


@contextmanager
def training_only(model: ModelParts, view: str) -> Iterator[list[nn.Parameter]]:
    prompts = model.view_prompts
    if prompts.views[prompts.index(view)] in prompts.sources:
        raise InputError(
            f"{view!r} is a source view, so training it would move the joint prompt. Add a view."
        )
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    trained = prompts.tables() if view in prompts.owners else list(prompts.tokens.values())
    try:
        model.requires_grad_(False)
        for parameter in trained:
            parameter.requires_grad_(True)
        yield trained
    finally:
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
