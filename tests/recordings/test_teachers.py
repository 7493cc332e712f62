"""No camera is dropped in silence, and none is paired on a guess."""

from dataclasses import replace
from pathlib import Path

import pytest

from pov_prompts._utils.errors import InputError
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.runs.adapt import plan_adaptation
from pov_prompts.runs.recordings import windows_of_recordings
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from pov_prompts.runs.teachers import teachers_of
from pov_prompts.runs.timeline import predict_timelines
from pov_prompts.training.runtime import Runtime
from tests.recordings.scenes import film


@pytest.fixture
def run(tiny_run):
    run = Run.load(tiny_run)
    run.model.rename_view("a", "front")
    run.model.rename_view("b", "cam1")
    return run


@pytest.fixture(scope="module")
def takes(tmp_path_factory):
    """Two events, whose videos have nothing in common to synchronise by."""
    folder = tmp_path_factory.mktemp("takes")
    return [
        Row(film(folder / f"{i}.mp4", 6, scene=i), ("wrist", "front")[i % 2], event=f"take{i // 2}")
        for i in range(4)
    ]


def event(*views):
    return Manifest(Path("rows.csv"), [Row(Path(view), view, event="e") for view in views])


def plan(run, rows):
    return plan_adaptation(run, Manifest(Path("rows.csv"), rows), "wrist", AdaptSettings())


@pytest.mark.parametrize("name", ["frnt", "fornt", "fromt", "fronts", "cam_1", "cam01"])
def test_a_misspelt_teacher_in_a_manifest_is_refused(run, name):
    with pytest.raises(InputError, match=rf"no view '{name}'\. If it is '(front|cam1)'"):
        teachers_of(run.model, event("wrist", name), "wrist")


@pytest.mark.parametrize("name", ["cam3", "cam10", "front2", "front_L", "top"])
def test_another_new_camera_is_passed_over_with_a_notice(run, name, capsys):
    assert teachers_of(run.model, event("wrist", name), "wrist") == []
    assert f"the rows of '{name}' cannot teach" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "offset", "message"), [("top", 0, "is not a view"), ("front", 60, "shares no window")]
)
def test_a_named_video_that_cannot_teach_is_refused(run, takes, name, offset, message):
    videos = {"wrist": takes[0].video, name: takes[1].video}
    windows = windows_of_recordings(run, videos, offsets=[0, offset])
    with pytest.raises(InputError, match=f"'{name}' {message}"):
        plan_adaptation(run, windows, "wrist", AdaptSettings())


def test_takes_that_cannot_be_synchronised_are_paired_only_at_stated_times(run, takes, capsys):
    assert plan(run, takes).teachers == []
    assert "2 of them are left unpaired" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"when 1\.mp4 starts beside 0\.mp4"):
        predict_timelines(run, takes, Runtime(workers=0))

    stated = plan(run, [replace(row, start=1.0 * (row.view == "front")) for row in takes])
    starts = {row.moment: row.start for row in stated.rows}
    assert len(stated.teachers) > 10
    assert all(row.start == pytest.approx(starts[row.moment] + 1) for row in stated.teachers)


@pytest.mark.parametrize("events", [True, False])
def test_windows_carry_their_take_as_their_recording(run, takes, events):
    rows = [replace(row, start=0.0, event=row.event if events else None) for row in takes]
    found = {(row.video, row.recording) for row in plan(run, rows).rows}
    assert len(found) == len({name for _, name in found if name}) == 2
    assert {row.recording for row in plan(run, [replace(rows[0], recording="07")]).rows} == {"07"}
