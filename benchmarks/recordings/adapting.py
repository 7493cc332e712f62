"""Adapting from uncut videos, beside adapting from the trimmed clips."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
from filming import Scene, events_of

from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.adapt import apply_plan, plan_adaptation
from pov_prompts.runs.predict import predict
from pov_prompts.runs.recordings import windows_of_recordings
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from pov_prompts.training.runtime import Runtime


def recorded(run: Run, scene: Scene, views: list[str], window: float, folder: Path) -> Manifest:
    """Film with cameras that start up to 7 s apart, at their own rates, and cut the windows."""
    rng, videos = np.random.default_rng(0), {view: folder / f"{view}.mp4" for view in views}
    for view, path in videos.items():
        scene.film(path, view, rng.uniform(0, 7), fps=int(rng.choice([24, 25, 30])))
    return windows_of_recordings(run, videos, window=window)


def measure(options: Namespace, manifest: Manifest, folder: Path) -> None:
    """Adapt from each of the `learners` alone, and score on the trimmed clips of the others."""
    runtime, rng, base = Runtime(), np.random.default_rng(0), Run.load(options.run)
    settings, hits = AdaptSettings(refine=options.refine), defaultdict(list)
    for learner in options.learners:
        events, views = events_of(manifest, [learner]), [*base.model.views, *options.views]
        # A third of the actions are followed by a pause of up to 15 s.
        pauses = rng.uniform(0, 15, len(events)) * (rng.random(len(events)) < 1 / 3)
        scenes = {
            "recordings, as performed": Scene(manifest, events),
            "recordings, shuffled with pauses": Scene(manifest, rng.permutation(events), pauses),
        }
        sources = {
            "not adapted": None,
            "trimmed clips": Manifest(
                manifest.path, [r for r in manifest.rows if r.event in events]
            ),
        }
        for name, scene in scenes.items():
            (place := folder / f"{learner} {name}").mkdir()
            sources[name] = recorded(base, scene, views, options.window, place)
        scored = events_of(manifest, [person for person in options.people if person != learner])
        for view in options.views:
            test = [row for row in manifest.select(view).rows if row.event in scored]
            for name, source in sources.items():
                run = Run.load(options.run)
                if source:
                    cameras = source.select([*base.model.views, view])
                    plan = plan_adaptation(run, cameras, view, settings)
                    runtime.say(str(apply_plan(run, plan, settings, runtime)))
                found = [one["predictions"][0]["label"] for one in predict(run, test, runtime)]
                right = [label == row.label for label, row in zip(found, test, strict=True)]
                hits[name, view] += right
                runtime.say(f"{learner}, {view}, {name}: {sum(right)} of {len(right)}")
    print(f"| Adapted from | {' | '.join(options.views)} |\n|---|{'---|' * len(options.views)}")
    for name in sources:
        cells = (f"{100 * np.mean(hits[name, view]):.1f}" for view in options.views)
        print(f"| {name} | {' | '.join(cells)} |")
