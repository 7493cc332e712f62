"""Every writing command, killed or out of disk: earlier results survive, and a rerun finishes."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from pov_prompts import InputError, load_pretrained, temporal
from pov_prompts._utils.files import PARTIAL, finish_moves, new_file, new_files
from pov_prompts.data.hands import Candidates
from tests.clips import write_csv, write_dataset
from tests.conftest import TINY, cli
from tests.faults.forks import error_of, fill_disk, forked
from tests.temporal.kitchen import TRAIN, write_manifest

TRAINING = " ".join(map(str, TINY)) + " --epochs 1 --view-epochs 1 --precision float32"
COMMANDS = {
    "train": f"train few.csv {TRAINING} --out out",
    "adapt": "adapt run few.csv --view c --epochs 1 --precision float32 --out out",
    "compare": "compare few.csv few.csv --targets c --seeds 0,1 --json --out out",
    "import": "import h2o h2o.txt --root . --out out/rows.csv",
    "import boxes": "import 100doh found.csv --fps 8 --width 32 --height 32 --out out/boxes.json",
    "detect": "detect two.csv --out out",
    "views": "views two.csv --count 2 --out out/rows.csv",
    "report": "report run few.csv --views a --out out/page.html",
    "features": "features run clips/few-0-0-0.mp4 clips/few-1-0-0.mp4 --window 1 --out out",
    "steps": "steps long0.npy --rate 4 --out out/a.json --out out/b.csv --out out/c.vtt",
    "temporal train": "temporal train long.csv --rate 4 --width 8 --levels 1 --epochs 1 --out out",
    "temporal predict": "temporal predict model long0.npy --rate 4 --out out/a.vtt --out out/b.png",
}


class Detector:
    size, version = (32, 32), None

    def __init__(self, name, runtime):
        pass

    def __call__(self, pixels, nouns):
        return Candidates(np.array([[0.1, 0.1, 0.3, 0.3]]), np.array([0.9]), np.array([0.0]))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny_run):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(tiny_run, folder / "run")
    write_dataset(folder, "few", repeats=1)
    write_csv(folder / "two.csv", [{"video": f"clips/few-{n}-0-0.mp4"} for n in (0, 1)])
    (folder / "h2o.txt").write_text("path start_act end_act\nsubject1/h1/0 0 9\n")
    (folder / "found.csv").write_text(
        "frame,kind,x1,y1,x2,y2,score,contact,offset,dx,dy,side\n0,hand,1,1,9,9,1,0,0,0,0,1\n"
    )
    long = write_manifest(folder, "long", TRAIN[:1])
    cli("temporal", "train", long, "--rate", 4, "--epochs", 1, "--out", folder / "model")
    return folder


@pytest.fixture
def out(inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    monkeypatch.setattr("pov_prompts.runs.detect.Detector", Detector)
    monkeypatch.setattr(
        "pov_prompts.runs.compare.Comparison._run", lambda _, settings: [{"top1": settings.seed}]
    )
    shutil.rmtree("out", ignore_errors=True)
    return Path("out")


def content(path):
    if path.suffix != ".safetensors":
        return path.read_bytes()
    with safe_open(path, "np") as file:  # Its notes are stored in no fixed order.
        return {name: file.get_tensor(name).tobytes() for name in file.keys()}  # noqa: SIM118


def results(folder):
    """The files in `folder` that are not in a hidden one, as its next reader finds them."""
    finish_moves(folder)
    files = (path for path in folder.rglob("*") if path.is_file() and "/." not in f"/{path}")
    return {path: content(path) for path in files}


def die_at(move):
    """Have this process killed just before it renames a file for that time, counting from 0."""
    moves = itertools.count()

    def hook(event, _):
        if event == "os.rename" and next(moves) == move:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_killed_command_leaves_only_whole_files_and_a_rerun_finishes(name, out):
    command = COMMANDS[name].split()
    cli(*command)
    unbroken = results(out)
    for move in range(4):
        shutil.rmtree(out)
        if forked(lambda move=move: die_at(move) or error_of(*command)) != signal.SIGKILL:
            break
        error = error_of(*command)
        assert not error or "already exists" in error
        assert results(out) == unbroken
        assert not list(out.rglob(PARTIAL))
    assert move > 0


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "compare"])
def test_a_full_disk_keeps_the_earlier_result(name, out):
    command = [*COMMANDS[name].split(), "--overwrite"]
    cli(*command)
    unbroken = results(out)
    largest = max(path.stat().st_size for path in unbroken)
    for room in (10, largest - 1):
        # Files that a rerun reads are left as they are; the others stand for an earlier result.
        for path in unbroken:
            if path.parent == out and path.suffix != ".safetensors":
                path.write_text("earlier")
        earlier = results(out)
        error = forked(lambda room=room: fill_disk(room) or error_of(*command))
        assert "Could not write to" in error and "too large" in error
        assert results(out) == earlier
    cli(*command)
    assert results(out) == unbroken
    assert not list(out.rglob(".*"))


@pytest.mark.parametrize("name", COMMANDS)
def test_an_unwritable_place_is_found_before_any_model_runs(name, out, monkeypatch):
    for work in (
        "training.runtime.Runtime.autocast",
        "runs.detect.Detector",
        "runs.compare.Comparison._run",
    ):
        monkeypatch.setattr(f"pov_prompts.{work}", None)
    error = error_of(*COMMANDS[name].replace("--out out", "--out few.csv/out").split())
    assert "few.csv/out" in error and "Not a directory" in error


@pytest.mark.parametrize("move", range(6))
def test_a_replaced_adapter_is_the_old_one_or_the_new_one(tiny_run, tmp_path, move):
    model = load_pretrained(tiny_run)
    model.save_pretrained(tmp_path)
    old = model.backbone.norm.weight.detach().clone()
    model.backbone.norm.weight.data += 1
    model.rename_view("a", "new")
    ended = forked(lambda: die_at(move) or model.save_pretrained(tmp_path, overwrite=True))
    assert (ended == signal.SIGKILL) == (move < 5)
    found = load_pretrained(tmp_path)
    assert found.views == (["new", "b"] if move else ["a", "b"])
    assert found.backbone.norm.weight.equal(old + 1 if move else old)


def test_a_temporal_model_that_was_being_replaced_loads_whole(inputs, tmp_path):
    old = temporal.load(inputs / "model")
    temporal.save(old, tmp_path)
    forked(lambda: die_at(2) or temporal.save(old.for_new_task("next"), tmp_path, overwrite=True))
    assert temporal.load(tmp_path).config.tasks == ["next"]


def test_compare_goes_on_after_a_full_disk(out):
    command = COMMANDS["compare"].split()
    cli(*command, "--seeds", 0)
    earlier = results(out)
    assert "Could not write to" in forked(lambda: fill_disk(10) or error_of(*command))
    assert results(out) == earlier
    assert [result["top1"] for result in cli(*command).json] == [0, 1]


def test_features_keeps_only_what_the_same_job_made(out):
    command = COMMANDS["features"].split()
    cli(*command)
    first, second = sorted(out.iterdir())
    second.unlink()
    assert "already exists" in error_of(*command, "--view", "a")
    written = first.stat().st_ino
    assert "1 of 2 videos were done" in cli(*command).err
    assert first.stat().st_ino == written and second.exists()


def test_a_damaged_checkpoint_is_named(out):
    command = COMMANDS["train"].split()
    forked(lambda: die_at(1) or error_of(*command))
    (checkpoint,) = out.glob(".unfinished/*/*.safetensors")
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert checkpoint.name in error_of(*command)


def test_a_result_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="already exists"), new_file(tmp_path / "a") as slow:
        slow.write_text("slow")
        with new_file(tmp_path / "a") as quick:
            quick.write_text("quick")
        assert slow.exists()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["quick"]


def test_a_folder_in_the_way_is_refused_before_anything_moves(tmp_path):
    (tmp_path / "b").mkdir()
    with pytest.raises(InputError, match="is a folder"), new_files(tmp_path, "ab", overwrite=True):
        pass


def test_a_strangers_link_draws_no_files_into_their_folder(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes").touch()
    (tmp_path / "theirs" / PARTIAL).mkdir(parents=True)
    (tmp_path / "theirs" / PARTIAL / "a.whole").symlink_to(mine)
    finish_moves(tmp_path / "theirs")
    assert (mine / "notes").exists()
