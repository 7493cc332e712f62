"""The `split` command, and the draw behind it."""

from collections import Counter
from pathlib import Path

import pytest

from pov_prompts import InputError
from pov_prompts.data.manifest import Row, read_manifest
from pov_prompts.data.splits import split_manifest, split_rows
from tests.clips import write_csv
from tests.conftest import cli


def takes(**counts):
    """For each class, this many recordings of one clip."""
    names = [(label, f"{label}{n}") for label, count in counts.items() for n in range(count)]
    return [Row(Path(name), "a", label, recording=name) for label, name in names]


@pytest.fixture
def manifest(tmp_path):
    """Ten people, with two takes each of two events, on two cameras."""
    rows = [
        {"video": f"clips/{take}-{view}.mp4", "view": view, "label": ("=cut", "pour")[event]}
        | {"start": event, "end": event + 1, "event": event, "recording": take}
        | {"Person": take // 2, "split": ("train", "Val", "train", "")[take % 4]}
        for take in range(20)
        for event in range(2)
        for view in "ab"
    ]
    return write_csv(tmp_path / "clips.csv", rows)


def sides(folder):
    return {file.stem: read_manifest(file).rows for file in folder.iterdir()}


def clips(rows):
    return Counter((r.video, r.view, r.label, r.start, r.end, r.moment) for r in rows)


def test_people_stay_on_one_side_and_paths_stay_right(manifest, tmp_path):
    out = tmp_path / "deep" / "splits"
    command = ["split", manifest, "--by", "PERSON", "--test", 0.3, "--val", 0.2, "--out", out]
    assert "test.csv has 24 rows (30%)" in cli(*command).out
    found = sides(out)
    people = {name: {row.extra["person"] for row in rows} for name, rows in found.items()}
    assert {name: len(some) for name, some in people.items()} == {"train": 5, "test": 3, "val": 2}
    assert sum(map(clips, found.values()), Counter()) == clips(read_manifest(manifest).rows)
    assert all(row.extra["split"] == name for name, rows in found.items() for row in rows)
    assert "already exists" in cli(*command, "--seed", 1, fails=True).err
    cli(*command, "--overwrite")
    assert sides(out) == found
    cli(*command, "--overwrite", "--seed", 1)
    assert sides(out) != found


def test_a_split_column_is_followed(manifest, tmp_path):
    assert "20 rows are left out" in cli("split", manifest, "--out", tmp_path / "out").out
    found = {
        name: {int(r.recording) % 4 for r in rows} for name, rows in sides(tmp_path / "out").items()
    }
    assert found == {"train": {0, 2}, "val": {1}}
    train = tmp_path / "out" / "train.csv"  # With one name, the column says nothing.
    assert "test.csv has 8 rows" in cli("split", train, "--out", tmp_path / "inner").out
    assert (
        "would replace" in cli("split", train, "--out", train.parent, "--overwrite", fails=True).err
    )


@pytest.mark.parametrize(
    ("names", "message"), [(["train", "../test"], "cannot name a file"), (["a", "b"], "in both")]
)
def test_a_faulty_split_column_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        split_manifest([Row(Path(name), event="e", extra={"split": name}) for name in names])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--by", "actor"], "'person'"),
        (["--by", "view"], "cannot be split"),
        (["--by", "split", "--test", 0.2], "row 14"),
        (["--test", 20], "between 0 and 1"),
        (["--test", 0.5, "--val", 0.5], "leave some to train on"),
    ],
)
def test_bad_options_are_explained_and_leave_nothing(manifest, tmp_path, options, message):
    assert message in cli("split", manifest, *options, "--out", tmp_path / "out", fails=True).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(10))
def test_classes_are_on_both_sides_and_in_proportion(seed):
    kept, held = split_rows(takes(common=70, middling=27, rare=2, single=1), 0.2, seed)
    counts = Counter(row.label for row in held)
    assert len(held) == 20 and (counts["rare"], counts["single"]) == (1, 0)
    assert 13 <= counts["common"] <= 15 and len({row.label for row in kept}) == 4
    _, held = split_rows(takes(**dict.fromkeys("abcdefghij", 3)), 0.2, seed)
    assert sorted(row.label for row in held) == list("abcdefghij")
    _, held = split_rows(takes(**dict.fromkeys("abcdefghij", 2)), 0.1, seed)
    assert len(held) == 4


def test_a_person_spelt_two_ways_is_one_person():
    rows = [Row(Path(name), extra={"person": name}) for name in ("Ann Li", "annli", "Bo", "BO")]
    for seed in range(8):
        assert split_rows(rows, 0.5, seed, by="person")[1] in (rows[:2], rows[2:])


def test_one_recording_splits_by_event_but_overlapping_clips_stay_together():
    rows = [
        Row(Path("all.mp4"), start=start, end=start + 2, event=str(start), recording="take")
        for start in (0, 1, 4, 5, 8, 9)
    ]
    for seed in range(5):
        first, second = split_rows(rows, 1 / 3, seed, by="event")[1]
        assert second.start == first.start + 1
