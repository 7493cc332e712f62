from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from pov_prompts.data import grouping
from pov_prompts.data.demo import write_demo
from pov_prompts.data.manifest import read_manifest, write_manifest
from tests.clips import write_csv
from tests.conftest import cli


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene")
    write_demo(folder, seed=2, train_repeats=1, test_repeats=1, num_frames=4)
    return read_manifest(folder / "train.csv").rows


def grouped(folder, rows, *flags):
    write_manifest(folder / "in.csv", rows)
    cli("views", folder / "in.csv", "--out", folder / "new/out.csv", *flags)
    return read_manifest(folder / "new/out.csv").rows


def same_groups(found, truth):
    return len(set(zip(found, truth, strict=True))) == len(set(found)) == len(set(truth))


@pytest.mark.parametrize(("events", "flags"), [(True, []), (False, []), (False, ["--count", 5])])
def test_finds_the_cameras_and_changes_nothing_else(scene, tmp_path, events, flags):
    hidden = [replace(row, view="", event=row.event if events else None) for row in scene]
    rows = grouped(tmp_path, hidden, *flags)
    assert same_groups([row.view for row in rows], [row.view for row in scene])
    assert [replace(row, view="") for row in rows] == hidden


def test_one_camera_is_not_split(scene, tmp_path):
    rows = grouped(tmp_path, [replace(row, view="") for row in scene if row.view == "front"])
    assert {row.view for row in rows} == {"view0"}


@pytest.mark.parametrize("events", [False, True])
def test_a_count_that_merges_cameras_is_refused(scene, tmp_path, events):
    rows = [row for row in scene if row.view in ("front", "left", "right")]
    # With events, `right` is never paired, so the largest event has two of the three cameras.
    hidden = [
        replace(row, view="", event=row.event if events and row.view != "right" else None)
        for row in rows
    ]
    write_manifest(tmp_path / "unnamed.csv", hidden)
    result = cli("views", tmp_path / "unnamed.csv", "--out", tmp_path / "out.csv", fails=True)
    assert "--count" in result.err and not (tmp_path / "out.csv").exists()
    found = grouped(tmp_path, hidden, "--count", 3)
    assert same_groups([row.view for row in found], [row.view for row in rows])


@pytest.mark.parametrize("data", ["demo", "ixmas"])
def test_no_choice_of_cameras_is_merged_unnoticed(scene, data):
    ixmas = Path(__file__).parents[3] / "shared/data/ixmas/test.csv"
    if data == "ixmas" and not ixmas.is_file():
        pytest.skip("needs IXMAS")
    rows = scene if data == "demo" else read_manifest(ixmas).rows
    looks, views = np.stack([*map(grouping.describe, rows)]), np.array([r.view for r in rows])
    for size in (2, 3, 4):
        for some in combinations(np.unique(views), size):
            chosen = np.isin(views, some)
            groups = grouping.assign(looks[chosen], [], None)
            is_merged = len(set(zip(groups, views[chosen], strict=True))) > len(set(groups))
            assert not is_merged or grouping.may_merge_cameras(looks[chosen], groups), some


def test_known_views_are_kept_and_spread_over_their_video(scene, tmp_path):
    known = [replace(row, view="view0" if row.view == "head" else "") for row in scene]
    rows = grouped(tmp_path, [*known, replace(scene[4], view="")])
    assert same_groups([row.view for row in rows], [row.view for row in [*scene, scene[4]]])
    assert rows[-1].view == "view0"


def test_an_event_parts_videos_that_look_alike():
    looks = np.random.default_rng(0).normal(size=(2, 448)).repeat(10, 0)
    assert grouping.assign(looks, [], 2)[0] == grouping.assign(looks, [], 2)[1]
    groups = grouping.assign(looks, [[0, 1], [1, 2], [1, 0]], 2)
    assert groups[0] != groups[1] != groups[2]


def test_videos_outside_the_sample_join_their_group(monkeypatch):
    monkeypatch.setattr(grouping, "SAMPLE", 60)
    rng, truth = np.random.default_rng(0), np.arange(3).repeat(400)
    looks = rng.normal(size=(3, 448))[truth] + 0.3 * rng.normal(size=(1200, 448))
    assert same_groups(grouping.assign(looks, [], None), truth)


@pytest.mark.parametrize("videos", [1, 2, 5])
def test_identical_videos_are_one_camera(videos):
    assert not grouping.assign(np.ones((videos, 448), np.float32), [], None).any()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({}, ["--count", 2], "event 'e' has 3 videos"),
        ({}, ["--count", 4], "has 3 videos to group"),
        ({"view": "a"}, [], "already has a view"),
        ({"video": "gone.mp4"}, [], "row 4: "),
    ],
)
def test_bad_input(scene, tmp_path, change, flags, message):
    rows = [{"video": row.video, "event": "e"} | change for row in scene[:3]]
    out = tmp_path / "out.csv"
    result = cli("views", write_csv(tmp_path / "in.csv", rows), "--out", out, *flags, fails=True)
    assert message in result.err and not out.exists()


def test_an_existing_file_is_refused_first(tmp_path):
    (out := tmp_path / "out.csv").write_text("mine")
    (unread := tmp_path / "empty.csv").touch()
    assert "already exists" in cli("views", unread, "--out", out, fails=True).err
