"""Answering "none of these": the score, its threshold, and the commands that use it."""

import math

import pytest
import torch

from pov_prompts import adapt, load_pretrained, set_threshold, train_frozen, wrap_with_view_prompts
from pov_prompts._utils.errors import InputError
from pov_prompts.method.familiarity import familiarity, rejection_from
from tests.clips import action_frames, write_csv, write_dataset, write_video
from tests.conftest import TINY, cli
from tests.live.test_watch import lines

KNOWN, WIDTH = 8, 64


def test_familiarity_by_hand():
    logits = torch.tensor([[6.0, 0, 0], [6, 6, 0], [1, 1, 1]])
    assert familiarity(logits).tolist() == pytest.approx([4 / 5, 2 / 5, 0])
    assert torch.allclose(familiarity(logits + 50), familiarity(logits))


@pytest.mark.parametrize(("count", "refused"), [(19, 0), (39, 1), (200, 9)])
def test_the_threshold_is_the_conformal_quantile(count, refused):
    logits = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    assert (familiarity(logits) < rejection_from(logits).threshold).sum() == refused
    assert rejection_from(logits[:18]) is None


def world(seed):
    """A function that films vectors of twice as many actions as the model knows."""
    generator = torch.Generator().manual_seed(seed)
    actions = torch.randn(2 * KNOWN, WIDTH, generator=generator)
    return lambda labels: actions[labels] + torch.randn(len(labels), WIDTH, generator=generator)


def trained(film):
    names, labels = [f"action {n}" for n in range(KNOWN)], torch.arange(400) % KNOWN
    backbone = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(WIDTH, KNOWN))
    model = wrap_with_view_prompts(backbone, ["front"], num_tokens=0, classes=names)
    train_frozen(model, film(labels), labels, "front")
    return model


def refused(model, clips, view):
    with torch.no_grad():
        return model.refuses(familiarity(model(clips, view=view)), view).float().mean().item()


@pytest.mark.parametrize("seed", range(3))
def test_each_view_refuses_few_known_clips_and_most_unknown_ones(seed, tmp_path):
    film, labels = world(seed), torch.arange(2000) % KNOWN
    model = trained(film)
    moments = film(labels[:400])
    adapt(model, "wrist", moments.flip(1), teachers={"front": moments}, groups=range(400))
    for view, seen in (("front", torch.clone), ("wrist", lambda clips: clips.flip(1))):
        assert 0.01 < refused(model, seen(film(labels)), view) < 0.1
        assert refused(model, seen(film(labels + KNOWN)), view) > 0.7


def test_a_threshold_can_be_set_from_other_clips():
    film, labels = world(0), torch.arange(199) % KNOWN
    model, clips = trained(film), film(labels) + film(labels + KNOWN)
    assert refused(model, clips, "front") > 0.1
    set_threshold(model, clips, "front")
    assert refused(model, clips, "front") == pytest.approx(9 / 199)
    with pytest.raises(InputError, match="needs 19 clips, not 18"):
        set_threshold(model, clips[:18], "front")


def moving(action, count, seed):
    frames = action_frames(action, count=count, seed=seed)
    for n, frame in enumerate(frames, seed // 2):
        frame[-8:, 3 * n % 24 : 3 * n % 24 + 4] = 0
    return frames


def test_the_commands_give_an_unknown_action_no_label(tmp_path):
    """The actions are colours. The run knows red and green, and has never seen yellow."""
    rows, run = [], tmp_path / "run"
    for n in range(60):
        video = write_video(tmp_path / f"{n}.mp4", moving(n % 2, 8, n), 8)
        rows.append({"video": video, "view": "a", "label": ("red", "green")[n % 2]})
    cli("train", write_csv(tmp_path / "t.csv", rows), *TINY, "--stage", "views", "--out", run)
    for action, label in ((0, "red"), (2, None)):
        clips = [
            write_video(tmp_path / f"new{n}.mp4", moving(action, 8, 100 + n), 8) for n in range(9)
        ]
        results = cli("predict", run, *clips, "--view", "a", "--json").json
        assert sum(r["none_of_these"] == (label is None) for r in results) >= 7
        video = write_video(tmp_path / "long.mp4", moving(action, 48, 99), 8)
        found = [line["label"] for line in lines(cli("watch", run, f"a={video}", "--json").out)]
        assert found.count(label) > 0.7 * len(found)
        [timeline] = cli("predict", run, video, "--view", "a", "--timeline", "--json").json
        assert [segment["label"] for segment in timeline["segments"]] == [label]
    assert "none of the run's classes" in cli("predict", run, clips[0], "--view", "a").out
    assert "none" not in cli("watch", run, f"a={video}", "--no-idle").out


def test_a_fine_tuned_run_takes_its_thresholds_from_held_out_clips(tiny_data, tiny_run, tmp_path):
    assert load_pretrained(tiny_run).view_prompts["a"].rejection is None
    recipe = "train", tiny_data / "train.csv", "--views", "a", *TINY, "--epochs", 1, "--no-starter"
    out = "--out", tmp_path / "run"
    assert "needs 19 clips" in cli(*recipe, "--val", tiny_data / "test.csv", *out, fails=True).err
    cli(*recipe, "--val", write_dataset(tmp_path, "val", views="a", repeats=20), *out)
    results = cli("predict", tmp_path / "run", tmp_path / "val.csv", "--json").json
    lowest = sorted(result["familiarity"] for result in results)
    threshold = load_pretrained(tmp_path / "run").view_prompts["a"].rejection.threshold
    assert math.isclose(threshold, lowest[1], rel_tol=1e-3)
