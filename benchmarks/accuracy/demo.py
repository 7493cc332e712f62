"""The synthetic demo scene: each part of the paper's method on a small MViT, over three seeds."""

from dataclasses import replace
from types import SimpleNamespace

from fine_tuned import adapted, trained
from frozen import Camera, hits_of
from tables import Results, kept, print_table

from pov_prompts.data.demo import FIXED_VIEWS, HEAD_VIEW, write_demo
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs.settings import TrainSettings

TINY = TrainSettings(backbone="mvit-tiny", size="48", epochs=10, view_epochs=1, starter=False)


def demo(_, cache, everything=False):
    scene, results = cache / "demo", Results()
    if not (scene / "train.csv").exists():
        write_demo(scene, adapt_repeats=5)
    source = read_manifest(scene / "train.csv").select(FIXED_VIEWS)
    fold = [read_manifest(scene / f"{split}.csv").rows for split in ("train", "adapt", "test")]
    for seed in range(3):
        settings = replace(TINY, seed=seed)
        bare = trained(source, replace(settings, masks="off"), scene / f"bare-{seed}")
        run = trained(source, settings, scene / f"masked-{seed}")
        camera = Camera.of(run, SimpleNamespace(sources=FIXED_VIEWS), fold, HEAD_VIEW)
        every, found = range(len(camera.rows)), {}
        for name, one in (("source only", bare), ("masking prompts", run)):
            with one.model.prompts_disabled():
                found[name] = hits_of(one, camera.test)
        found["and view prompts"] = hits_of(run, camera.test)
        for name, arguments in (("unlabelled", (every,)), ("synchronised", (every, every))):
            case = camera, arguments, {"refine": True}
            found[f"adapted: {name}"] = kept(cache, ("demo", seed, name), adapted, *case)
        for name, hits in found.items():  # Seeds share their clips, so they stay in one group.
            results.add(name, ["head"], [replace(r, view=str(seed)) for r in camera.test], hits)
    rows = [[name, results.with_gain(name, "source only", "head")] for name in found]
    print_table("Top-1, and its gain over the source-only model", ["head"], rows)
