"""Adding a camera, and comparing the ways to do it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from pov_prompts import load_pretrained
from pov_prompts.adaptation import objectives as adaptation
from pov_prompts.adaptation.guard import reason_to_undo
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs.adapt import METHODS, plan_adaptation
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from tests.clips import action_frames, write_csv, write_video
from tests.conftest import TINY, cli
from tests.hosts import assert_equal, wrapped
from tests.trees import write_assembly101_tree, write_h2o_tree

CLIPS = torch.randn(2, 3, 4, 32, 32, generator=torch.Generator().manual_seed(0))
TRAINS = {"tent": "norm", "shot": "blocks", "aad": "blocks", "finetune": "blocks"}


def adapt(run, manifest, out, *options, fails=False):
    return cli("adapt", run, manifest, "--view", "c", "--out", out, *options, fails=fails)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_adds_a_view_and_trains_only_its_own_parameters(
    method, tiny_run, tiny_data, tmp_path
):
    files, shots = contents(tiny_run), ["--shots", 1] * (method in ("labels", "finetune"))
    rate = ["--learning-rate", 1e-3] * (method == "unlabelled")  # Even if the camera is familiar.
    adapt(
        tiny_run,
        tiny_data / "train.csv",
        tmp_path,
        "--method",
        method,
        "--epochs",
        2,
        *shots,
        *rate,
    )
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


def test_the_method_follows_the_manifest_and_labels_are_read_only_for_shots(tiny_run, tiny_data):
    run, manifest = Run.load(tiny_run), read_manifest(tiny_data / "train.csv")
    paired = plan_adaptation(run, manifest, "c", AdaptSettings())
    alone = plan_adaptation(run, manifest.select("c"), "c", AdaptSettings())
    assert (paired.method, len(paired.teachers), alone.method) == ("pairs", 12, "unlabelled")
    assert [row.label for row in paired.rows + alone.rows] == [None] * 12
    rows = [r for r in manifest.rows if r.view == "c" or r.event == "train-0-0"]
    assert (
        plan_adaptation(run, replace(manifest, rows=rows), "c", AdaptSettings()).method
        == "unlabelled"
    )
    few = plan_adaptation(run, manifest, "c", AdaptSettings(shots=2))
    assert (few.method, [row.label for row in few.rows]) == ("labels", ["open"] * 2 + ["close"] * 2)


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
    said = adapt(tiny_run, tmp_path / "train.csv", tmp_path / "new", "--epochs", 25).err
    assert "'pairs'" in said and "taught by a, b" in said
    scores = cli("evaluate", tmp_path / "new", tmp_path / "test.csv", "--json").json["views"]
    assert (scores["c"]["unprompted"]["top1"], scores["c"]["action"]["top1"]) == (0, 1)
    assert scores["c"]["seen"] and scores["a"]["action"]["top1"] == 1


def test_a_collapse_is_caught_and_undone(tiny_run, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        adaptation.InfoMax,
        "loss",
        lambda self, features, logits, index: -logits.log_softmax(1)[:, 0].mean(),
    )
    options = ["--method", "infomax", "--rank", 4, "--epochs", 15]
    assert (
        "collapsed, with 100% in one class"
        in adapt(tiny_run, tiny_data / "train.csv", tmp_path, *options).err
    )
    assert_equal(load_pretrained(tmp_path)(CLIPS, "c"), load_pretrained(tiny_run)(CLIPS))
    assert json.loads((tmp_path / "metrics.json").read_text())["adapting c"]["undone"]


def test_a_run_trained_without_mirroring_is_adapted_without(tiny_data, tmp_path):
    manifest, options = tiny_data / "train.csv", ["--views", "a,b", "--no-flip", "--epochs", 1]
    cli("train", manifest, *TINY, *options, "--out", tmp_path / "run")
    adapt(tmp_path / "run", manifest, tmp_path / "new", "--epochs", 1)
    assert json.loads((tmp_path / "new/settings.json").read_text())["adapting c"]["flip"] is False


def test_the_guard_by_hand():
    mixed = torch.eye(4).repeat(10, 1)
    assert reason_to_undo(mixed, mixed, 1) is None
    assert "collapsed" in reason_to_undo(mixed, mixed[[0] * 39 + [1]], 0)
    assert "overturned 100%" in reason_to_undo(mixed, mixed.roll(1, 1), 1)
    assert reason_to_undo(mixed, mixed.roll(1, 1), 0.5) is None
    assert reason_to_undo(mixed, mixed.roll(1, 1), 1, taught=mixed.roll(1, 1)) is None
    assert "agrees less" in reason_to_undo(mixed, mixed.roll(1, 1), 1, taught=mixed)


def test_shot_with_clips_of_two_classes_out_of_ten():
    features = torch.tensor([[1.0, 0.1], [1, 0], [1, -0.1], [-1, 0.1], [-1, 0]])
    probabilities = torch.eye(10)[[3, 3, 7, 7, 7]]
    assert adaptation.nearest_centroids(features, probabilities).tolist() == [3, 3, 3, 7, 7]
    shot = adaptation.Shot(wrapped()[0], adaptation.Target("top", None, None, 1, probabilities))
    shot.labels = probabilities.argmax(1)
    assert shot.loss(features, 200 * probabilities, torch.arange(5)).isfinite()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--view", "A"], "already has the view"),
        (["--view", "z"], "no view 'z'"),
        (["--method", "tent", "--shots", 2], "need each other"),
        (["--method", "infomax", "--accumulation", 2], "cannot be accumulated"),
        (["--method", "magic"], "'auto', 'pairs'"),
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
    for name, method in METHODS.items():
        monkeypatch.setitem(
            METHODS, name, replace(method, budget=replace(method.budget, fewest=1, most=1))
        )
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
    assert source_only["action"] == source_only["unprompted"]
    both = cli(*command, "--seeds", "0,1")
    assert both.err.count("by method 'aad'") == 1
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
