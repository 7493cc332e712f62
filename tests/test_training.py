"""The loop, and the scores."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from pov_prompts._utils.errors import TrainingError
from pov_prompts.data.manifest import Row
from pov_prompts.training.intervals import accuracy_interval
from pov_prompts.training.loop import Objective, Schedule, fit
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import Predictions, score

SCHEDULE = Schedule(epochs=4, batch_size=4, learning_rate=0.1)


class Line(Objective):
    def __init__(self, dropout=0.0, fail_in=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.fail_in = nn.Sequential(nn.Dropout(dropout), nn.Linear(2, 1)), fail_in

    def start_epoch(self, epoch):
        self.scale = torch.nan if epoch == self.fail_in else 1.0

    def forward(self, batch):
        return self.scale * (self.layers(batch["x"])[:, 0] - batch["x"].sum(1)).square().mean()


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": torch.randn(2) + index / 10, "reader": os.getpid()}


def fitted(objective, schedule=SCHEDULE, workers=0, precision="float32", **options):
    losses = fit(objective, Noisy(), schedule, Runtime(precision, workers, device="cpu"), **options)
    return {"losses": torch.tensor(losses), **objective.state_dict()}


def test_the_rate_rises_then_follows_a_cosine():
    schedule = replace(SCHEDULE, warmup=0.2, floor=0.0)
    factors = [schedule.rate_factor(step, 10) for step in (0, 1, 2, 6)]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 0.5])


def test_the_loss_falls_whatever_the_workers_or_accumulation():
    expected = fitted(Line())
    assert expected["losses"][-1] < expected["losses"][0] / 2
    torch.testing.assert_close(fitted(Line(), workers=1), expected)
    for parts in (3, 6):
        torch.testing.assert_close(fitted(Line(), replace(SCHEDULE, accumulation=parts)), expected)


def test_a_loss_that_is_not_finite_stops_with_a_state_to_go_on_from(tmp_path):
    file = tmp_path / "state.safetensors"
    with pytest.raises(TrainingError, match=r"not finite in epoch 3.*after epoch 2"):
        fitted(Line(0.3, fail_in=2), checkpoint=file)
    resumed = fitted(Line(0.3, fail_in=0), checkpoint=file)
    torch.testing.assert_close(resumed, fitted(Line(0.3)), atol=0, rtol=0)


def test_workers_start_once_and_the_global_seed_is_left_alone():
    objective, readers = Line(0.3), set()
    objective.register_forward_pre_hook(
        lambda _, given: readers.update(given[0]["reader"].tolist())
    )
    before = torch.get_rng_state()
    fitted(objective, workers=1)
    assert len(readers) == 1 and os.getpid() not in readers
    assert torch.get_rng_state().equal(before)


class Faint(Line):
    """With a small `gain`, its gradients are below the least number of float16."""

    def __init__(self, gain, fail_in=None):
        super().__init__(fail_in=fail_in)
        self.gain = gain

    def forward(self, batch):
        return self.gain * super().forward(batch)


def test_float16_keeps_gradients_that_would_vanish():
    found, expected = (fitted(Faint(4e-9), precision=p) for p in ("float16", "float32"))
    start = Line().layers[1].weight
    assert (expected["layers.1.weight"] - start).norm() > 0.1
    torch.testing.assert_close(
        found["layers.1.weight"], expected["layers.1.weight"], atol=0.01, rtol=0
    )


def test_float16_skips_steps_that_overflow_and_resumes_at_the_same_scale(tmp_path):
    options = {"precision": "float16", "checkpoint": tmp_path / "state.safetensors"}
    with pytest.raises(TrainingError, match=r"epoch 3.*--precision float32"):
        fitted(Faint(200, fail_in=2), **options)
    assert load_file(options["checkpoint"])["scaler/scale"] < 2**10
    resumed = fitted(Faint(200), **options)
    torch.testing.assert_close(resumed, fitted(Faint(200), precision="float16"), atol=0, rtol=0)
    assert resumed["losses"][-1] < resumed["losses"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the list of mapped files")
def test_a_resumed_run_does_not_map_the_file_that_it_replaces(tmp_path):
    file, objective, maps = tmp_path / "state.safetensors", Line(), []
    fitted(Line(), replace(SCHEDULE, epochs=1), checkpoint=file)
    objective.register_forward_hook(lambda *_: maps.append(Path("/proc/self/maps").read_text()))
    fitted(objective, checkpoint=file)
    assert str(file) not in maps[0]


def row(view, label, event=None, **parts):
    return Row(Path("clip.mp4"), view, label, event=event, **parts)


def test_per_view_and_fused_scores_are_separate():
    rows = [row(view, "yes", "one") for view in "abc"]
    probabilities = torch.tensor([[0.9, 0.1], [0.4, 0.6], [0.4, 0.6]])
    ours, bare = (Predictions(probabilities, names) for names in (["yes", "no"], ["no", "yes"]))
    scores = score(rows, ours, baselines={"unprompted": bare})
    assert [entry["action"]["top1"] for entry in scores["views"].values()] == [1, 0, 0]
    assert scores["all"]["action"]["top1"] == pytest.approx(1 / 3)
    assert scores["all"]["unprompted"]["top1"] == pytest.approx(2 / 3)
    fused = scores["fused"]
    assert (fused["rule"], fused["events"], fused["action"]["top1"]) == ("mean probability", 1, 1)


def test_verbs_nouns_top5_and_mean_class_by_hand():
    parts = [[verb, noun] for verb in ("take", "put") for noun in ("cup", "pen", "box")]
    classes = [" ".join(pair) for pair in parts]
    rows = [
        row("a", None, verb=v, noun=n) for v, n in [parts[0], parts[0], parts[5], ("take", "mug")]
    ]
    probabilities = (
        torch.tensor([[30, 1, 2, 25, 22, 20], [90, 4, 3, 2, 1, 0], *[[50, 9, 8, 7, 6, 0]] * 2])
        / 100
    )
    entry = score(rows, Predictions(probabilities, classes), parts)["all"]
    assert [entry["action"][key] for key in ("top1", "top5", "mean_class")] == pytest.approx(
        [0.5, 0.5, 1 / 3]
    )
    assert (entry["verb"]["top1"], entry["noun"]["top1"], entry["noun"]["top5"]) == (0.5, 0.5, 0.75)
    assert entry["verb"]["per_class"] == {
        "take": {"clips": 3, "top1": pytest.approx(2 / 3)},
        "put": {"clips": 1, "top1": 0},
    }


def test_intervals_resample_recordings_or_events_or_a_named_column():
    hits = [1] * 8 + [0] * 4
    predictions = Predictions(torch.eye(2)[hits], ["no", "yes"])
    rows = [
        row("ab"[i % 2], "yes", str(i // 2), recording=str(i // 4), extra={"person": str(i // 3)})
        for i in range(12)
    ]
    for changes, column, name, size in [
        ({}, None, "recording", 4),
        ({}, "person", "person", 3),
        ({"recording": "only one"}, None, "event", 2),
        ({"recording": None, "event": None}, None, "clip", 1),
    ]:
        entry = score([replace(r, **changes) for r in rows], predictions, group_by=column)["all"]
        assert (entry["grouped_by"], entry["groups"]) == (name, 12 // size)
        expected = accuracy_interval(hits, [i // size for i in range(12)])
        assert entry["action"]["interval"] == list(expected)
