import csv
import io
import os
import sys
from contextlib import redirect_stdout

import pytest

from pov_prompts.data.checks import find_problems
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.importers.h2o import ACTIONS
from tests.clips import frame_numbers, numbered_frames, write_csv, write_frames, write_video
from tests.trees import write_assembly101_tree, write_h2o_tree

RECORDING = "nusar-2021_action_both_9033-a30_9033_user_id_2021-02-04_131528"
H2O_HEADER = "id path action_label start_act end_act start_frame end_frame\n"


@pytest.fixture
def real(real_data):
    return real_data / "annotations"


def summary(row):
    return row.view, row.label, round(row.start, 3), round(row.end, 3)


def frames_of(row, num_frames):
    return frame_numbers(ClipDataset([row], num_frames, (32, 48))[0]["clip"])


def test_real_assembly101_at_60_fps(imported, real, tmp_path):
    rows = imported("assembly101", real / "assembly101/validation_60fps.csv").rows
    assert len(rows) == 300 * 8
    assert rows[0].video == tmp_path / RECORDING / "C10095_rgb.mp4"
    assert summary(rows[0]) == ("C10095_rgb", "clap hand", 2.817, 3.733)  # 169 / 60, 224 / 60
    assert summary(rows[-1]) == ("C10404_rgb", "attempt to screw wheel", 323.817, 326.017)


def test_real_pov_assembly101(imported, real):
    lists = real / "pov/assembly101_train_val_test_split"
    validation, test = (
        imported("pov-assembly101", lists / f"{n}.txt") for n in ("validation", "test")
    )
    assert (validation.views, test.views, len(test.rows)) == (["e3"], ["e4"], 300)
    assert summary(test.rows[0]) == ("e4", "clap hand", 2.8, 3.733)  # 84 / 30, (84 + 28) / 30
    assert summary(test.rows[-1]) == ("e4", "pick up screwdriver", 246.767, 247.967)
    assert [row.event for row in validation.rows] == [row.event for row in test.rows]

    official = imported("assembly101", real / "assembly101/validation_60fps.csv").rows
    assert {row.event for row in test.rows[:200]} <= {row.event for row in official}
    names = real / "assembly101/actions.csv"
    assert imported("pov-assembly101", lists / "test.txt", "--actions", names).rows == test.rows


def test_real_h2o(imported, real, tmp_path):
    rows = imported("h2o", real / "h2o/action_val.txt").rows
    assert len(rows) == 122 * 5 and rows[4].video == tmp_path / "subject3/k2/0/cam4/rgb"
    assert summary(rows[4]) == ("cam4", "place cappuccino", 0.667, 3.8)  # 20 / 30, 114 / 30
    rows = imported("h2o", real / "h2o/action_test.txt", "--views", "cam4").rows
    assert len(rows) == 242 and summary(rows[1]) == ("cam4", None, 3.633, 5.6)
    published = (real / "pov/h2o_action.txt").read_text().splitlines()
    assert [f"{key} {verb} {noun}" for key, (verb, noun) in ACTIONS.items()] == published


def test_real_pov_h2o(imported, real):
    lists = real / "pov/h2o_train_val_test_split"
    train, test = (imported("pov-h2o", lists / f"{name}.txt") for name in ("train", "test"))
    assert train.views == ["cam0", "cam1", "cam2", "cam3"]
    assert summary(train.rows[-1]) == ("cam3", "put in cocoa", 13.933, 17.7)  # 418 / 30, 531 / 30
    assert summary(test.rows[0]) == ("cam4", "place lotion", 16, 17.433)
    validation = imported("pov-h2o", lists / "validation.txt").rows
    assert len(validation) == 180
    assert {row.event for row in train.rows[:4]} == {validation[0].event}


def test_real_epic_kitchens(imported, real, tmp_path):
    lists = real / "epic_kitchens_100"
    rows = imported("epic-kitchens", lists / "EPIC_100_validation.csv").rows
    assert len(rows) == 296 and rows[1].video == tmp_path / "P01/videos/P01_11.MP4"
    assert summary(rows[1]) == ("head", "wrap bag", 423.71, 437.74)  # "tie bag", from 7:03.71
    rows = imported("epic-kitchens", lists / "EPIC_100_uda_source_train.csv").rows
    assert summary(rows[1]) == ("head", "turn-on light", 4.37, 6.17)


@pytest.mark.parametrize("name", ["validation", "test_timestamps"])
def test_real_epic_kitchens_frame_numbers_agree_with_the_rate(imported, real, tmp_path, name):
    path = real / f"epic_kitchens_100/EPIC_100_{name}.csv"
    published = list(csv.DictReader(path.read_text().splitlines()))
    for entry in published:
        folder = tmp_path / entry["participant_id"] / "rgb_frames" / entry["video_id"]
        folder.mkdir(parents=True, exist_ok=True)
    rows = imported("epic-kitchens", path).rows
    for row, entry in zip(rows, published, strict=True):
        assert row.end * row.fps == pytest.approx(int(entry["stop_frame"]), abs=1.01)


def test_assembly101_reads_the_same_moment_from_video_and_frames(imported, tmp_path):
    write_video(tmp_path / "r/C10095_rgb.mp4", numbered_frames(130), 60)
    write_frames(tmp_path / "r/C10404_rgb", numbered_frames(65), "C10404_rgb_{:010d}.jpg", first=1)
    rows = [
        {"video": f"r/{camera}.mp4", "start_frame": 30, "end_frame": 59}
        for camera in ("C10095_rgb", "C10404_rgb")
    ]
    video, frames = imported("assembly101", write_csv(tmp_path / "test.csv", rows)).rows
    assert frames_of(video, 60) == list(range(60, 120))
    assert frames_of(frames, 30) == list(range(30, 60))
    assert video.event == frames.event and video.label is None


def test_h2o_includes_the_last_frame(imported, tmp_path):
    write_frames(tmp_path / "subject1/h1/0/cam4/rgb256", numbered_frames(12), "{:06d}.jpg")
    (tmp_path / "list.txt").write_text(H2O_HEADER + "1 subject1/h1/0 24 7 11 0 11")
    (row,) = imported("pov-h2o", tmp_path / "list.txt").rows
    assert (row.verb, row.noun, frames_of(row, 5)) == ("take out", "espresso", [7, 8, 9, 10, 11])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 s/h/0 0 7 11 0 11", "list.txt, row 2: 0 is not an action of H2O"),
        ("1 s/h/0 1 7 3 0 11", "list.txt, row 2: frames 7 to 3"),
        ("1 s/h/0 1 7.5 9 0 11", "list.txt, row 2: '7.5' is not a whole number"),
        ("1 s/h/0 7 9 0 11", "list.txt, row 2: expected 7 cells but found 6"),
        ("", "list.txt lists no clips"),
    ],
)
def test_a_faulty_list_writes_nothing(tmp_path, command, line, message):
    source, out = tmp_path / "list.txt", tmp_path / "out.csv"
    source.write_text(H2O_HEADER + line)
    ok, output = command("import", "h2o", source, "--root", tmp_path, "--out", out)
    assert not ok and message in output and not out.exists()


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("h2o", write_h2o_tree),
        ("assembly101", write_assembly101_tree),
        ("assembly101", lambda root: write_assembly101_tree(root, videos=True)),
    ],
)
def test_generated_trees_import_and_pov_splits_pass(imported, command, tmp_path, kind, build):
    lists = build(tmp_path)
    official = imported(kind, lists["train"])
    assert not find_problems(official) and len({row.label for row in official.rows}) == 3
    train, test = (imported(f"pov-{kind}", lists[name]) for name in ("pov_train", "pov_test"))
    ok, output = command("check", train.path, "--against", test.path)
    assert ok and "as this benchmark's split intends" in output
    ok, output = command("check", test.path, "--against", test.path)
    assert not ok and "the same footage" in output


def test_charades_ego(imported, tmp_path):
    (tmp_path / "XYEGOEGO").mkdir()
    (tmp_path / "names.txt").write_text("c001 Holding a cup, then drinking\r\nc002 Sitting\r\n")
    entries = [
        {
            "id": "XYEGO",
            "script": 'Sit, "then" go',
            "actions": "c001 1.5 4;c002 3 12",
            "length": 10,
        },
        {"id": "XYEGOEGO", "actions": "c002 0.0 2.5;c001 9 11", "length": 8.5},
        {"id": "QUIET", "actions": "", "length": 5},
    ]
    source = write_csv(tmp_path / "list.csv", entries)
    rows = imported("charades-ego", source, "--classes", tmp_path / "names.txt").rows
    assert list(map(summary, rows)) == [
        ("third-person", "Holding a cup, then drinking", 1.5, 4),
        ("third-person", "Sitting", 3, 10),
        ("first-person", "Sitting", 0, 2.5),
    ]
    assert {(row.recording, row.event) for row in rows} == {("XYEGO", None)}
    assert [(row.video.name, row.fps) for row in rows[1:]] == [
        ("XYEGO.mp4", None),
        ("XYEGOEGO", 24),
    ]


def test_folders(imported, tmp_path):
    root = tmp_path / "train"
    write_video(root / "front/wave/1.MP4", numbered_frames(2))
    write_frames(root / "side/wave/1", numbered_frames(2))
    write_video(root / "side/007/1.webm", numbered_frames(2))
    for clutter in ("side/wave/._1.mp4", "side/wave/notes.txt", "README"):
        (root / clutter).touch()
    manifest = imported("folders", root)
    assert [(row.view, row.label, row.event) for row in manifest.rows] == [
        ("front", "wave", None),
        ("side", "007", None),
        ("side", "wave", None),
    ]
    assert not find_problems(manifest)
    events = [row.event for row in imported("folders", root, "--synchronized").rows]
    assert events[0] == events[2] != events[1]


@pytest.mark.parametrize("delimiter", "\t,;")
def test_a_list_with_no_header_may_have_any_delimiter(imported, tmp_path, delimiter):
    source = write_assembly101_tree(tmp_path)["pov_test"]
    clean = imported("pov-assembly101", source).rows
    (saved := source.with_name("saved.txt")).write_text(source.read_text().replace(" ", delimiter))
    assert imported("pov-assembly101", saved).rows == clean


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always text")
def test_odd_file_names_are_spelt_out(tmp_path, command):
    (folder := tmp_path / "root/\x1b[31mfront/wave").mkdir(parents=True)
    (folder / "1.mp4").touch()
    ok, output = command("import", "folders", tmp_path / "root", "--out", tmp_path / "a.csv")
    assert ok and r"\x1b[31mfront" in output
    (folder / os.fsdecode(b"caf\xe9.mp4")).touch()
    ok, output = command("import", "folders", tmp_path / "root", "--out", tmp_path / "b.csv")
    assert not ok and r"caf\udce9.mp4" in output and not (tmp_path / "b.csv").exists()


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path, command):
    write_frames(tmp_path / "root/\u524d/wave/1", numbered_frames(1))
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as pipe:
        assert command("import", "folders", tmp_path / "root", "--out", tmp_path / "a.csv")[0]
    assert rb"\u524d" in pipe.buffer.getvalue()


@pytest.mark.parametrize("name", ["{}.png", "take2-{:06d}.png"])
@pytest.mark.parametrize("first", [0, 1, 95])
def test_a_folder_of_frames_must_begin_with_its_recording(command, tmp_path, name, first):
    write_frames(tmp_path / "AB123", numbered_frames(12), name, first)
    (path := tmp_path / "list.csv").write_text("id,actions,length\nAB123,c001 0 0.2,9\n")
    ok, output = command(
        "import", "charades-ego", path, "--root", tmp_path, "--out", tmp_path / "a.csv"
    )
    assert ok if first < 2 else not ok and "AB123 has no frame 0 or 1" in output
