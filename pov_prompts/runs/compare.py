"""The paper's protocols, with baselines and ablations, over several seeds."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import new_file, read_json, refuse_existing
from pov_prompts.adaptation.methods import PUBLISHED
from pov_prompts.adaptation.published import method_named
from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.adapt import apply_plan, plan_adaptation
from pov_prompts.runs.evaluate import evaluate
from pov_prompts.runs.rows import labelled, readable_rows
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings, TrainSettings, split_names
from pov_prompts.runs.train import learn, rewrapped, source_rows, start_run
from pov_prompts.runs.workspace import identity
from pov_prompts.training.runtime import Runtime

NO_DATA, UNSEEN = "no target clips", "unseen fixed camera"
ADAPTED = {  # Each method's protocol, in the order of the table.
    **{name: "zero-shot" for name in PUBLISHED if not method_named(name).needs_labels},
    "unlabelled": "zero-shot",
    "pairs": "zero-shot, synchronised",
    **{name: "few-shot" for name in PUBLISHED if method_named(name).needs_labels},
    "labels": "few-shot",
}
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
    """Adapts on the targets' rows of `footage`, or else of `train`, and scores on `test`."""

    def __init__(
        self,
        study: Study,
        train: Manifest,
        test: Manifest,
        runtime: Runtime,
        footage: Manifest | None = None,
    ) -> None:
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
        self.test, footage = labelled(test.select(held_out)), footage or train
        footage = footage.select(
            [*(view for view in sources if view in footage.views), *study.targets]
        )
        if "masks" in study.ablations and not any(row.boxes for row in self.source.rows):
            raise InputError(f"The ablation of masks needs a 'boxes' column in {train.path}.")
        # A label that no source clip has cannot be a shot, but its clip can still be adapted on.
        known = {row.label for row in self.source.rows}
        rows = [row if row.label in known else row.unlabelled() for row in footage.rows]
        self.footage = Manifest(footage.path, rows)
        for view in study.targets:
            labelled(self.footage.select([view]))
        readable_rows(self.footage.select(study.targets))
        readable_rows(self.test)

    def results(self, seed: int, folder: Path | None = None) -> list[Result]:
        """One seed's results. With `folder`, they are kept there and not computed again."""
        rows = self.source.rows + self.footage.rows + self.test.rows
        name = identity(self.study, rows, self.runtime, self.study.settings.backbone_name)
        file = folder and folder / f"{name}-seed-{seed}.json"
        if file and file.exists():
            return read_json(file)["results"]
        if file:
            refuse_existing(file)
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
        learn(run, self.source, settings, self.runtime, actions=stage_1 is None)
        return run

    def _run(self, settings: TrainSettings) -> Iterator[Result]:
        study, run = self.study, self._trained(settings)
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
                    else self._trained(
                        replace(changed, starter=False), None if name in STAGE_1 else run
                    )
                )
                views = [*study.targets, *study.unseen]
                yield from self._scored(variant, f"ablation, {NO_DATA}", f"{name} = {value}", views)

    def _adapted(self, run: Run, view: str, settings: TrainSettings) -> Iterator[Result]:
        shared = ("batch_size", "accumulation", "checkpointing", "flip", "seed")
        base = AdaptSettings(**{name: getattr(settings, name) for name in shared})
        synchronised = bool(plan_adaptation(run, self.footage, view, base).teachers)
        for method, protocol in ADAPTED.items():
            if method == "pairs" and not synchronised:
                continue
            published = method_named(method) if method in PUBLISHED else None
            options = replace(
                base,
                method=method,
                shots=self.study.shots if protocol == "few-shot" else None,
                epochs=self.study.adapt_epochs if protocol == "zero-shot" else None,
            )
            if published and published.prompted:
                paper = self.study.paper
                options = replace(options, learning_rate=paper.learning_rate, warmup=paper.warmup)
            adapted = copy.deepcopy(run)
            # The baselines start from the stage 1 model, which has no prompts.
            bare = published and not published.prompted
            with adapted.model.prompts_disabled() if bare else nullcontext():
                plan = plan_adaptation(run, self.footage, view, options)
                # Other people's methods are scored as they are, with no undoing of their harm.
                apply_plan(adapted, plan, options, self.runtime, guarded=False)
                name = published.title if published else f"{method} (default)"
                yield from self._scored(adapted, protocol, name, [view])
