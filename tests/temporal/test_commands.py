import csv
import json
from xml.etree import ElementTree

import av
import matplotlib
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pov_prompts.data.dataset import sliding_clips
from pov_prompts.report.timeline import write_timeline
from pov_prompts.runs.run import Run
from pov_prompts.temporal import Features, load
from tests.clips import action_frames, write_csv, write_video
from tests.conftest import cli
from tests.temporal.kitchen import RECIPE, TEST, TRAIN, write_manifest

NAMES = [" ".join(action) for action in RECIPE]
QUICK = "--rate 4 --width 24 --node-seconds 0.5 --levels 2 --learning-rate 0.01"


def command(line, *more, fails=False):
    """A command line's output, or with `fails` its error."""
    result = cli(*line.split(), *more, fails=fails)
    return result.err if fails else result.out


@pytest.fixture(autouse=True)
def kitchen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_manifest(tmp_path, "train", TRAIN)
    write_manifest(tmp_path, "test", TEST)


def test_steps_in_every_format(tmp_path):
    np.save("a.npy", np.eye(2)[[0] * 320 + [1] * 300 + [0] * 100])
    expected = [
        {"start": 0, "end": 32, "step": 0},
        {"start": 32, "end": 62, "step": 1},
        {"start": 62, "end": 72, "step": 0},
    ]
    line = "steps a.npy --rate 10 --steps 2"
    assert json.loads(command(line, "--json")) == expected
    assert "00:01:02.000" in command(f"{line} --out s.json --out s.csv --out s.vtt --out s.png")
    assert json.loads((tmp_path / "s.json").read_text()) == expected
    assert (tmp_path / "s.csv").read_text().split()[:2] == ["start,end,step", "0.0,32.0,0"]
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")
    with av.open("s.vtt") as chapters:
        cues = [(cue.pts, cue.duration, bytes(cue)) for cue in chapters.demux() if cue.size]
    assert cues[1:] == [(32_000, 30_000, b"Step 1"), (62_000, 10_000, b"Step 0")]
    assert "already exists" in command(f"{line} --out new.csv --out s.csv", fails=True)
    assert "must end in" in command(f"{line} --out new.csv --out s.txt", fails=True)
    assert not (tmp_path / "new.csv").exists()
    (tmp_path / "video.mp4").touch()
    assert "--run" in command("steps video.mp4", fails=True)


def test_steps_of_several_videos(tmp_path):
    for name, order in (("a", [0, 1, 2]), ("b", [0, 2, 1]), ("c", [0, 1, 2])):
        np.save(name, np.eye(3)[np.repeat(order, 40)])
    line = "steps b.npy a.npy c.npy --rate 4"
    rows = json.loads(command(f"{line} --json --out s.json --out s.vtt"))
    assert rows[1] == {"video": "b.npy", "start": 10, "end": 20, "step": 2}
    assert [row["step"] for row in rows] == [0, 2, 1, 0, 1, 2, 0, 1, 2]
    assert json.loads((tmp_path / "s.json").read_text()) == rows
    assert (tmp_path / "s-b.vtt").read_text().endswith("Step 1\n")
    assert "The usual order" in command(line)
    assert "s-b.vtt already exists" in command(f"{line} --out s.vtt", fails=True)
    assert "named twice" in command("steps a.npy a.npy --rate 4", fails=True)
    assert "train0.npy have 12 channels" in command("steps a.npy train0.npy --rate 4", fails=True)


def test_labels_stay_text(tmp_path):
    label = "=1+$x^$ <b> & -->\n\nnext"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        paths = [tmp_path / f"a.{suffix}" for suffix in ("csv", "vtt", "svg")]
        write_timeline(paths, [{"start": 0.0, "end": 3599.9996, "label": label}])
    with paths[0].open(newline="") as file:
        assert next(csv.DictReader(file))["label"] == "'" + label
    cue = "00:00:00.000 --> 01:00:00.000\n=1+$x^$ &lt;b&gt; &amp; --&gt; next\n"
    assert paths[1].read_text() == "WEBVTT\n\n1\n" + cue
    assert "=1+$x^$ <b> & --> next" in ElementTree.parse(paths[2]).getroot().itertext()


def test_train_evaluate_predict_and_reuse(tmp_path):
    command(f"temporal train train.csv --out model --epochs 40 {QUICK}")
    assert "already exists" in command("temporal train train.csv --out model", fails=True)
    assert str(tmp_path) not in (tmp_path / "model/temporal_config.json").read_text()
    scores = json.loads(command("temporal evaluate model test.csv --rate 4 --json"))
    assert scores["segmentation"]["model"]["F1@0.50"] > 90
    assert "smoothed probe" in command("temporal evaluate model test.csv --rate 4")
    answers = json.loads(command("temporal predict model test0.npy --rate 4 --json --out a.vtt"))
    assert [row["label"] for row in answers["segmentation"]] == NAMES
    assert "pour cup" in (tmp_path / "a.vtt").read_text()

    reuse = "temporal train train.csv --rate 4 --backpack model --out new --epochs 15 --tasks"
    assert "one new task" in command(f"{reuse} action,next", fails=True)
    assert "fixes 'width'" in command(f"{reuse} action --width 8", fails=True)
    command(f"{reuse} action")
    asking, (start, end, *_) = "temporal predict new test0.npy --rate 4", TEST[0].actions[2]
    assert "pour cup" in command(f"{asking} --span {start}:{end}")
    assert "need a question" in command(asking, fails=True)
    assert "START:END" in command(f"{asking} --span 3", fails=True)
    assert "not in the video" in command(f"{asking} --span 300:400", fails=True)
    assert "no 'narration' task" in command(f"{asking} --query pour", fails=True)


def test_sentences_are_grounded():
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(" ".join(NAMES).split())]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained("bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained("bert")
    command(
        f"temporal train train.csv --out model --tasks narration --text-encoder bert {QUICK}",
        *["--epochs", 30, "--no-augment"],
    )
    named = [part for name in NAMES for part in ("--step", name)]
    answers = json.loads(
        command("temporal predict model test0.npy --rate 4 --json --query", NAMES[2], *named)
    )

    def true_name(row):
        middle = (row["start"] + row["end"]) / 2
        return next(" ".join(a.label) for a in TEST[0].actions if middle < a.end)

    assert true_name(answers["grounding"][0]) == NAMES[2]
    assert all(true_name(row) == row["label"] for row in answers["localisation"])
    assert len(json.loads(command("steps test0.npy --rate 4 --model model --steps 3 --json"))) >= 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"video": "none.npy"}, "none.npy cannot be read"),
        ({"video": "narrow.npy"}, "3 channels, not 12"),
        ({"start": 300, "end": 330}, "outside train0.npy"),
        ({"activity": "coffee"}, "more than one activity"),
        ({"video": "train1.npy", "activity": "Tea"}, "Spell it one way"),
        ({"start": ""}, "needs a start and an end"),
        ({"fps": 5}, "more than one fps"),
        ({"end": "soon"}, "not a number"),
    ],
)
def test_bad_rows_are_named(tmp_path, row, cause):
    np.save("narrow.npy", np.ones((50, 3)))
    good = {"video": "train0.npy", "start": 0, "end": 2, "label": "a", "activity": "tea", "fps": 4}
    write_csv(tmp_path / "bad.csv", [good, good | row])
    message = command("temporal train bad.csv --out model", fails=True)
    assert "bad.csv, row 3" in message
    assert cause in message
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tasks dance", "Unknown task 'dance'"),
        ("--tasks activity", "needs an activity"),
        ("--tasks next", "two actions"),
        ("--system best", "Unknown system"),
        ("--node-seconds 0", "node_seconds must be"),
    ],
)
def test_bad_options_are_explained(tmp_path, options, cause):
    write_csv(tmp_path / "one.csv", [{"video": "train0.npy", "label": "a"}])
    assert cause in command(f"temporal train one.csv --rate 4 --out model {options}", fails=True)


def test_a_backpack_is_shared_on_the_hub(hub):
    command(f"temporal train train.csv --out model --epochs 1 {QUICK}")
    command("temporal push model me/backpack")
    command(
        "temporal train train.csv --rate 4 --backpack me/backpack --tasks next --out new --epochs 1"
    )
    assert_close(load("new").backpack.prototypes, load("model").prototypes)


def test_features_then_steps_from_a_video(tiny_run, tmp_path):
    actions = [action_frames(action, count=48, seed=seed) for seed, action in enumerate([0, 1, 0])]
    write_video(tmp_path / "long.mp4", np.concatenate(actions), 8)
    line = "features --window 1 --stride 0.5 --batch-size 3 --precision float32"
    command(line, tiny_run, "long.mp4", "--view", "b")
    features, run = Features.load("long.safetensors"), Run.load(tiny_run)
    assert (features.start, features.end) == (0, 18)
    assert features.times.tolist() == [0.5 * (i + 1) for i in range(35)]
    clips = torch.stack([clip for _, clip in sliding_clips("long.mp4", 4, (32, 32), 1, 0.5)])
    with torch.no_grad():
        expected = run.model.eval().features(run.preprocessing(clips), "b")
    assert_close(torch.from_numpy(features.values), expected, atol=1e-5, rtol=1e-5)

    for source in (["long.safetensors"], ["long.mp4", "--run", tiny_run]):
        found = cli("steps", *source, "--steps", 2, "--json").json
        assert [row["step"] for row in found] == [0, 1, 0]
        assert [row["end"] for row in found] == pytest.approx([6, 12, 18], abs=0.8)
    assert "already exists" in command(line, tiny_run, "long.mp4", fails=True)
    assert "'a', 'b'" in command(f"{line} --view z --out z", tiny_run, "long.mp4", fails=True)
    assert not list(tmp_path.glob("z/*"))
