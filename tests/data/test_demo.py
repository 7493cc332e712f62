import numpy as np
import pytest

from pov_prompts._utils.errors import InputError
from pov_prompts.data.boxes import read_boxes
from pov_prompts.data.checks import find_leaks, find_problems, footprint
from pov_prompts.data.demo import write_demo
from pov_prompts.data.manifest import read_manifest
from pov_prompts.data.video.opening import open_video

SMALL = {"train_repeats": 1, "test_repeats": 1, "num_frames": 4}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_demo(folder, **SMALL)
    return folder


def test_the_demo_is_sound_marked_and_free_of_leaks(demo):
    train, test = (read_manifest(demo / name) for name in ("train.csv", "test.csv"))
    for manifest in (train, test):
        assert manifest.views == ["front", "left", "right", "high", "head"]
        assert len({row.label for row in manifest.rows}) == 12
        assert all(row.extra == {"synthetic": "yes"} for row in manifest.rows)
        assert not find_problems(manifest)
    assert not find_leaks(footprint(train.rows), test.rows)


def test_object_boxes_fit_the_coloured_pixels(demo):
    for row in read_manifest(demo / "train.csv").rows:
        # A pyramid's tip is too fine for the video's colour planes.
        if row.noun != "pyramid" and row.view in ("front", "high"):
            with open_video(row.video) as video:
                frame = video.read([0.1])[0].astype(int)
            ys, xs = (np.ptp(frame, axis=2) > 105).nonzero()
            box = read_boxes(row.boxes).at([0.1])[0, 2] * 64
            assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=3)


def test_fixed_cameras_see_the_verb_in_the_order_of_frames(demo):
    for row in read_manifest(demo / "train.csv").rows:
        first, *_, last = read_boxes(row.boxes).corners
        rise, spread = first[2, 1] - last[2, 1], np.ptp(last[2, ::2]) - np.ptp(first[2, ::2])
        change = {"lift": rise, "lower": -rise, "separate": spread, "join": -spread}
        assert change[row.verb] > 0.1 or row.view == "head", row
        assert (first[0, 0] < first[1, 0]) == (row.view == "head")


def test_the_seed_decides_the_footage_and_nothing_is_overwritten(demo, tmp_path):
    def clip(folder):
        return (folder / "clips/test-003-head.mp4").read_bytes()

    write_demo(tmp_path, adapt_repeats=1, **SMALL)
    train, test, adapt = (read_manifest(tmp_path / f"{n}.csv") for n in ("train", "test", "adapt"))
    assert len(adapt.rows) == 60 and not any(r.label or r.verb or r.noun for r in adapt.rows)
    assert not find_leaks(footprint(train.rows + test.rows), adapt.rows)
    with pytest.raises(InputError, match="already exists"):
        write_demo(tmp_path, seed=1, **SMALL)
    assert clip(tmp_path) == clip(demo)
    write_demo(tmp_path, seed=1, overwrite=True, **SMALL)
    assert clip(tmp_path) != clip(demo)
