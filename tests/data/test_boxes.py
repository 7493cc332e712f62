import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pov_prompts._utils.errors import InputError
from pov_prompts.data.boxes import Boxes, read_boxes, write_boxes
from pov_prompts.data.importers.detections import COLUMNS, boxes_from_100doh
from pov_prompts.data.transforms import Augmentation, Transform
from tests.clips import write_csv

quick = settings(derandomize=True, deadline=None, database=None, max_examples=80)
PIXELS = {"units": "pixels", "fps": 30, "width": 320, "height": 240}


def read(folder, box, **fields):
    path = Path(folder, "boxes.json")
    path.write_text(json.dumps({"frames": {"0": {"object": box}}} | fields))
    return read_boxes(path)


def centre(box):
    return [float(box[0] + box[2]) / 2, float(box[1] + box[3]) / 2]


def test_both_units_give_the_same_centre(tmp_path):
    normalized = read(tmp_path, [0.25, 0.25, 0.75, 0.75], units="normalized", fps=30)
    for boxes in (normalized, read(tmp_path, [80, 60, 240, 180], **PIXELS)):
        assert centre(Transform().boxes(boxes.at([0]), (240, 320), (240, 320))[0, 2]) == [160, 120]


@pytest.mark.parametrize(
    ("box", "fields", "message"),
    [
        ([80, 60, 240, 180], {"units": "normalized"}, "frame 0 has a box far outside"),
        ([0.2, 0.2, 0.7, 0.7], {}, "no number is above 1"),
        ([80, 60, 240, 180], {"units": None}, "'units' must be"),
        ([80, 60, 240, 180], {"fps": "30"}, "needs 'fps'"),
        ([80, 60, 240, 180], {"fps": 0}, "'fps' is 0"),
        ([80, 60, 240, 180], {"width": None}, "'width' and 'height'"),
        ([200, 60, 40, 40], {}, "ends before it starts"),
        ([80, 60, 240], {}, "four numbers"),
        (None, {"frames": {"0": {"hand": [1, 2, 3, 4]}}}, "'left_hand', 'right_hand', 'object'"),
        (None, {"frames": {"1": {}, "01": {}}}, "frame 1 is negative, repeated"),
    ],
)
def test_faulty_files_are_named(tmp_path, box, fields, message):
    with pytest.raises(InputError, match=r"boxes\.json.*" + message):
        read(tmp_path, box, **PIXELS | fields)


@pytest.mark.parametrize("box", [None, [0, 0, 0, 0]])
def test_no_box_is_nan_and_not_the_corner(tmp_path, box):
    assert np.isnan(read(tmp_path, box, **PIXELS).at([0, 1])).all()


values = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["pixels", "normalized"]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["0", "object"]), inner)
    ),
    max_leaves=6,
)


@quick
@given(values, st.dictionaries(st.sampled_from([*PIXELS, "frames"]), values, max_size=1))
def test_any_document_gives_sound_boxes_or_a_message(box, fields):
    with tempfile.TemporaryDirectory() as folder:
        try:
            corners = read(folder, box, **PIXELS | fields).at([0])
        except InputError as error:
            assert "boxes.json" in str(error)
        else:
            assert not (np.abs(corners) > 1.5).any()


@quick
@given(st.sets(st.integers(0, 10**5), max_size=5), st.sampled_from([1, 29.97, 60]), st.integers(0))
def test_boxes_round_trip(frames, fps, seed):
    rng, frames = np.random.default_rng(seed), np.array(sorted(frames))
    corners = np.sort(rng.random((len(frames), 3, 4)))
    corners[rng.random((len(frames), 3)) < 0.3] = np.nan
    with tempfile.TemporaryDirectory() as folder:
        write_boxes(Path(folder, "b.json"), Boxes(fps, frames, corners))
        found = read_boxes(Path(folder, "b.json")).at(frames / fps)
    np.testing.assert_allclose(found, corners, atol=1e-6)


def test_boxes_follow_halving_cropping_and_flipping():
    corners = np.full((1, 3, 4), np.nan)
    corners[0, 0] = np.divide([40, 20, 80, 60], [200, 100, 200, 100])
    halved = Transform().boxes(corners, (100, 200), (50, 100))
    cropped = Transform(True, position=(0.2, 0)).boxes(corners, (100, 200), (50, 50))
    flipped = Transform(True, position=(0.2, 0), flip=True).boxes(corners, (100, 200), (50, 50))
    assert [centre(halved[0, 0]), centre(cropped[0, 0])] == [[30, 20], [20, 20]]
    assert centre(flipped[0, 1]) == [30, 20] and flipped[0, 0].isnan().all()
    assert Transform(True, position=(1, 0)).boxes(corners, (100, 200), (50, 50)).isnan().all()


@quick
@given(st.integers(0, 2**31), st.integers(0, 110), st.integers(0, 70))
def test_a_box_stays_on_its_patch_of_pixels(seed, x, y):
    frames, corners = np.zeros((1, 80, 120, 3), np.uint8), np.full((1, 3, 4), np.nan)
    frames[0, y : y + 10, x : x + 10] = 255
    corners[0, 2] = np.divide([x, y, x + 10, y + 10], [120, 80, 120, 80])
    torch.manual_seed(seed)
    transform = Augmentation(True, 0.4, rotation=40, foreshortening=0.4).draw(crop=True)
    bright = transform.clip(frames, (48, 64))[0, 0] > 127
    box = transform.boxes(corners, (80, 120), (48, 64))[0, 2]
    top, left, height, width = transform._layout((80, 120), (48, 64)).window
    whole = left < x < left + width - 11 and top < y < top + height - 11
    if box.isnan().any():
        assert not whole or not bright.any() or bright.sum() > bright[1:-1, 1:-1].sum()
    elif whole and bright.sum() == bright[1:-1, 1:-1].sum():
        middle = bright.nonzero().float().mean(0).flip(0) + 0.5
        assert middle.tolist() == pytest.approx(centre(box), abs=1)
    else:
        assert 0 <= centre(box)[0] <= 64 and 0 <= centre(box)[1] <= 48


HANDS = [
    [10, 10, 30, 30, 0.7, 0, 0.0, 0.0, 0.0, 0],
    [50, 50, 70, 70, 0.9, 0, 0.0, 0.0, 0.0, 0],
    [100, 100, 120, 120, 0.8, 3, 0.1, 0.1, 0.0, 1],  # Points 100 pixels to the right.
]
OBJECTS = [[110, 110, 130, 130, 0.99, *[0] * 5], [200, 100, 220, 120, 0.6, *[0] * 5]]


def test_100doh_keeps_the_surest_hands_and_the_object_pointed_to():
    detections = {0: (HANDS, OBJECTS), 1: (HANDS[:1], OBJECTS), 2: (None, None)}
    corners = boxes_from_100doh(detections, 30, (240, 320)).corners * [320, 240, 320, 240]
    np.testing.assert_allclose(corners[0], [HANDS[1][:4], HANDS[2][:4], OBJECTS[1][:4]])
    assert (~np.isnan(corners[..., 0])).sum(1).tolist() == [3, 1, 0]


def test_import_100doh(tmp_path, command):
    rows = [
        {"frame": 1, "kind": kind, **dict(zip(COLUMNS, row, strict=True))}
        for kind, found in (("hand", HANDS), ("object", OBJECTS))
        for row in found
    ]
    source, out = write_csv(tmp_path / "found.csv", rows), tmp_path / "b.json"
    arguments = ["import", "100doh", source, "--out", out, "--fps", 30, "--first-frame", 1]
    ok, output = command(*arguments, "--width", 100, "--height", 100)
    assert not ok and "found.csv: frame 0 has a box far outside" in output
    assert command(*arguments, "--width", 400, "--height", 200, "--min-score", 0.7)[0]
    assert read_boxes(out).at([0])[0, 2].tolist() == [0.275, 0.55, 0.325, 0.65]
