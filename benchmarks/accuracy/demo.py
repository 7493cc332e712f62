"""The synthetic demo scene: each part of the method, and then its head camera added."""

from dataclasses import replace

from fine_tuned import adapted, top1, trained

from pov_prompts.data.demo import FIXED_VIEWS, HEAD_VIEW, write_demo
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs.settings import TrainSettings

TINY = TrainSettings(backbone="mvit-tiny", size="48", epochs=10, view_epochs=1, starter=False)


def unprompted(run, rows):
    with run.model.prompts_disabled():
        return top1(run, rows), None


def demo(_, cells):
    scene = cells.folder / "scene"
    if not (scene / "train.csv").exists():
        write_demo(scene, adapt_repeats=5)
    source = read_manifest(scene / "train.csv").select(FIXED_VIEWS)
    test = read_manifest(scene / "test.csv").select(HEAD_VIEW).rows
    both = read_manifest(scene / "adapt.csv").rows
    alone = [row for row in both if row.view == HEAD_VIEW]
    for seed in range(3):
        settings = replace(TINY, seed=seed)
        bare = trained(source, replace(settings, masks="off"), cells.folder / f"bare-{seed}")
        run = trained(source, settings, cells.folder / f"masked-{seed}")
        cells.measure("source only", HEAD_VIEW, seed, unprompted, bare, test)
        cells.measure("masking prompts", HEAD_VIEW, seed, unprompted, run, test)
        cells.add("and view prompts", HEAD_VIEW, top1(run, test))
        for name, rows in (("adapted: unlabelled", alone), ("adapted: synchronised", both)):
            cells.measure(name, HEAD_VIEW, seed, adapted, run, rows, HEAD_VIEW, test, {})
