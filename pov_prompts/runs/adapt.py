"""Adding a camera to a run."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.adaptation import objectives as adaptation
from pov_prompts.adaptation.guard import familiarity, reason_to_undo
from pov_prompts.data.leaks import footprint
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.runs.defaults import Budget, augmentation, token_dropout, update_rank
from pov_prompts.runs.rows import label_shares, labelled, readable_rows, respelled, speller
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from pov_prompts.training.inference import infer
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import indices_by

PAIRS_A_CLASS = 5


@dataclass(frozen=True)
class Method:
    """A method's defaults.

    Attributes:
        updates: Whether the view gets a low-rank update.
        smoothing: Of the labels, if it reads them.
        familiar_rate: The share of the learning rate that a fully familiar camera gets.
    """

    objective: type[adaptation.Adaptation]
    budget: Budget
    updates: bool = False
    token_dropout: float = 0.0
    smoothing: float = 0.0
    familiar_rate: float = 1.0


METHODS = {
    "pairs": Method(
        adaptation.Distillation,
        Budget(3e-3, clips=9_000, fewest=5, most=100),
        updates=True,
        token_dropout=0.25,
    ),
    "labels": Method(
        adaptation.Distillation,
        Budget(1.5e-3, clips=5_000, fewest=5, most=100),
        updates=True,
        token_dropout=0.25,
        smoothing=0.1,
        familiar_rate=0.2,
    ),
    "unlabelled": Method(
        adaptation.AnchoredInfoMax,
        Budget(1e-3, clips=1_800, most=20),
        updates=True,
        token_dropout=0.5,
        familiar_rate=0.0,
    ),
    "infomax": Method(adaptation.InfoMax, Budget(1e-2)),
    "finetune": Method(adaptation.FineTune, Budget(1e-4, clips=2_000, fewest=5, most=30)),
    "tent": Method(adaptation.Tent, Budget(1e-3)),
    "shot": Method(adaptation.Shot, Budget(3e-5)),
    "aad": Method(adaptation.AaD, Budget(3e-5)),
}


@dataclass(frozen=True)
class Plan:
    """A method and the rows that it learns from. They have labels only if it may read them.

    Attributes:
        teachers: For `pairs`, the known cameras' rows of the same events.
        available: How many rows the view has in all.
    """

    view: str
    method: str
    rows: list[Row]
    teachers: list[Row]
    available: int

    def __str__(self) -> str:
        sources = ", ".join(dict.fromkeys(row.view for row in self.teachers))
        kind = "labelled" if self.rows[0].label else "unlabelled"
        taught = f", taught by {sources} on the same events" if self.teachers else ""
        used = f"{len(self.rows):,} {kind} clips of its {self.available:,}"
        return f"{self.view} by method '{self.method}', from {used}{taught}"


def _shots(rows: Sequence[Row], count: int, seed: int) -> list[Row]:
    groups, draw = indices_by([row.label for row in rows]).values(), random.Random(seed)
    return [rows[i] for group in groups for i in draw.sample(group, min(count, len(group)))]


def plan_adaptation(run: Run, manifest: Manifest, view: str, settings: AdaptSettings) -> Plan:
    """Choose the method and its rows, and check their files."""
    if speller(run.model.views)(view) in run.model.views:
        raise InputError(
            f"The run already has the view {view!r}: its views are {listed(run.model.views)}."
        )
    manifest = respelled(manifest, run.model)
    target = manifest.select([view])
    events = {row.event for row in target.rows if row.event}
    teachers = [row for row in manifest.rows if row.view in run.model.views and row.event in events]
    taught = {row.event for row in teachers}
    paired = sum(row.event in taught for row in target.rows)
    enough = paired >= min(len(target.rows) / 2, PAIRS_A_CLASS * len(run.classes))
    method = {
        "auto": "labels" if settings.shots else "pairs" if enough else "unlabelled",
        "paper": "finetune" if settings.shots else "infomax",
    }.get(settings.method, settings.method)
    if bool(settings.shots) != (method in ("labels", "finetune")):
        raise InputError("--shots and the methods 'labels' and 'finetune' need each other.")

    if settings.shots:
        rows = _shots(labelled(target).rows, settings.shots, settings.seed)
    else:
        rows = [row.unlabelled() for row in target.rows]
    if method != "pairs":
        teachers = []
    elif not teachers:
        raise InputError(
            f"'pairs' needs rows of {listed(run.model.views)} in {manifest.path} that share an "
            f"'event' with rows of {view!r}."
        )
    else:
        rows = [row for row in rows if row.event in taught]
    readable_rows(Manifest(manifest.path, rows + teachers))
    return Plan(view, method, rows, teachers, len(target.rows))


def _taught(run: Run, plan: Plan, runtime: Runtime) -> tuple[Tensor | None, Tensor | None]:
    """What each clip's prediction and features should be, as far as that is known."""
    if plan.rows[0].label:
        return label_shares(plan.rows, run.classes, METHODS[plan.method].smoothing), None
    if not plan.teachers:
        return None, None
    clips = run.clips(plan.teachers, cache_bytes=0)
    outputs = infer(run.model, clips, run.views_of(plan.teachers), runtime)
    by_event = indices_by([row.event for row in plan.teachers])
    classes, features = (
        torch.stack([table[by_event[row.event]].mean(0) for row in plan.rows])
        for table in (outputs.probabilities, outputs.features)
    )
    return classes, features


def _rank(run: Run, method: Method, settings: AdaptSettings) -> int:
    if settings.rank is not None or not method.updates:
        return settings.rank or 0
    if (updates := run.model.view_prompts.updates) is not None:
        return updates.rank
    return update_rank(run.model.host.widths)


def _target(
    run: Run, plan: Plan, settings: AdaptSettings, runtime: Runtime, ask_starter: bool
) -> adaptation.Target:
    """What is known of the newly added view's clips before it learns."""
    view, prompts, plain = plan.view, run.model.view_prompts, run.clips(plan.rows)
    epochs = METHODS[plan.method].budget.schedule(settings, len(plain)).epochs
    start = infer(run.model, plain, [view] * len(plain), runtime).probabilities
    taught = _taught(run, plan, runtime)
    target = adaptation.Target(view, plain, runtime, epochs, start, settings.diversity, *taught)
    second_opinion = target.classes
    if second_opinion is None and ask_starter and prompts.start_warm(view, 1):
        second_opinion = target.outputs(run.model).probabilities
        prompts.start_warm(view, 0)
    target.familiarity = familiarity(start, second_opinion)
    return target


def adapt(
    run: Run,
    plan: Plan,
    settings: AdaptSettings,
    runtime: Runtime,
    checkpoints: Path | None = None,
    *,
    guarded: bool = True,
) -> None:
    """Add the plan's view to `run`, in place, starting from the joint prompt.

    If `guarded`, a method that reads no labels is undone where it has plainly done harm.
    """
    model, method, view = run.model, METHODS[plan.method], plan.view
    runtime.say(f"Adapting to {plan}.")
    if settings.flip is None:
        settings = replace(settings, flip=run.settings.get("train", {}).get("flip"))
    torch.manual_seed(settings.seed)
    model.add_view(view, rank=_rank(run, method, settings))
    model.gradient_checkpointing = settings.checkpointing
    model.token_dropout = token_dropout(settings, method.token_dropout)
    may_start = method.updates and settings.starter is not False
    target = _target(run, plan, settings, runtime, may_start)
    domain_gap = 1 - target.familiarity
    rate = method.budget.learning_rate * (domain_gap + (1 - domain_gap) * method.familiar_rate)
    schedule = replace(method.budget, learning_rate=rate).schedule(settings, len(plan.rows))
    objective = method.objective(model, target)
    guarded = guarded and not settings.shots
    saved = {p: p.detach().clone() for p in model.parameters() if guarded and p.requires_grad}
    if may_start and domain_gap > 0 and model.view_prompts.start_warm(view, domain_gap):
        runtime.say(f"{view} looks strange, so it begins from {domain_gap:.0%} of the starter.")
    clips = run.clips(plan.rows, augmentation=augmentation(settings, run.classes))
    stage = f"adapting {view}"
    reason = None
    if schedule.learning_rate == 0:
        run.metrics[stage] = {}
        reason = "the run is already sure of this camera, where unlabelled clips tend to do harm"
    else:
        run.learn(stage, objective, clips, schedule, runtime, checkpoints)
    if guarded and not reason:
        after = target.outputs(model).probabilities
        reason = reason_to_undo(target.start, after, target.familiarity, target.classes)
    if reason:
        for parameter, values in saved.items():
            parameter.data.copy_(values)
        runtime.say(f"Warning: {reason}, so {view} keeps the joint prompt.")
    model.backbone.requires_grad_(False)
    run.metrics[stage] |= {"method": plan.method, "undone": reason}
    run.metrics.pop("scores", None)
    run.settings[stage] = asdict(settings)
    run.remember(footprint(plan.rows + plan.teachers))
