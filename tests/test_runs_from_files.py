"""`pov_prompts.runs` does from Python what the commands do."""

import pkgutil

import pytest

from pov_prompts import InputError, runs
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs import Run, adapt_run, evaluate_run, predict_clip, predict_timeline, train_run
from tests.conftest import TINY, cli


def test_no_submodule_hides_a_public_name():
    assert {module.name for module in pkgutil.iter_modules(runs.__path__)}.isdisjoint(runs.__all__)


def test_training_and_adapting_match_the_commands(tiny_data, tmp_path):
    train, test = tiny_data / "train.csv", tiny_data / "test.csv"
    cli("train", train, "--views", "a,b", *TINY, "--epochs", 1, "--out", tmp_path / "run")
    cli("adapt", tmp_path / "run", train, "--view", "c", "--no-refine", "--out", tmp_path / "new")
    settings = {"backbone": "mvit-tiny", "frames": 4, "size": "32", "batch_size": 6}
    run = train_run(train, views="a,b", epochs=1, **settings)
    adapt_run(run, train, "c", refine=False)
    assert (
        evaluate_run(run, test)["views"]
        == cli("evaluate", tmp_path / "new", test, "--json").json["views"]
    )

    video = read_manifest(test).rows[0].video
    [expected] = cli("predict", tmp_path / "new", video, "--view", "c", "--json").json
    assert predict_clip(run, video, "c") == [
        pytest.approx(one, abs=1e-4) for one in expected["predictions"]
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: adapt_run(run, "clips.csv", "c", fps=30), "A manifest has columns"),
        (lambda run: adapt_run(run, "clips.csv", "c", method="best"), "method must be one of"),
        (lambda run: predict_timeline(run, {"a": "a.mp4"}, "b"), "Leave out view="),
        (lambda run: predict_timeline(run, "a.mp4", offsets=[0]), "for several videos"),
        (lambda run: predict_timeline(run, "a.mp4", "wrist"), "Unknown view"),
        (lambda run: predict_clip(run, "gone.mp4"), "gone.mp4 does not exist"),
    ],
)
def test_bad_arguments(tiny_run, call, message):
    with pytest.raises(InputError, match=message):
        call(Run.load(tiny_run))
