import pytest

from pov_prompts._utils.errors import InputError
from pov_prompts.data.importers.folders import read_folders

FLAT = "{label}/{event}_{view}.mp4"


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_event_numbers_that_restart_for_each_label_stay_apart(imported, tmp_path):
    names = [f"{label}/1_{view}.MP4" for label in ("sit", "wave") for view in ("front", "side")]
    root = tree(tmp_path / "clips", *names, "wave/1_front.json", "wave/2.mp4", "3_top.mp4")
    rows = imported("folders", root, "--pattern", FLAT).rows
    assert [(row.label, row.view, row.event) for row in rows] == [
        (label, view, f"clips/{label}/1") for label in ("sit", "wave") for view in ("front", "side")
    ]


def test_every_kind_of_field(tmp_path):
    tree(tmp_path, "ann/t1/open-jar/top/top@0931/1.png", "ann/t1/open-jar/top/side@0931/1.png")
    (row,) = read_folders(tmp_path, "{subject}/{recording}/{verb}-{noun}/{view}/{view}@*")
    assert (row.view, row.label, row.recording, row.event) == ("top", "open jar", "t1", None)
    assert row.extra == {"subject": "ann"} and row.video.name == "top@0931"


@pytest.mark.parametrize(
    ("events", "views", "clear"),
    [
        (["take_1", "take_2"], ["front", "side"], True),
        (["1", "2"], ["left_wrist", "right_wrist"], False),
        (["take_1", "take_2"], ["left_wrist", "top"], False),
        (["ann_sits", "bob_waves"], ["front", "side"], False),
        (["take1", "take2"], ["back_left", "back_right", "front_left", "front_right"], False),
        (["take1", "take2"], ["cam_1_left", "cam_1_right", "cam_2_left", "cam_2_right"], False),
        (["take1", "take2"], ["1_ir", "1_rgb", "2_ir", "2_rgb"], False),
        (["take1", "take2"], ["left_wrist", "top", "wrist"], False),
        (["open", "open_door"], ["front", "side"], False),
    ],
)
def test_a_name_with_two_readings_is_settled_or_refused(tmp_path, events, views, clear):
    tree(tmp_path, *(f"wave/{event}_{view}.mp4" for event in events for view in views))
    if not clear:
        with pytest.raises(InputError, match=r"could be .* --views"):
            read_folders(tmp_path, FLAT)
    rows = read_folders(tmp_path, FLAT, views=() if clear else views)
    found = sorted((row.event.rpartition("/")[2], row.view) for row in rows)
    assert found == [(event, view) for event in events for view in views]


@pytest.mark.parametrize(
    ("pattern", "cameras", "views"),
    [
        ("{event}_{view}", ["top", "wrist", "left_wrist"], ["top", "wrist"]),
        ("{event}_{view}", ["wrist", "left_wrist"], ["wrist"]),
        ("{event}_{view}", ["top", "left_wrist", "right_wrist"], ["top", "wrist"]),
        ("{view}-{event}", ["top", "wrist", "wrist-left"], ["top", "wrist"]),
        ("{view}_{event}", ["top", "wrist", "wrist_2"], ["top", "wrist", "wrist_2"]),
    ],
)
def test_a_listed_camera_does_not_take_the_clips_of_a_longer_name(
    tmp_path, pattern, cameras, views
):
    names = {pattern.format(event=e, view=c): c for e in ("take1", "take2") for c in cameras}
    rows = read_folders(tree(tmp_path, *(f"{name}.mp4" for name in names)), pattern, views=views)
    assert {row.video.stem: row.view for row in rows} == {
        name: camera for name, camera in names.items() if camera in views
    }


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{label}/{event}.mp4", "needs {view}"),
        ("{label}/{View}.mp4", "lower-case"),
        ("{label}{view}.mp4", "between each field"),
        ("{verb}/{view}", "both {verb} and {noun}"),
        ("{start}/{view}", "times or paths"),
        ("{label}/{event}-{view}.mp4", "no clips at .* It has 'wave/1_front.mp4'"),
    ],
)
def test_a_pattern_that_cannot_work_is_explained(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        read_folders(tree(tmp_path, "wave/1_front.mp4"), pattern)


def test_a_wildcard_cannot_merge_events(tmp_path):
    with pytest.raises(InputError, match="one event from one camera"):
        read_folders(tree(tmp_path, "top/1.mp4", "top/2.mp4"), "{view}/*.*", synchronized=True)
