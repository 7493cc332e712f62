"""Noticing footage that is not from the camera that it is said to be from."""

import numpy as np
import pytest
import torch

from pov_prompts import adapt, check_camera, load_pretrained
from pov_prompts._utils.errors import InputError
from pov_prompts.training.appearance import CameraCheck, fitted_appearance
from tests.clips import write_csv, write_video
from tests.conftest import cli
from tests.live.test_watch import lines
from tests.test_frozen import fresh

BACKGROUNDS = {"left": (170, 40, 40), "right": (40, 170, 40), "wrist": (40, 40, 170)}
ELSEWHERE = (190, 190, 190)
RECIPE = ["--backbone", "mvit-tiny", "--stage", "views", "--frames", 4, "--size", 32]


def filmed(background, action, seed, count=8):
    """A white square moves across or down, before a noisy background whose light varies by take."""
    rng = np.random.default_rng([*background, seed])
    light = np.add(background, rng.integers(-12, 13, 3))
    frames = (light + rng.integers(0, 40, (count, 32, 32, 3))).astype(np.uint8)
    for n, frame in enumerate(frames, rng.integers(24)):
        (frame if action else frame.swapaxes(0, 1))[3 * n % 28 : 3 * n % 28 + 4, 12:16] = 255
    return frames


def manifest(path, cameras, takes):
    """`cameras` maps each name in the manifest to the background that was really filmed."""
    rows = []
    for take in takes:
        for name, background in cameras.items():
            video = path.with_name(f"{path.stem}-{take}-{name}.mp4")
            write_video(video, filmed(background, take % 2, take), 8)
            label = ("across", "down")[take % 2]
            rows.append({"video": video, "view": name, "label": label, "event": f"take{take}"})
    return write_csv(path, rows)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cameras")
    sources = {name: BACKGROUNDS[name] for name in ("left", "right")}
    cli("train", manifest(folder / "t.csv", sources, range(24)), *RECIPE, "--out", folder / "a")
    new = manifest(folder / "new.csv", BACKGROUNDS, range(24, 48))
    result = cli(
        "adapt", folder / "a", new, "--view", "wrist", "--no-refine", "--out", folder / "b"
    )
    assert "footage given" not in result.out + result.err
    return folder / "b"


def test_the_right_cameras_raise_no_alarm(run, tmp_path):
    test = manifest(tmp_path / "test.csv", BACKGROUNDS, range(50, 60))
    assert "No problems" in cli("check", test, "--run", run).out
    assert cli("evaluate", run, test, "--json").json["wrong_cameras"] == []
    assert "footage given" not in cli("predict", run, test).err


def test_every_command_names_a_swapped_camera(run, tmp_path):
    swapped = BACKGROUNDS | {"left": BACKGROUNDS["wrist"]}
    test = manifest(tmp_path / "test.csv", swapped, range(50, 56))
    video = write_video(tmp_path / "long.mp4", filmed(swapped["left"], 0, 99, 24), 8)
    new = manifest(tmp_path / "new.csv", swapped | {"top": (99, 99, 0)}, range(60, 66))
    for result in (
        cli("check", test, "--run", run, fails=True),
        cli("evaluate", run, test),
        cli("predict", run, test),
        cli("predict", run, video, "--view", "left", "--timeline"),
        cli("watch", run, video, "--view", "left"),
        cli("adapt", run, new, "--view", "top", "--no-refine", "--out", tmp_path / "out"),
    ):
        said = " ".join((result.out + result.err).split())
        assert "given as 'left' looks like that of 'wrist'" in said
        assert "given as 'right'" not in said


def test_one_swapped_video_is_located(run, tmp_path):
    test = manifest(tmp_path / "test.csv", {"left": BACKGROUNDS["left"]}, range(50, 56))
    write_video(tmp_path / "test-53-left.mp4", filmed(BACKGROUNDS["right"], 1, 53), 8)
    said = cli("check", test, "--run", run, fails=True).err
    assert "row 5" in said and "like that of 'right'" in said and "1 problem" in said


def test_a_moved_camera_gets_advice(run, tmp_path):
    test = manifest(tmp_path / "test.csv", {"left": ELSEWHERE}, range(50, 54))
    assert "adapt to it as a new camera" in cli("check", test, "--run", run, fails=True).err


def test_footage_with_no_name_gets_the_view_that_it_looks_like(run, tmp_path):
    for name, background in (("wrist", BACKGROUNDS["wrist"]), (None, ELSEWHERE)):
        clip = write_video(tmp_path / "clip.mp4", filmed(background, 1, 70), 8)
        result = cli("predict", run, clip, "--json")
        assert result.json[0]["view"] == name
        assert ("so its view is used" in result.err) == bool(name)
        video = write_video(tmp_path / "long.mp4", filmed(background, 1, 71, 24), 8)
        assert {line["view"] for line in lines(cli("watch", run, video, "--json").out)} == {name}
        assert cli("predict", run, video, "--timeline", "--json").json[0]["views"] == [name]
        if name:
            [found], [named] = result.json, cli("predict", run, clip, "--view", name, "--json").json
            assert found["predictions"] == named["predictions"]


def inputs(model, backgrounds):
    clips = np.stack([filmed(b, n % 2, 200 + n)[::2] for n, b in enumerate(backgrounds)])
    return model.preprocessing(torch.from_numpy(clips).permute(0, 1, 4, 2, 3))


def test_two_cameras_that_stand_anywhere_are_not_told_apart(run):
    model, rng = load_pretrained(run), np.random.default_rng(0)

    def anywhere(count):
        return inputs(model, rng.integers(20, 200, (count, 3)).tolist())

    for name in ("one", "other"):
        adapt(model, name, anywhere(48), refine=False)
    assert all(check_camera(model, anywhere(12), name).ok for name in ("one", "other") * 5)
    check = check_camera(model, inputs(model, [BACKGROUNDS["right"]] * 4), "left")
    assert check.swapped and check.looks_like == "right"


def test_a_camera_whose_scenes_vary_does_not_claim_an_unknown_one():
    rng = torch.Generator().manual_seed(0)
    scenes, offset = torch.randn(4, 64, generator=rng), torch.randn(64, generator=rng)

    def looks(count):
        varied = torch.randn(count, 4, generator=rng) @ scenes
        return varied + 0.2 * torch.randn(count, 64, generator=rng)

    model = fresh()
    model.view_prompts["front"].appearance = fitted_appearance(looks(200))
    own, unknown = (CameraCheck.of(model, looks(12) + k * offset, None) for k in (0, 0.5))
    assert unknown.distances["front"] < 2, "the scenes' variance should hide the offset"
    assert (own.looks_like, unknown.looks_like) == ("front", None)


def test_an_unusual_take_raises_no_alarm_between_cameras_that_overlap():
    rng, model = torch.Generator().manual_seed(0), fresh()
    model.add_view("other")
    shift = torch.ones(64) / 4  # Its length is two standard deviations.
    for name, mean in (("front", 0), ("other", shift)):
        looks = torch.randn(2000, 64, generator=rng) + mean
        model.view_prompts[name].appearance = fitted_appearance(looks)
    assert CameraCheck.of(model, torch.randn(12, 64, generator=rng) + 2 * shift, "front").ok


def test_a_model_with_no_record_of_its_cameras_says_so():
    with pytest.raises(InputError, match="no record"):
        check_camera(fresh(), torch.zeros(2, 3, 4, 32, 32), "front")
