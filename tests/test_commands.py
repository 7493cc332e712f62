"""train, evaluate, predict and export, as users call them."""

import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pov_prompts import load_pretrained
from pov_prompts._utils import tensors as tensor_files
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs import estimate
from pov_prompts.runs.settings import AdaptSettings, TrainSettings, recipe_names
from pov_prompts.training.objectives import LearnViews
from tests.clips import action_frames, write_csv, write_frames, write_video
from tests.conftest import TINY, cli

TENSORS = "adapter_model.safetensors"


def train(data, out, *options, fails=False):
    return cli(
        "train", data / "train.csv", *TINY, "--epochs", 2, "--out", out, *options, fails=fails
    )


def rows_of(manifest):
    return [
        {"video": row.video, "view": row.view, "label": row.label, "event": row.event}
        for row in read_manifest(manifest).rows
    ]


def test_a_run_scores_seen_and_unseen_cameras(tiny_run, tiny_data):
    scores = cli("evaluate", tiny_run, tiny_data / "test.csv", "--json").json
    assert {view: entry["seen"] for view, entry in scores["views"].items()} == {
        "a": True,
        "b": True,
        "c": False,
    }
    assert all(e["clips"] == 4 and e["action"]["top1"] == 1 for e in scores["views"].values())
    assert (scores["fused"]["events"], scores["leaks"]) == (4, [])
    table = cli("evaluate", tiny_run, tiny_data / "test.csv").out
    assert "c (unseen)" in table and "backbone alone" in table and "mean probability" in table


def test_a_run_can_be_moved_and_holds_no_paths(tiny_run, tiny_data, tmp_path):
    moved = shutil.copytree(tiny_run, tmp_path / "moved")
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in moved.iterdir())
    assert (moved / TENSORS).stat().st_size < 1_000_000
    settings = json.loads((moved / "settings.json").read_text())["train"]
    assert (settings["seed"], settings["tokens"]) == (0, 2)
    assert (
        json.loads((moved / "metrics.json").read_text())["stage 1"]["schedule"]["learning_rate"] > 0
    )
    clip = tiny_data / "clips/test-0-0-2.mp4"
    (result,) = cli("predict", moved, clip, "--json").json
    assert result["video"] == str(clip) and result["view"] is None
    assert [p["label"] for p in result["predictions"]] == ["open", "close"]
    assert sum(p["probability"] for p in result["predictions"]) == pytest.approx(1)


def test_predict_takes_a_view_or_a_manifest(tiny_run, tiny_data):
    clip = tiny_data / "clips/test-0-0-0.mp4"
    assert "view a" in cli("predict", tiny_run, clip, "--view", "a").out
    assert "'a', 'b'" in cli("predict", tiny_run, clip, "--view", "z", fails=True).err
    assert "nothing.mp4" in cli("predict", tiny_run, "nothing.mp4", fails=True).err
    results = cli("predict", tiny_run, tiny_data / "test.csv", "--json").json
    assert [result["view"] for result in results] == ["a", "b", None] * 4


def test_leaks_are_named(tiny_run, tiny_data):
    same, other_camera = cli("evaluate", tiny_run, tiny_data / "train.csv", "--json").json["leaks"]
    assert same.startswith("12 clips are the same footage") and "train-0-0" in other_camera


def test_views_may_be_missing_or_spelt_in_another_case(tiny_data, tmp_path):
    rows = [
        r for r in rows_of(tiny_data / "train.csv") if (r["view"], r["event"]) != ("b", "train-0-0")
    ]
    write_csv(tmp_path / "train.csv", rows)
    train(tmp_path, tmp_path / "run")
    rows = [row for row in rows_of(tiny_data / "test.csv") if row["view"] != "b"]
    shouted = [row | {"view": row["view"].upper(), "label": row["label"].upper()} for row in rows]
    whole = cli("evaluate", tmp_path / "run", tiny_data / "test.csv", "--json").json
    part = cli(
        "evaluate", tmp_path / "run", write_csv(tmp_path / "test.csv", shouted), "--json"
    ).json
    assert part["views"] == {view: whole["views"][view] for view in "ac"}
    assert part["fused"]["events"] == 4


def test_bad_files_stop_evaluation_unless_skipped(tiny_run, tiny_data, tmp_path):
    (tmp_path / "empty.mp4").touch()
    rows = rows_of(tiny_data / "test.csv")[:5]
    rows[1]["video"], rows[3]["video"] = "gone.mp4", "empty.mp4"
    manifest = write_csv(tmp_path / "test.csv", rows)
    error = cli("evaluate", tiny_run, manifest, fails=True).err
    assert all(part in error for part in ("row 3", "gone.mp4", "row 5", "empty.mp4"))
    assert "3 scored, 2 skipped" in cli("evaluate", tiny_run, manifest, "--skip-bad").out


@pytest.mark.parametrize("workers", [0, 1])
def test_damage_deep_in_a_file_is_named_or_skipped(tiny_run, tiny_data, tmp_path, workers):
    frames = write_frames(tmp_path / "frames", action_frames(0, count=4))
    (frames / "2.png").write_bytes(b"damaged")
    rows = rows_of(tiny_data / "test.csv")
    rows[0]["video"] = frames
    command = ["evaluate", tiny_run, write_csv(tmp_path / "test.csv", rows), "--workers", workers]
    error = cli(*command, fails=True).err
    assert "row 2" in error and "2.png" in error and "Traceback" not in error
    scores = cli(*command, "--skip-bad", "--json").json
    assert (scores["scored"], scores["skipped"], scores["all"]["action"]["top1"]) == (11, 1, 1)


def test_running_out_of_memory_in_stage_2_keeps_stage_1(tiny_data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LearnViews, "forward", Mock(side_effect=torch.cuda.OutOfMemoryError))
        assert "--accumulation" in train(tiny_data, tmp_path, fails=True).err
    said = train(tiny_data, tmp_path, "--accumulation", 2, "--view-learning-rate", 0.001).err
    assert "stage 2: epoch" in said and "stage 1: epoch" not in said


def test_a_run_cast_to_half_precision_saves_and_loads(tiny_run, tmp_path):
    load_pretrained(tiny_run).bfloat16().save_pretrained(tmp_path)
    expected = load_pretrained(tiny_run).backbone.norm.weight.bfloat16().float()
    assert torch.equal(load_pretrained(tmp_path).backbone.norm.weight, expected)


def test_runs_repeat_and_are_never_replaced_unasked(tiny_data, tmp_path):
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        train(tiny_data, tmp_path / name, "--seed", seed)
    first, again, other = (
        (tmp_path / n / TENSORS).read_bytes() for n in ("first", "again", "other")
    )
    assert first == again != other
    assert "--overwrite" in train(tiny_data, tmp_path / "other", fails=True).err
    assert (tmp_path / "other" / TENSORS).read_bytes() == other
    train(tiny_data, tmp_path / "other", "--overwrite")
    assert (tmp_path / "other" / TENSORS).read_bytes() == first


@pytest.mark.parametrize("writes", [1, 3, 5])
def test_after_a_full_disk_the_same_command_gives_the_unbroken_result(
    tiny_data, tmp_path, monkeypatch, writes
):
    train(tiny_data, tmp_path / "unbroken")
    save_file, allowed = tensor_files.save_file, iter(range(writes))

    def fill_up(tensors, path):
        save_file(tensors, path)
        if next(allowed, None) is None:
            path.write_bytes(path.read_bytes()[:100])
            raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "save_file", fill_up)
        assert "No space left" in train(tiny_data, tmp_path / "run", fails=True).err
    assert "other settings" in train(tiny_data, tmp_path / "run", "--seed", 1, fails=True).err
    assert "Going on" in train(tiny_data, tmp_path / "run").err
    unbroken, resumed = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("unbroken", "run")
    )
    assert resumed == unbroken


def test_stage_views_keeps_a_trained_backbone_and_its_head(tiny_run, tiny_data, tmp_path):
    options = ["--backbone", tiny_run, "--stage", "views", "--level", "0,2", "--tokens", 3]
    train(tiny_data, tmp_path, *options, "--test", tiny_data / "test.csv")
    before, after = load_pretrained(tiny_run), load_pretrained(tmp_path)
    torch.testing.assert_close(
        after.backbone.state_dict(), before.backbone.state_dict(), atol=0, rtol=0
    )
    assert after.views == ["a", "b", "c"] and list(after.view_prompts.widths) == [0, 2]
    assert "## Scores" in (tmp_path / "README.md").read_text()
    assert str(tiny_run) not in (tmp_path / "settings.json").read_text()


def test_a_run_remembers_what_its_backbone_learned_from(tiny_run, tiny_data, tmp_path):
    options = ["--backbone", tiny_run, "--stage", "views", "--epochs", 1, "--out", tmp_path]
    cli("train", tiny_data / "test.csv", *options)
    leaks = cli("evaluate", tmp_path, tiny_data / "train.csv", "--json").json["leaks"]
    assert leaks[0].startswith("12 clips are the same footage")


def test_lora_takes_the_place_of_full_tuning(tiny_run, tiny_data, tmp_path):
    train(tiny_data, tmp_path, "--backbone", tiny_run, "--lora", 2, "--checkpointing")
    tensors = load_file(tmp_path / TENSORS)
    assert tensors["backbone.blocks.0.attn.qkv.lora_B.weight"].any()
    before, after = load_pretrained(tiny_run).backbone, load_pretrained(tmp_path).backbone
    assert torch.equal(after.blocks[0].attn.qkv.base_layer.weight, before.blocks[0].attn.qkv.weight)


def test_losses_reach_tensorboard(tiny_data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tiny_data, tmp_path, "--tracker", "tensorboard")
    events = EventAccumulator(str(tmp_path / "pov-prompts")).Reload().Scalars("stage 1/loss")
    losses = json.loads((tmp_path / "metrics.json").read_text())["stage 1"]["losses"]
    assert [event.value for event in events] == pytest.approx(losses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--views", "a,z"], "'a', 'b', 'c'"),
        (["--size", "big"], "size 'big'"),
        (["--size", "4"], "smaller than one patch"),
        (["--batch-size", 0], "batch_size must be from 1"),
        (["--joint", "max"], "'mean', 'sum'"),
        (["--level", "99"], "layers from 0 to"),
        (["--tracker", "nothing"], "No tracker"),
        (["--settings", "nothing"], "paper-h2o"),
    ],
)
def test_bad_options_are_explained_and_leave_nothing(tiny_data, tmp_path, options, message):
    assert message in train(tiny_data, tmp_path / "run", *options, fails=True).err
    assert not (tmp_path / "run").exists()


def test_settings_come_from_a_file_with_flags_on_top(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text(
        '\ufeff[Train]\r\nBatch-Size = 4\nviews = ["a", "b"]\nsize = 64\njoint = "SUM"\nseed = 3'
    )
    expected = TrainSettings(batch_size=4, views="a,b", size="64", joint="sum", seed=1)
    assert TrainSettings.load(str(file), {"seed": 1}) == expected
    for text, message in {
        "epochs = 3": r"under \[train\]",
        "[train]\nepoch = 3": "'epoch' is unknown",
        "[train]\nepochs = 1.5": "of type int",
        "[train]\nepochs: 3": "line 2",
    }.items():
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            TrainSettings.load(str(file), {})


def test_the_papers_recipes_load():
    masks = {name: TrainSettings.load(name, {}).mask_size for name in recipe_names()}
    assert masks == {"paper-assembly101": 1, "paper-h2o": 20}
    assert {AdaptSettings.load(name, {}).method for name in masks} == {"paper"}


@pytest.mark.parametrize("recipe", [["--stage", "views"], ["--epochs", 20, "--no-starter"]])
def test_an_action_that_shows_only_by_its_side_at_the_edge_of_a_wide_picture(tmp_path, recipe):
    """Mirroring, or a centre crop, would make the two classes the same."""
    rows = []
    for number in range(12):
        frames = np.full((4, 36, 64, 3), 5 * number, np.uint8)
        frames[:, :, :12] = (255, 0, 0)
        frames[:, :, -12:] = (0, 0, 255)
        video = write_video(tmp_path / f"{number}.mp4", frames[:, :, :: (1, -1)[number % 2]], 8)
        rows.append({"video": video, "view": "a", "label": ("gauche", "droite")[number % 2]})
    write_csv(tmp_path / "train.csv", rows[:8])
    options = [*recipe, "--test", write_csv(tmp_path / "test.csv", rows[8:])]
    train(tmp_path, tmp_path / "run", *options)
    scores = json.loads((tmp_path / "run/metrics.json").read_text())["scores"]
    assert scores["all"]["action"]["top1"] == 1


@pytest.mark.parametrize(
    ("seconds", "said"), [(0.5, "about 16 minutes"), (9, "The default recipe")]
)
def test_a_long_job_says_so_first(tiny_data, tmp_path, monkeypatch, seconds, said):
    monkeypatch.setattr(estimate, "seconds_a_pass", lambda *_: seconds)
    monkeypatch.setattr("pov_prompts.training.stages.fit", Mock(return_value=[]))
    # 18 clips, 15 times over, at 3 forward passes in stage 1 and 4 in stage 2.
    assert said in train(tiny_data, tmp_path, "--epochs", 15, "--no-starter").err


def test_export_agrees_with_predict(tiny_run, tiny_data, tmp_path):
    import onnxruntime

    from pov_prompts.runs.run import Run

    cli("export", tiny_run, "--view", "b", "--out", tmp_path / "b.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "b.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    row = read_manifest(tiny_data / "test.csv").rows[1]
    (logits,) = session.run(
        None, {"clips": Run.load(tiny_run).clips([row])[0]["clip"][None].numpy()}
    )
    (result,) = cli(
        "predict", tiny_run, row.video, "--view", "b", "--json", "--precision", "float32"
    ).json
    expected = {p["label"]: p["probability"] for p in result["predictions"]}
    found = dict(zip(classes, torch.tensor(logits[0]).softmax(0).tolist(), strict=True))
    assert found == pytest.approx(expected, abs=1e-5)


def test_the_demo_trains_with_masks_and_adds_the_head_camera(tmp_path):
    table = cli("demo", "--out", tmp_path, "--epochs", 1, "--repeats", 2).out
    assert load_pretrained(tmp_path / "adapted").views[-1] == "head"
    assert "before adapting" in table and "verb top-1" in table and "synthetic" in table
    assert "never filmed" in table and len(read_manifest(tmp_path / "adapt.csv").rows) == 9 * 5
    assert load_pretrained(tmp_path / "run").masks is not None
    assert "already exists" in cli("demo", "--out", tmp_path, fails=True).err


def test_help_and_the_core_import_nothing_heavy():
    script = """
import sys
from pov_prompts.cli import main
try:
    main(["train", "--help"])
except SystemExit:
    assert "torch" not in sys.modules
from pov_prompts import *
heavy = {"accelerate", "av", "peft", "pytorchvideo", "timm", "torchvision", "transformers"}
assert not (heavy | {"pov_prompts.temporal"}) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
