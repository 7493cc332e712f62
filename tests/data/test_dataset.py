import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from pov_prompts._utils.errors import InputError
from pov_prompts.data.boxes import Boxes, write_boxes
from pov_prompts.data.dataset import ClipDataset, sliding_clips
from pov_prompts.data.manifest import Row, read_manifest
from pov_prompts.data.transforms import Augmentation
from pov_prompts.data.video.opening import median_seconds
from tests.clips import frame_numbers, numbered_frames, write_dataset, write_frames, write_video

SIZE = (32, 48)
TIME_ONLY = Augmentation(min_scale=1)
EVERYTHING = Augmentation(flip=True, rotation=20, foreshortening=0.3)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Three seconds at 60 fps."""
    path = tmp_path_factory.mktemp("clips") / "a.mp4"
    return write_video(path, numbered_frames(180, (64, 96)), 60, g=30)


def seeded(clips, seed, index=0):
    torch.manual_seed(seed)
    return clips[index]


def test_evaluation_takes_the_middle_of_each_part(video):
    item = ClipDataset([Row(video)], 4, SIZE)[0]
    assert item["clip"].dtype == torch.uint8 and item["clip"].shape == (4, 3, *SIZE)
    assert frame_numbers(item["clip"]) == [22, 67, 112, 157]


def test_evaluation_covers_and_crops_the_centre(tmp_path):
    frame = np.zeros((40, 160, 3), np.uint8)
    frame[:20, 60:100] = (255, 0, 0)
    clip = ClipDataset([Row(write_frames(tmp_path, [frame]))], 1, (20, 20), crop=True)[0]["clip"][0]
    assert clip[0, :9].min() > 200 and clip[0, 11:].max() == 0 and clip[1:].max() == 0


@pytest.mark.parametrize("shape", [(54, 96), (96, 54), (64, 64)])
def test_every_corner_stays_in_sight_under_its_box(tmp_path, shape):
    frame, (height, width) = np.zeros((*shape, 3), np.uint8), shape
    corners = [[2, 2, 10, 10], [width - 10, 2, width - 2, 10], [2, height - 10, 10, height - 2]]
    for colour, (left, top, right, bottom) in enumerate(corners):
        frame[top:bottom, left:right, colour] = 255
    write_boxes(tmp_path / "b.json", Boxes.from_pixels(1, [0], [corners], shape))
    rows = [Row(write_frames(tmp_path / "frames", [frame]), boxes=tmp_path / "b.json", fps=1)]
    for augmentation in (None, Augmentation()):
        clips = ClipDataset(rows, 1, (96, 128), augmentation=augmentation, boxes=True)
        for seed in range(20):
            assert_boxes_hold_their_colours(seeded(clips, seed))


def assert_boxes_hold_their_colours(item):
    for plane, box in zip(item["clip"][0], item["boxes"][0], strict=True):
        middle = (plane > 127).nonzero().float().mean(0).flip(0) + 0.5
        assert middle.tolist() == pytest.approx(box.view(2, 2).mean(0).tolist(), abs=0.7)


@pytest.mark.parametrize("shape", [(54, 96), (96, 54)])
def test_a_simulated_view_is_a_close_up_whose_boxes_follow(tmp_path, shape):
    frame, (y, x) = np.zeros((*shape, 3), np.uint8), np.floor_divide(shape, 2)
    squares = [[x - 9, y - 9, x - 1, y - 1], [x + 1, y - 9, x + 9, y - 1], [x, y, x + 8, y + 8]]
    for colour, (left, top, right, bottom) in enumerate(squares):
        frame[top:bottom, left:right, colour] = 255
    write_boxes(tmp_path / "b.json", Boxes.from_pixels(1, [0], [squares], shape))
    rows = [Row(write_frames(tmp_path / "frames", [frame]), boxes=tmp_path / "b.json", fps=1)]
    plain = (ClipDataset(rows, 1, (96, 128))[0]["clip"] > 127).sum()
    for rotation, squash, close_ups in ((180, 0, 0), (180, 0.5, 0), (0, 0, 1)):
        turning = Augmentation(rotation=rotation, foreshortening=squash, close_up_share=close_ups)
        clips = ClipDataset(rows, 1, (96, 128), augmentation=turning, boxes=True)
        for item in (seeded(clips, seed) for seed in range(10)):
            assert_boxes_hold_their_colours(item)
            assert (item["clip"] > 127).sum() > 0.9 * (1 - squash) * plain


def test_nothing_is_mirrored_unasked(video):
    clips = ClipDataset([Row(video, start=0.1, end=0.11)], 1, SIZE, augmentation=TIME_ONLY)
    assert {frame_numbers(seeded(clips, seed)["clip"])[0] for seed in range(20)} == {6}


def test_the_median_length_comes_from_times_or_from_the_footage(video, tmp_path):
    folder = write_frames(tmp_path, numbered_frames(4))
    rows = [Row(video), Row(video, start=1), Row(video, start=1, end=1.5), Row(folder, fps=4)]
    assert median_seconds([*rows, Row(folder)]) == 1.5
    assert median_seconds([Row(folder), Row(folder), Row(video)]) is median_seconds([]) is None


def test_label_rate_is_not_video_rate(video, tmp_path):
    corners = np.broadcast_to(np.arange(90)[:, None, None] / 96 + [0, 0, 0.01, 0.01], (90, 3, 4))
    write_boxes(tmp_path / "b.json", Boxes(30, np.arange(90), corners))
    row = Row(video, start=30 / 30, end=60 / 30, boxes=tmp_path / "b.json")
    item = ClipDataset([row], 60, SIZE, boxes=True)[0]
    assert frame_numbers(item["clip"]) == list(range(60, 120))
    assert (item["boxes"][:, 0, 0] * 2).round().tolist() == [n // 2 for n in range(60, 120)]


def test_training_draws_every_frame_of_each_part_and_no_other(video):
    clips = ClipDataset([Row(video, start=1, end=1.2)], 3, SIZE, augmentation=TIME_ONLY)
    drawn = np.array([frame_numbers(seeded(clips, seed)["clip"]) for seed in range(60)])
    assert [sorted(set(part)) for part in drawn.T] == np.arange(60, 72).reshape(3, 4).tolist()


def test_short_grey_and_differently_sized_clips_share_a_batch(tmp_path):
    rows = [
        Row(write_video(tmp_path / "short.mp4", numbered_frames(2), 5, pix_fmt="gray")),
        Row(write_video(tmp_path / "large.webm", numbered_frames(8, (96, 144)), 50)),
        Row(write_frames(tmp_path / "small", numbered_frames(12, (16, 24))), start=1, end=2, fps=4),
    ]
    batch = next(iter(DataLoader(ClipDataset(rows, 4, SIZE, boxes=True), batch_size=3)))
    assert list(map(frame_numbers, batch["clip"])) == [[0, 0, 1, 1], [1, 3, 5, 7], [4, 5, 6, 7]]
    assert batch["boxes"].shape == (3, 4, 3, 4) and batch["boxes"].isnan().all()


def test_boxes_refer_to_the_upright_frame(tmp_path):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:8, 48:] = 255  # A quarter turn to the left brings this to the top left.
    video = write_video(tmp_path / "a.mp4", [stored], rotation=90)
    for name, size in (("upright", (64, 32)), ("stored", (32, 64))):
        write_boxes(tmp_path / name, Boxes.from_pixels(30, [0], [[[0, 0, 8, 16]] * 3], size))
    rows = [Row(video, boxes=tmp_path / name) for name in ("upright", "stored")]
    clips = ClipDataset(rows, 1, (64, 32), boxes=True)
    assert clips[0]["boxes"][0, 0].tolist() == [0, 0, 8, 16]
    assert clips[0]["clip"][..., :16, :8].min() > 200
    with pytest.raises(InputError, match="is 32 wide and 64 high"):
        clips[1]


def test_one_draw_serves_all_frames_and_follows_the_seed(tmp_path):
    frame = np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8)
    clips = ClipDataset([Row(write_frames(tmp_path, [frame]))], 3, SIZE, augmentation=EVERYTHING)
    first, again, other = (seeded(clips, seed)["clip"] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(first[0], first[2])


def test_an_impossible_augmentation_is_refused():
    with pytest.raises(InputError, match="min_scale is 60"):
        Augmentation(min_scale=60)


@pytest.mark.parametrize("augmentation", [None, EVERYTHING])
@pytest.mark.parametrize("cache_bytes", [100, 50_000, 10**7])
def test_the_cache_changes_no_result(video, augmentation, cache_bytes):
    rows = [Row(video, start=0.51, end=2), Row(video, start=2.9, end=3.2)]
    plain = ClipDataset(rows, 4, SIZE, augmentation=augmentation, cache_bytes=0)
    cached = ClipDataset(rows, 4, SIZE, augmentation=augmentation, cache_bytes=cache_bytes)
    for seed in range(8):
        clip = seeded(cached, seed, seed % 2)["clip"]
        assert torch.equal(clip, seeded(plain, seed, seed % 2)["clip"])
        clip.zero_()


def test_a_changed_file_is_never_served_stale(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(1, first=5))
    clips, before = ClipDataset([Row(path, line=7)], 1, SIZE), path.stat()
    assert frame_numbers(clips[0]["clip"]) == [5]
    write_video(path, numbered_frames(1, first=10))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert frame_numbers(clips[0]["clip"]) == [10]
    path.unlink()
    with pytest.raises(InputError, match=r"row 7: .*a\.mp4 does not exist"):
        clips[0]


@pytest.mark.parametrize("augmentation", [None, TIME_ONLY])
def test_a_folder_is_cached_until_a_picture_is_edited(tmp_path, monkeypatch, augmentation):
    rows = [Row(write_frames(tmp_path, numbered_frames(3)))]
    clips = ClipDataset(rows, 3, SIZE, augmentation=augmentation)
    first = seeded(clips, 0)["clip"]
    with monkeypatch.context() as patch:
        patch.delattr("pov_prompts.data.video.frame_folder._load")
        assert torch.equal(seeded(clips, 0)["clip"], first)
    write_frames(tmp_path, numbered_frames(1, first=9), first=1)
    assert frame_numbers(seeded(clips, 0)["clip"]) == [0, 9, 2]


def test_a_file_is_opened_and_sought_once_for_all_its_segments(video, monkeypatch):
    rows = [Row(video, start=start / 10, end=start / 10 + 0.1) for start in (2, 0, 3, 1)]
    clips, found = ClipDataset(rows, 2, SIZE, cache_bytes=0), {}
    for index in clips.decoding_order():
        found[index] = frame_numbers(clips[index]["clip"])
        monkeypatch.setattr("av.open", None)
        monkeypatch.setattr("pov_prompts.data.video.file.VideoFile._seek", None)
    assert found == {0: [13, 16], 1: [1, 4], 2: [19, 22], 3: [7, 10]}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_and_threads_do_not_share_an_open_file(video):
    rows = [Row(video, start=start / 10, end=start / 10 + 0.1) for start in range(24)]
    clips = ClipDataset(rows, 1, SIZE, cache_bytes=0)
    with ThreadPoolExecutor(3) as threads:
        threaded = torch.cat([item["clip"] for item in threads.map(clips.__getitem__, range(24))])
    forked = torch.cat([batch["clip"][:, 0] for batch in loader(clips, "fork", 2)])
    assert frame_numbers(threaded) == frame_numbers(forked) == list(range(3, 144, 6))


def loader(clips, method, workers):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    return DataLoader(clips, 4, num_workers=workers, multiprocessing_context=method, timeout=60)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_do_not_hang(tmp_path, method):
    rows = read_manifest(write_dataset(tmp_path)).rows
    clips = ClipDataset(rows, 4, SIZE)
    clips[0]
    expected = torch.stack([item["clip"] for item in ClipDataset(rows, 4, SIZE)])
    batches = loader(clips, method, 2)
    for _ in range(2):
        assert torch.equal(torch.cat([batch["clip"] for batch in batches]), expected)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_a_worker_decodes_serves_the_next_epoch(video, monkeypatch, method):
    clips = ClipDataset([Row(video)], 4, SIZE, augmentation=TIME_ONLY)
    list(loader(clips, method, 1))
    monkeypatch.delattr("pov_prompts.data.video.opening.open_video")
    assert [number // 45 for number in frame_numbers(clips[0]["clip"])] == [0, 1, 2, 3]


def test_a_pickled_data_set_outlives_its_cache(video):
    stored = pickle.dumps(ClipDataset([Row(video)], 4, SIZE))
    assert frame_numbers(pickle.loads(stored)[0]["clip"]) == [22, 67, 112, 157]


@pytest.mark.parametrize(
    ("window", "stride", "centres"),
    [(1, 0.4, [0.5, 0.9, 1.3, 1.7, 2.1, 2.5]), (0.2, 1.4, [0.1, 1.5, 2.9]), (9, 1, [1.5])],
)
@pytest.mark.parametrize("crop", [False, True])
def test_sliding_clips_equal_evaluation_clips(video, window, stride, centres, crop):
    found = list(sliding_clips(video, 4, (24, 24), window, stride, crop=crop))
    assert [centre for centre, _ in found] == pytest.approx(centres)
    for centre, clip in found:
        row = Row(video, start=max(0, centre - window / 2), end=min(3, centre + window / 2))
        assert torch.equal(clip, ClipDataset([row], 4, (24, 24), crop=crop)[0]["clip"])


def test_sliding_holds_few_frames(tmp_path):
    frames = numbered_frames(600, (64, 96))
    path = write_video(tmp_path / "long.mp4", frames, preset="ultrafast", rotation=180)
    tracemalloc.start()  # Turned frames are copied into memory that this can see.
    count = sum(1 for _ in sliding_clips(path, 8, (64, 96), 8 / 30, 4 / 30))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 149 and peak < frames.nbytes / 10
