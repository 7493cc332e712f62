"""A job's identity, and destinations that cannot be written."""

import os
import shutil
from pathlib import Path

import pytest
from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import refuse_existing
from pov_prompts.data.manifest import Row
from pov_prompts.runs.workspace import Job, identity
from pov_prompts.training.runtime import Runtime

FILES = ["clip.mp4", "boxes.json", "frames/1.png", "frames/2.png", "backbone/model.safetensors"]
CPU = Runtime("float32", device="cpu")


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        os.utime(path, (0, 0))
    return tmp_path / "data"


def rows_in(folder):
    return [Row(folder / "clip.mp4", boxes=folder / "boxes.json"), Row(folder / "frames")]


def name_of(folder, runtime=CPU):
    return identity("recipe", rows_in(folder), runtime, folder / "backbone")


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_replacement_of_the_same_size_and_date_is_another_job(folder, name, large, monkeypatch):
    if large and os.name == "nt":
        pytest.skip("Windows keeps no second time of change")
    if large:
        monkeypatch.setattr("pov_prompts._utils.identity.MOST_BYTES_READ", 20)
    before, changed = name_of(folder), (folder / name).stat().st_ctime_ns
    assert name_of(folder) == before
    (folder / name).write_text(name.upper())
    os.utime(folder / name, (0, 0))
    while large and (folder / name).stat().st_ctime_ns == changed:  # The clock is coarse.
        os.utime(folder / name, (0, 0))
    assert name_of(folder) != before


def test_a_fresh_copy_is_the_same_job_and_renumbered_frames_are_not(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "frames" / ".DS_Store").touch()
    assert name_of(copy) == name_of(folder)
    (copy / "frames/2.png").rename(copy / "frames/3.png")
    assert name_of(copy) != name_of(folder)


def test_precision_and_a_models_weights_count(folder):
    assert name_of(folder, Runtime("bfloat16", device="cpu")) != name_of(folder)
    model = nn.BatchNorm1d(2).bfloat16()
    before = identity("", [], CPU, model)
    assert identity("", [], CPU, nn.BatchNorm1d(2).bfloat16()) == before
    model.bias.data[1] = 1
    assert identity("", [], CPU, model) != before


def test_overwriting_does_not_go_on_from_old_pictures(folder, tmp_path):
    old = Job(tmp_path, False, CPU).checkpoints("", rows_in(folder))
    old.mkdir(parents=True)
    (old / "state.safetensors").touch()
    (folder / "frames/1.png").write_text("frames/1.PNG")
    with pytest.raises(InputError, match="unfinished job"):
        Job(tmp_path, False, CPU).checkpoints("", rows_in(folder))
    assert not Job(tmp_path, True, CPU).checkpoints("", rows_in(folder)).exists()


@pytest.mark.parametrize("place", ["file/a", "file/deep/er/a", "link/a", f"new/{'x' * 300}/a"])
def test_a_place_that_nobody_can_write_is_refused(place, tmp_path):
    (tmp_path / "file").touch()
    if place == "link/a":
        (tmp_path / "link").symlink_to(tmp_path / "unplugged" / "disk")
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match="Cannot write"):
        refuse_existing(tmp_path / place, overwrite=True)
    assert set(tmp_path.iterdir()) == before


def test_a_good_place_is_left_untouched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refuse_existing(Path("a"), Path("new/deep/b"), Path("new/../../c"))
    assert not list(tmp_path.iterdir())
