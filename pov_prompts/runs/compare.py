"""The paper's protocols, with baselines and ablations, over several seeds."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import new_file, read_json
from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.adapt import METHODS, adapt, plan_adaptation
from pov_prompts.runs.evaluate import evaluate
from pov_prompts.runs.rows import labelled, readable_rows, respelled
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings, TrainSettings, split_names
from pov_prompts.runs.train import Training, rewrapped, source_rows, start_run
from pov_prompts.runs.warm_start import learn_warm_start
from pov_prompts.runs.workspace import identity
from pov_prompts.training.runtime import Runtime

NO_DATA, UNSEEN = "no target clips", "unseen fixed camera"
ADAPTED = [  # Protocol, name and method.
    ("zero-shot", "Tent", "tent"),
    ("zero-shot", "SHOT", "shot"),
    ("zero-shot", "AaD", "aad"),
    ("zero-shot", "POV", "infomax"),
    ("zero-shot", "unlabelled (default)", "unlabelled"),
    ("zero-shot, synchronised", "pairs (default)", "pairs"),
    ("few-shot", "POV (all weights)", "finetune"),
    ("few-shot", "labels (default)", "labels"),
]
BASELINES = ("tent", "shot", "aad")
ABLATIONS: dict[str, tuple[str, list[Any]]] = {
    "masks": ("masks", ["off", "hard", "soft"]),
    "simulated-views": ("simulated_views", [0.0, 0.5]),
    "cross-view": ("cross_view_weight", [0.0, 0.001, 0.1]),
    "level": ("level", ["model", "block", "layer"]),
    "joint": ("joint", ["mean", "sum"]),
    "views": ("shared_prompt", [True]),
}
STAGE_1 = ("masks", "simulated_views")
Result = dict[str, Any]


@dataclass(frozen=True)
class Study:
    """What to compare.

    Attributes:
        paper: Gives the learning rate and warm-up of the paper's two ways to adapt.
        targets: The cameras to adapt to.
        unseen: More cameras to score, with no adapting.
        adapt_epochs: Of every method that has neither labels nor teachers, so that they are equal.
    """

    settings: TrainSettings
    paper: AdaptSettings
    targets: Sequence[str]
    unseen: Sequence[str] = ()
    shots: int = 5
    adapt_epochs: int = 10
    ablations: Sequence[str] = ()


class Comparison:
    """Adapts on the targets' rows of `train`, and scores on their rows of `test`."""

    def __init__(self, study: Study, train: Manifest, test: Manifest, runtime: Runtime) -> None:
        held_out = [*study.targets, *study.unseen]
        sources = split_names(study.settings.views or "") or [
            v for v in train.views if v not in held_out
        ]
        if not sources or set(sources) & set(held_out):
            raise InputError(
                f"The source views ({listed(sources)}) must leave out {listed(held_out)}."
            )
        if unknown := set(study.ablations).difference(ABLATIONS):
            raise InputError(
                f"Unknown ablation {listed(unknown)}. Choose from {listed(ABLATIONS)}."
            )
        self.study, self.runtime = study, runtime
        self.source = source_rows(train, replace(study.settings, views=",".join(sources)))
        self.train, self.test = (
            train.select([*sources, *study.targets]),
            labelled(test.select(held_out)),
        )
        if "masks" in study.ablations and not any(row.boxes for row in self.source.rows):
            raise InputError(f"The ablation of masks needs a 'boxes' column in {train.path}.")
        # A label that no source clip has cannot be a shot, but its clip can still be adapted on.
        known = {row.label for row in self.source.rows}
        rows = [row if row.label in known else row.unlabelled() for row in self.train.rows]
        self.train = Manifest(train.path, rows)
        for view in study.targets:
            labelled(self.train.select([view]))
        readable_rows(self.train.select(study.targets))
        readable_rows(self.test)

    def results(self, seed: int, folder: Path | None = None) -> list[Result]:
        """One seed's results. With `folder`, they are kept there and not computed again."""
        name = identity(self.study, self.train.rows + self.test.rows)
        file = folder and folder / f"{name}-seed-{seed}.json"
        if file and file.exists():
            return read_json(file)["results"]
        results = list(self._run(replace(self.study.settings, seed=seed)))
        if file and self.runtime.rank == 0:
            with new_file(file) as temporary:
                temporary.write_text(json.dumps({"seed": seed, "results": results}, indent=1))
        return results

    def _scored(
        self, run: Run, protocol: str, method: str, views: Sequence[str]
    ) -> Iterator[Result]:
        if views:
            scores = evaluate(run, self.test.select(views), self.runtime).scores
            notes = {"leaks": scores["leaks"], "synthetic": scores["synthetic"]}
            for view in views:
                yield (
                    {"protocol": protocol, "method": method, "view": view}
                    | scores["views"][view]
                    | notes
                )

    def _trained(self, settings: TrainSettings, stage_1: Run | None = None) -> Run:
        run = (
            rewrapped(stage_1, self.source, settings)
            if stage_1
            else start_run(self.source, settings)
        )
        training = Training(run, self.source, settings, self.runtime)
        if stage_1 is None and settings.stage == "all":
            training.learn_actions(run)
        training.learn_views(run)
        return run

    def _run(self, settings: TrainSettings) -> Iterator[Result]:
        study, run = self.study, self._trained(settings)
        learn_warm_start(run, respelled(self.source, run.model).rows, settings, self.runtime)
        for protocol, views in ((NO_DATA, study.targets), (UNSEEN, study.unseen)):
            with run.model.prompts_disabled():
                yield from self._scored(run, protocol, "source only", views)
            yield from self._scored(run, protocol, "POV", views)
        for view in study.targets:
            yield from self._adapted(run, view, settings)
        for ablation in study.ablations:
            name, values = ABLATIONS[ablation]
            for value in values:
                changed = replace(settings, **{name: value})
                variant = (
                    run
                    if changed == settings
                    else self._trained(changed, None if name in STAGE_1 else run)
                )
                views = [*study.targets, *study.unseen]
                yield from self._scored(variant, f"ablation, {NO_DATA}", f"{name} = {value}", views)

    def _adapted(self, run: Run, view: str, settings: TrainSettings) -> Iterator[Result]:
        shared = ("batch_size", "accumulation", "checkpointing", "flip", "seed")
        base = AdaptSettings(**{name: getattr(settings, name) for name in shared})
        synchronised = plan_adaptation(run, self.train, view, base).method == "pairs"
        for protocol, name, method in ADAPTED:
            if method == "pairs" and not synchronised:
                continue
            options = replace(
                base,
                method=method,
                shots=self.study.shots if protocol == "few-shot" else None,
                epochs=self.study.adapt_epochs if protocol == "zero-shot" else None,
            )
            if method in ("infomax", "finetune"):
                paper = self.study.paper
                options = replace(options, learning_rate=paper.learning_rate, warmup=paper.warmup)
            adapted = copy.deepcopy(run)
            # The baselines start from the stage 1 model, which has no prompts.
            with adapted.model.prompts_disabled() if method in BASELINES else nullcontext():
                plan = plan_adaptation(run, self.train, view, options)
                # Other people's methods are scored as they are, with no undoing of their harm.
                adapt(adapted, plan, options, self.runtime, guarded=METHODS[method].updates)
                yield from self._scored(adapted, protocol, name, [view])
