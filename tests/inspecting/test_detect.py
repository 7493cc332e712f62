from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pov_prompts._utils.errors import InputError
from pov_prompts.data.boxes import read_boxes
from pov_prompts.data.hands import Candidates, choose_roles
from pov_prompts.data.manifest import read_manifest
from pov_prompts.data.video.opening import open_video
from pov_prompts.runs.detector import Detector
from pov_prompts.training.runtime import Runtime
from tests.clips import frame_numbers, numbered_frames, write_csv, write_frames, write_video
from tests.conftest import cli

EGO = Path(__file__).parents[3] / "shared/data/videos/ego/egoloc_video1.mp4"
LEFT, RIGHT, CUP = [0.1, 0.4, 0.3, 0.6], [0.6, 0.4, 0.8, 0.6], [0.5, 0.4, 0.7, 0.5]
NONE = [np.nan] * 4


def candidates(hands=(), things=()):
    """From pairs of a box and its score."""
    rows = [[*box, s, 0] for box, s in hands] + [[*box, 0, s] for box, s in things]
    table = np.reshape(rows, (-1, 6))
    return Candidates(table[:, :4], table[:, 4], table[:, 5])


@pytest.mark.parametrize(
    ("hands", "things", "expected"),
    [
        pytest.param([], [], [NONE] * 3, id="nothing"),
        pytest.param([(RIGHT, 0.05)], [(CUP, 0.9)], [NONE] * 3, id="no hand holds no object"),
        pytest.param([(RIGHT, 0.9), (LEFT, 0.2)], [], [LEFT, RIGHT, NONE], id="two hands"),
        pytest.param([(LEFT, 0.2)], [], [LEFT, NONE, NONE], id="one hand"),
        pytest.param(
            [(LEFT, 0.3), ([0.1, 0.4, 0.8, 1], 0.2)], [], [NONE, LEFT, NONE], id="reaching across"
        ),
        pytest.param(
            [(RIGHT, 0.3), ([0.61, 0.4, 0.8, 0.61], 0.2)], [], [NONE, RIGHT, NONE], id="duplicate"
        ),
        pytest.param(
            [(RIGHT, 0.3)],
            [(LEFT, 0.9), ([0, 0, 1, 1], 0.9), (CUP, 0.03)],
            [NONE, RIGHT, CUP],
            id="neither a distant object nor the table",
        ),
    ],
)
def test_roles(hands, things, expected):
    np.testing.assert_equal(choose_roles(candidates(hands, things), 0.1), expected)


@pytest.fixture
def seen(monkeypatch):
    """The frame numbers and nouns that a stand-in detector is shown. It dies on frame 1000 on."""
    calls = []

    class Fake:
        size, version = (48, 48), None

        def __init__(self, name, runtime):
            pass

        def __call__(self, pixels, nouns):
            (number,) = frame_numbers(pixels[None])
            if number >= 1000:
                raise OSError("killed")
            calls.append((number, nouns))
            return candidates([(RIGHT, 0.5)], [(CUP, 0.5)])

    monkeypatch.setattr("pov_prompts.runs.detect.Detector", Fake)
    return calls


def two_videos(folder, second_from=100):
    write_video(folder / "a/clip.mp4", numbered_frames(10), 10)
    write_video(folder / "b/clip.mp4", numbered_frames(10, first=second_from), 10)
    return write_csv(folder / "in.csv", [{"video": f"{v}/clip.mp4", "view": v} for v in "ab"])


def test_searches_only_the_segments_and_each_frame_once(tmp_path, seen):
    write_video(tmp_path / "long.mp4", numbered_frames(100), 10)
    segments = [(1, 2, "cup"), (1.5, 2.5, "jar"), (8.4, 8.5, "cup")]
    rows = [
        {"video": "long.mp4", "view": "a", "verb": "lift", "noun": n, "start": s, "end": e, "x": s}
        for s, e, n in segments
    ]
    out = tmp_path / "out"
    cli("detect", write_csv(tmp_path / "in.csv", rows), "--out", out, "--rate", 2)
    assert seen == [(12, ["cup"]), (17, ["cup", "jar"]), (22, ["jar"]), (84, ["cup"])]

    written = read_manifest(out / "manifest.csv").rows
    assert [row.extra["x"] for row in written] == ["1", "1.5", "8.4"]
    found = read_boxes(written[0].boxes).at(np.array([1.0, 5.0, 8.45]))
    np.testing.assert_equal(found, [[NONE, RIGHT, CUP], [NONE] * 3, [NONE, RIGHT, CUP]])
    cli("check", out / "manifest.csv")
    red, green, blue = np.asarray(Image.open(out / "contact-sheet.png"))[44:].T
    assert ((red > 180) & (green > 180) & (blue < 120)).sum() > 500  # The object's yellow.


def test_a_camera_that_faces_the_actor_swaps_the_hands(tmp_path, seen):
    cli("detect", two_videos(tmp_path), "--out", tmp_path / "out", "--facing", "b")
    a, b = (read_boxes(row.boxes) for row in read_manifest(tmp_path / "out/manifest.csv").rows)
    np.testing.assert_equal([a.corners[0], b.corners[0]], [[NONE, RIGHT, CUP], [RIGHT, NONE, CUP]])


def test_resumes_and_redoes_only_what_changed(tmp_path, seen):
    command = ["detect", two_videos(tmp_path, 1000), "--out", tmp_path / "out", "--rate", 1]
    cli(*command, fails=True)
    assert not (tmp_path / "out/manifest.csv").exists()
    for first, flags in ((100, []), (200, ["--overwrite"])):
        write_video(tmp_path / "b/clip.mp4", numbered_frames(10, first=first), 10)
        cli(*command, *flags)
    assert [number for number, _ in seen] == [5, 105, 205]

    assert "already exists" in cli(*command, "--rate", 2, fails=True).err
    changes = [("--min-score", 0.2), ("--model", "other"), ("--objects", "cup"), ("--rate", 0.9)]
    for change in changes:
        seen.clear()
        cli(*command, "--overwrite", *change)
        assert len(seen) == 2, change


def test_a_frame_edited_in_place_is_searched_again(tmp_path, seen):
    manifest = write_csv(tmp_path / "in.csv", [{"video": "frames", "fps": 1}])
    for first in (1, 7):
        write_frames(tmp_path / "frames", numbered_frames(2, first=first))
        cli("detect", manifest, "--out", tmp_path / "out", "--overwrite")
    assert [number for number, _ in seen] == [1, 2, 7, 8]


@pytest.mark.parametrize(
    ("video", "flags", "message"),
    [
        ("missing.mp4", [], "row 3: "),
        ("frames", [], "row 3: "),
        ("a/clip.mp4", ["--facing", "z"], "no view 'z'"),
        ("a/clip.mp4", ["--rate", 0], "above 0"),
        ("a/clip.mp4", ["--device", "toaster"], "toaster"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, seen, video, flags, message):
    two_videos(tmp_path)
    write_frames(tmp_path / "frames", numbered_frames(2))
    manifest = write_csv(tmp_path / "in.csv", [{"video": "b/clip.mp4"}, {"video": video}])
    assert message in cli("detect", manifest, "--out", tmp_path / "out", *flags, fails=True).err
    assert not seen


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="'bert' model"):
        Detector(str(tmp_path), Runtime())


def test_the_real_detector():
    try:
        detector = Detector("google/owlvit-base-patch32", Runtime("float32"))
    except InputError as error:
        pytest.skip(str(error))
    assert len(bytes.fromhex(detector.version)) == 20
    if not EGO.exists():
        blank = detector(np.zeros((*detector.size, 3), np.uint8), ["jar"])
        assert np.isnan(choose_roles(blank, 0.08)).all()
        return
    with open_video(EGO) as video:
        left, right, jar = choose_roles(detector(video.read([0.4], detector.size)[0], []), 0.08)
    assert np.isnan(left).all()
    centres = [(box[:2] + box[2:]) / 2 for box in (right, jar)]
    np.testing.assert_allclose(centres, [[0.58, 0.58], [0.55, 0.5]], atol=0.04)
