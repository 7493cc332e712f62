"""A file of labels that went through a spreadsheet matches its clips, or is refused."""

import csv
from dataclasses import replace

import pytest

from pov_prompts._utils.errors import InputError
from pov_prompts.data.manifest import Manifest, Row, read_manifest, write_manifest
from pov_prompts.runs.adapt import plan_adaptation, with_labels
from pov_prompts.runs.answers import COLUMN, with_clip_column
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from tests.clips import write_csv
from tests.conftest import cli
from tests.recordings.scenes import film


def resave(path, number, *, delimiter=",", drop=None):
    """Rewrite every number, reverse the rows, and label them in their first order."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for index, row in enumerate(rows):
        row.pop(drop, None)
        for name, cell in row.items():
            row[name] = number(float(cell)) if cell.replace(".", "").isdecimal() else cell
        row["label"] = ("open", "close")[index % 2]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows[::-1])
    return read_manifest(path)


def clips(folder, name, stride):
    rows = [
        Row(
            folder / name,
            "01",
            start=i * stride,
            end=i * stride + 3,
            event=f"00{i}",
            recording="07",
        )
        for i in range(6)
    ]
    return Manifest(folder / "clips.csv", rows)


@pytest.mark.parametrize(
    ("number", "delimiter", "name", "stride", "drop"),
    [
        ("{:.0f}".format, ",", "007", 0.5, None),
        (lambda value: f"{value:g}".replace(".", ","), ";", "1.10", 1 / 3, None),
        (lambda value: f"{value:g}".replace(".", ""), "\t", "a.mp4", 1.125, None),
        ("{:.1f}".format, ",", "a.mp4", 4 / 3, COLUMN),
    ],
    ids=["whole seconds", "decimal commas", "points lost", "a column lost"],
)
def test_only_the_labels_change(tmp_path, number, delimiter, name, stride, drop):
    manifest, asked = clips(tmp_path, name, stride), tmp_path / "asked.csv"
    write_manifest(asked, [with_clip_column(manifest.rows[i]) for i in (5, 1)])
    rows = with_labels(manifest, resave(asked, number, delimiter=delimiter, drop=drop)).rows
    assert [row.label for row in rows] == [None, "close", None, None, None, "open"]
    assert [row.unlabelled() for row in rows] == manifest.rows


def test_what_cannot_be_matched_is_refused_and_other_footage_is_added(tmp_path):
    manifest = clips(tmp_path, "a.mp4", 0.4)
    first = replace(manifest.rows[1], label="open", line=2, source=tmp_path / "asked.csv")
    for rows, message in [
        ([replace(first, start=1, end=4)], "its times fit rows"),
        ([replace(first, start=4, end=34)], "match none of the clips"),
        ([replace(first, label="close"), first], "the same clip: 'close', 'open'"),
        ([replace(with_clip_column(first), video=tmp_path / "b.mp4")], "Sort whole rows"),
        ([replace(first, video=tmp_path / "b.mp4", view="1")], "has no view '1'"),
    ]:
        with pytest.raises(InputError, match=f"asked.csv, row 2: .*{message}"):
            with_labels(manifest, Manifest(first.source, rows))
    other = replace(first, video=tmp_path / "b.mp4")
    assert with_labels(manifest, Manifest(first.source, [other])).rows == [*manifest.rows, other]


def test_suggested_windows_of_a_long_row_come_back_as_the_same_windows(tiny_run, tmp_path):
    video, asked = film(tmp_path / "c.mp4", 9.3), tmp_path / "asked.csv"
    long = write_csv(tmp_path / "long.csv", [{"video": video, "view": "c"}])
    cli("suggest", tiny_run, long, "--view", "c", "--count", 3, "--out", asked)
    spans = {(row.start, row.end) for row in read_manifest(asked).rows}
    run, manifest = Run.load(tiny_run), read_manifest(long)
    answered = with_labels(manifest, resave(asked, "{:.0f}".format))
    before = plan_adaptation(run, manifest, "c", AdaptSettings()).rows
    after = plan_adaptation(run, answered, "c", AdaptSettings(labels=True)).rows
    assert {(row.start, row.end) for row in after if row.label} == spans
    assert [row.unlabelled() for row in after] == before
