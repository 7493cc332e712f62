"""Adding a camera, and comparing the ways to do it."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch

from pov_prompts import load_pretrained
from pov_prompts.adaptation.methods import PUBLISHED
from pov_prompts.adaptation.published import finetune, infomax
from pov_prompts.data.manifest import read_manifest, write_manifest
from pov_prompts.runs.adapt import plan_adaptation
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from tests.clips import action_frames, write_csv, write_video
from tests.conftest import TINY, cli
from tests.hosts import assert_equal
from tests.trees import write_assembly101_tree, write_h2o_tree

CLIPS = torch.randn(2, 3, 4, 32, 32, generator=torch.Generator().manual_seed(0))
TRAINS = {"tent": "norm", "shot": "blocks", "aad": "blocks", "finetune": "blocks"}


def adapt(run, manifest, out, *options, fails=False):
    return cli("adapt", run, manifest, "--view", "c", "--out", out, *options, fails=fails)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("method", ["unlabelled", *PUBLISHED])
def test_each_method_adds_a_view_and_trains_only_its_own_parameters(
    method, tiny_run, tiny_data, tmp_path
):
    files, shots = contents(tiny_run), ["--shots", 1] * (method == "finetune")
    options = ["--method", method, "--epochs", 2, *shots]
    adapt(tiny_run, tiny_data / "train.csv", tmp_path, *options)
    before, after = load_pretrained(tiny_run), load_pretrained(tmp_path)
    assert contents(tiny_run) == files and after.views == ["a", "b", "c"]
    assert not torch.equal(after(CLIPS, "c"), before(CLIPS))
    old = before.backbone.state_dict()
    changed = [
        name for name, t in after.backbone.state_dict().items() if not torch.equal(t, old[name])
    ]
    if method not in TRAINS:
        assert not changed
        assert all(
            torch.equal(after(CLIPS, view), before(CLIPS, view)) for view in ("a", "b", None)
        )
        assert (tmp_path / "adapter_model.safetensors").stat().st_size < 1_000_000
    assert any("attn.qkv" in name for name in changed) == (TRAINS.get(method) == "blocks")
    assert any("head" in name for name in changed) == (method in ("aad", "finetune"))
    assert any("norm" in name for name in changed) == (method in TRAINS)


def test_the_plan_follows_the_manifest_and_labels_are_read_only_if_asked(tiny_run, tiny_data):
    run, manifest = Run.load(tiny_run), read_manifest(tiny_data / "train.csv")
    paired = plan_adaptation(run, manifest, "c", AdaptSettings())
    alone = plan_adaptation(run, manifest, "c", AdaptSettings(method="unlabelled"))
    assert (len(paired.teachers), alone.teachers) == (12, [])
    assert {row.label for row in paired.rows + paired.teachers + alone.rows} == {None}
    few = plan_adaptation(run, manifest, "c", AdaptSettings(shots=2))
    assert Counter(row.label for row in few.rows) == {"open": 2, "close": 2, None: 2}
    assert all(
        r.label for r in plan_adaptation(run, manifest, "c", AdaptSettings(labels=True)).rows
    )


def test_suggested_clips_are_labelled_and_adapted_on_again_and_reported(tiny_run, tmp_path):
    """The new camera shows each action in the other's colour."""
    rows = [
        {"video": write_video(tmp_path / f"{i}.mp4", action_frames(i % 2, seed=i), 8), "view": "c"}
        for i in range(8)
    ]
    clips, asked = write_csv(tmp_path / "new.csv", rows), tmp_path / "to-label.csv"
    cli("suggest", tiny_run, clips, "--view", "c", "--count", 2, "--out", asked)
    assert "label" in asked.read_text().splitlines()[0]

    def answer(manifest, path):
        rows = read_manifest(manifest).rows
        answers = [replace(r, label=("close", "open")[int(r.video.stem) % 2]) for r in rows]
        write_manifest(path, answers, overwrite=True)
        return path

    options = ["--view", "c", "--labels", "--json", "--out"]
    first = cli("adapt", tiny_run, clips, answer(asked, asked), *options, tmp_path / "first").json
    assert (first["clips"], first["labelled"], first["applied"]) == (8, 2, False)
    assert "it is confident" in first["reason"]
    every = answer(clips, tmp_path / "all.csv")
    again = cli("adapt", tmp_path / "first", every, *options, tmp_path / "again").json
    assert [again[key] for key in ("labelled", "replaced", "before", "after")] == [8, False, 0, 1]
    cli("report", tmp_path / "again", every, "--out", tmp_path / "page.html")
    assert ">c</th><td>0.0</td><td>100.0</td><td>+100.0</td>" in (tmp_path / "page.html").read_text(
        "utf-8"
    )


def test_synchronised_cameras_teach_one_that_swaps_the_classes(tiny_run, tiny_data, tmp_path):
    """The new camera shows each action in the other's colour, so only teaching can fix it."""
    for split in ("train", "test"):
        rows = []
        for row in read_manifest(tiny_data / f"{split}.csv").rows:
            video = row.video
            if row.view == "c":
                frames = action_frames(
                    int(row.label == "open"), 2, seed=row.line + 50 * (split == "test")
                )
                video = write_video(tmp_path / video.name, frames, 8)
            label = row.label if split == "test" else ""
            rows.append({"video": video, "view": row.view, "label": label, "event": row.event})
        write_csv(tmp_path / f"{split}.csv", rows)
    said = adapt(tiny_run, tmp_path / "train.csv", tmp_path / "new", "--no-refine").err
    assert "0% before and 100% after" in said and "taught by a, b" in said
    scores = cli("evaluate", tmp_path / "new", tmp_path / "test.csv", "--json").json["views"]
    assert (scores["c"]["unprompted"]["top1"], scores["c"]["action"]["top1"]) == (0, 1)
    assert scores["c"]["before"]["top1"] == 0 and scores["c"]["trained"] == [
        "a feature alignment",
        "a linear head",
    ]
    assert scores["c"]["seen"] and scores["a"]["action"]["top1"] == 1


def test_a_collapse_is_caught_and_undone(tiny_run, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        infomax.Objective,
        "loss",
        lambda self, features, logits, index: -logits.log_softmax(1)[:, 0].mean(),
    )
    options = ["--method", "infomax", "--rank", 4, "--epochs", 15]
    assert (
        "collapsed, with 100% in one class"
        in adapt(tiny_run, tiny_data / "train.csv", tmp_path, *options).err
    )
    assert_equal(load_pretrained(tmp_path)(CLIPS, "c"), load_pretrained(tiny_run)(CLIPS))
    assert json.loads((tmp_path / "metrics.json").read_text())["adapting c"]["applied"] is False


@pytest.mark.parametrize("flip", [False, True])
def test_clips_are_mirrored_only_if_asked_and_the_adapter_remembers(flip, tiny_data, tmp_path):
    options = ["--views", "a,b", "--stage", "views", *["--flip"] * flip]
    cli("train", tiny_data / "train.csv", *TINY, *options, "--out", tmp_path)
    run = Run(load_pretrained(tmp_path))  # As from the Hub, with no settings.
    assert run.augmentation(AdaptSettings()).flip is flip
    assert run.preprocessing.seconds == 1 and not run.preprocessing.crop


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--view", "A"], "already has the view"),
        (["--view", "z"], "no view 'z'"),
        (["--method", "tent", "--shots", 2], "reads no labels"),
        (["--method", "magic"], "'auto', 'unlabelled'"),
    ],
)
def test_bad_requests_are_explained(tiny_run, tiny_data, tmp_path, options, message):
    assert message in adapt(tiny_run, tiny_data / "train.csv", tmp_path, *options, fails=True).err


def test_the_starting_run_cannot_be_the_output(tiny_run, tiny_data, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert (
        "never changed" in adapt(run, tiny_data / "train.csv", run, "--overwrite", fails=True).err
    )


def test_compare_fills_its_table_and_keeps_finished_seeds(tiny_data, tmp_path, monkeypatch):
    quick = replace(finetune.Objective.budget, fewest=1, most=1)
    monkeypatch.setattr(finetune.Objective, "budget", quick)
    command = [
        "compare",
        tiny_data / "train.csv",
        tiny_data / "test.csv",
        "--targets",
        "c",
        "--unseen",
        "b",
    ]
    command += [
        *TINY,
        "--epochs",
        1,
        "--adapt-epochs",
        1,
        "--ablate",
        "level,views",
        "--out",
        tmp_path,
    ]
    first = cli(*command, "--seeds", 0, "--json").json
    assert (
        len({(r["protocol"], r["method"], r["view"]) for r in first}) == len(first) == 4 + 8 + 2 * 4
    )
    source_only = next(r for r in first if r["method"] == "source only")
    assert source_only["action"].items() <= source_only["unprompted"].items()
    both = cli(*command, "--seeds", "0,1")
    assert both.err.count("c: aad: epoch") == 1
    assert all(
        text in both.out for text in ("Tent", "SHOT", "AaD", "level = layer", "over 2 seeds")
    )
    assert "must leave out" in cli(*command, "--views", "a,c", fails=True).err


@pytest.mark.parametrize(
    ("kind", "write"), [("h2o", write_h2o_tree), ("assembly101", write_assembly101_tree)]
)
def test_the_pov_splits_train_end_to_end_and_their_shared_events_are_noted(kind, write, tmp_path):
    lists = write(tmp_path)
    for name in ("pov_train", "pov_test"):
        cli(
            "import",
            f"pov-{kind}",
            lists[name],
            "--root",
            tmp_path,
            "--out",
            tmp_path / f"{name}.csv",
        )
    recipe = ["--settings", f"paper-{kind}", *TINY, "--epochs", 8, "--view-epochs", 1]
    cli("train", tmp_path / "pov_train.csv", *recipe, "--out", tmp_path / "run")
    scores = cli("evaluate", tmp_path / "run", tmp_path / "pov_test.csv", "--json").json
    assert scores["all"]["action"]["top1"] > 0.6 and scores["all"]["verb"]["top1"] > 0.6
    assert "as this benchmark's split intends" in scores["leaks"][0]
