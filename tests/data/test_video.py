import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pov_prompts._utils.errors import InputError
from pov_prompts.data.video.opening import open_video
from pov_prompts.data.video.timing import sample_times
from tests.clips import frame_numbers, numbered_frames, write_frames, write_video

quick = settings(derandomize=True, deadline=None, database=None, max_examples=25)
B_FRAMES = {"g": 30, "bf": 3, "x264-params": "b-adapt=0:scenecut=0"}
ENCODINGS = {
    "b-frames.mp4": B_FRAMES,
    "open-gop.mp4": {"g": 30, "bf": 3, "x264-params": "b-adapt=0:scenecut=0:open-gop=1"},
    "b-frames.mkv": B_FRAMES,
    "b-frames.ts": B_FRAMES,
    "b-frames.avi": B_FRAMES,
    "vp8.webm": {"g": 30},
    "mpeg4.avi": {"codec": "mpeg4", "g": 30, "bf": 2},
    "mpeg2.ts": {"codec": "mpeg2video", "g": 30, "bf": 2},
    "mpeg2.mpg": {"codec": "mpeg2video", "g": 30, "bf": 2},
    "hevc.mp4": {"codec": "libx265", "x265-params": "keyint=30:log-level=none:pools=none"},
}


@pytest.fixture(scope="module", params=ENCODINGS)
def numbered(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / request.param
    return write_video(path, numbered_frames(360, (64, 96)), **ENCODINGS[request.param])


def read(path, times, size=None, fps=None):
    with open_video(path, fps) as video:
        return video.read(times, size)


def test_tags_need_not_be_utf8(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(6, (64, 96)))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert frame_numbers(read(path, [0.1])) == [3]


def test_seeking_is_exact(numbered):
    wanted = [119, 0, 29, 30, 31, 31]
    assert frame_numbers(read(numbered, np.divide(wanted, 30))) == wanted


@quick
@given(st.lists(st.lists(st.integers(0, 359), min_size=1, max_size=6), min_size=1, max_size=2))
def test_any_frames_in_any_order(numbered, requests):
    with open_video(numbered) as video:
        assert video.duration == pytest.approx(12, abs=0.002)
        for wanted in requests:
            assert frame_numbers(video.read(np.divide(wanted, 30))) == wanted


@quick
@given(st.integers(0, 200), st.lists(st.tuples(st.integers(-2, 9), st.booleans()), max_size=12))
def test_reading_goes_on_from_any_earlier_read(numbered, frame, steps):
    with open_video(numbered) as video:
        for step, whole in steps:
            frame = max(0, frame + step)
            if whole:
                pixels = [p for _, p in video.frames_between(frame / 30, (frame + 3) / 30)]
                assert frame_numbers(np.stack(pixels)) == list(range(frame, frame + 4))
            assert frame_numbers(video.read([(frame + 3 * whole) / 30])) == [frame + 3 * whole]


def test_every_frame_of_a_segment(numbered):
    with open_video(numbered) as video:
        times, frames = zip(*video.frames_between(1.95, 3.05), strict=True)
    assert frame_numbers(np.stack(frames)) == list(range(58, 92))
    assert times == pytest.approx(np.arange(58, 92) / 30, abs=1e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_time_means_timestamps(tmp_path, name):
    path = write_video(tmp_path / name, numbered_frames(5), times=[0, 0.1, 0.2, 1.0, 1.1])
    assert frame_numbers(read(path, [0.25, 0.9, 1.0])) == [2, 2, 3]


def test_time_starts_at_the_first_frame(tmp_path):
    path = write_video(tmp_path / "a.mkv", numbered_frames(20), 10, times=5 + np.arange(20) / 10)
    with open_video(path) as video:
        assert video.duration == pytest.approx(2)
        assert frame_numbers(video.read([0, 1.55])) == [0, 15]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_display_matrix_is_applied(tmp_path, degrees, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    path = write_video(tmp_path / "a.mp4", [stored], rotation=(degrees, mirrored))
    upright = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.array_equal(read(path, [0])[0] > 127, upright > 127)
    half = upright[::2, ::2]
    assert np.array_equal(read(path, [0], half.shape[:2])[0] > 127, half > 127)


@pytest.mark.parametrize("pix_fmt", ["gray", "yuv420p", "yuvj420p", "yuv420p10le"])
def test_grey_levels_survive_each_pixel_format(tmp_path, pix_fmt):
    levels = np.array([0, 40, 220, 255], np.uint8)
    frames = np.broadcast_to(levels[:, None, None, None], (4, 16, 16, 3))
    path = write_video(tmp_path / "a.mp4", frames, 1, pix_fmt=pix_fmt, crf=5)
    assert np.abs(read(path, [0, 1, 2, 3]).astype(int) - frames).max() <= 3


def test_wide_pixels_are_made_square(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(1), **{"x264-params": "sar=2/1"})
    assert read(path, [0]).shape == (1, 32, 96, 3)


def test_a_file_that_was_cut_short_gives_no_stand_in_frames(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (90, 32, 32, 3), np.uint8)
    path = tmp_path / "cut.mp4"
    with (
        av.open(write_video(tmp_path / "a.mp4", noise, g=10)) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            copy.mux(packet)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert len(read(path, [0.5])) == 1
    with pytest.raises(InputError, match=r"cut\.mp4"):
        read(path, [2.9])


def test_frames_sort_by_number(tmp_path):
    for number in (1, 2, 10):
        write_frames(tmp_path, numbered_frames(1, first=number), "{}.jpg", number)
    (tmp_path / "._1.jpg").write_text("left by macOS")
    with open_video(tmp_path) as video:
        times = sample_times(*video.span(None, None), np.full(3, 0.5))
        assert frame_numbers(video.read(times)) == [1, 2, 10]
        with pytest.raises(InputError, match="'fps' column"):
            video.span(0, 0.05)


def test_a_folder_is_listed_again_when_it_changes(tmp_path):
    write_frames(tmp_path, numbered_frames(3), "{:03d}.png")
    assert frame_numbers(read(tmp_path, [0, 9], fps=1)) == [0, 2]
    write_frames(tmp_path, numbered_frames(1, first=7), "{:03d}.png", first=3)
    assert frame_numbers(read(tmp_path, [0, 9], fps=1)) == [0, 7]


def test_a_missing_frame_does_not_shift_later_ones(tmp_path):
    write_frames(tmp_path, numbered_frames(10), "cam2_{:04d}_v1.png", first=1)
    (tmp_path / "cam2_0004_v1.png").unlink()
    assert frame_numbers(read(tmp_path, [0, 0.3, 0.4, 0.9], fps=10)) == [0, 2, 4, 9]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no picture"),
        (["1.png", "cover.png"], "'cover.png' has no number"),
        (["depth1.png", "rgb1.png"], "same number"),
        (["1_1.png", "1_2.png", "2_1.png"], "several numbers"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, names, message):
    for name in names:
        write_frames(tmp_path, numbered_frames(1), name)
    with pytest.raises(InputError, match=message):
        open_video(tmp_path, 30)


def test_pictures_are_upright_and_eight_bit(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.new("RGB", (64, 32), "white").save(tmp_path / "1.jpg", exif=tags)
    Image.fromarray(np.full((64, 32), 0x4000, np.uint16)).save(tmp_path / "2.png")
    frames = read(tmp_path, [0, 1], fps=1)
    assert frames.shape == (2, 64, 32, 3)
    assert frames.mean((1, 2, 3)).tolist() == [255, 64]


@quick
@given(st.floats(0, 1e4), st.floats(0.1, 100), st.lists(st.floats(0, 1), min_size=1, max_size=16))
def test_each_sampled_time_lies_in_its_part(start, length, positions):
    times = sample_times(start, start + length, np.array(positions))
    edges = np.linspace(start, start + length, len(positions) + 1)
    assert (edges[:-1] - 1e-9 <= times).all() and (times <= edges[1:] + 1e-9).all()
    assert times[-1] < start + length


TURNED = {  # From stored to upright, as the files' publishers describe them.
    "video_90.mov": lambda picture: np.rot90(picture, -1),
    "video_180.mov": lambda picture: np.rot90(picture, 2),
    "video_270.mov": np.rot90,
    "nasa_13013_rotated.mp4": np.rot90,
    "sample_rotate_and_reflect.mp4": lambda picture: picture.swapaxes(0, 1),
}


def test_real_files_match_a_plain_decoding_of_every_frame(real_data):
    files = [p for p in real_data.glob("videos/**/*.*") if p.suffix not in (".md", ".txt")]
    assert len(files) >= 29
    for path in files:
        if path.name == "sample_audio_only.mp4":
            with pytest.raises(InputError, match="has no picture"):
                open_video(path)
            continue
        with av.open(path) as container:
            frames = list(container.decode(video=0))
        with open_video(path) as video:
            assert 0 < video.duration - (frames[-1].time - frames[0].time) < 0.21, path
            for frame in (frames[-1], frames[0], frames[len(frames) // 2]):
                matrix = "itu709" if path.name == "sample_rotate_and_reflect.mp4" else None
                pixels = frame.to_ndarray(  # That file is untagged HD.
                    format="rgb24",
                    src_colorspace=matrix,
                    src_color_range=frame.color_range,
                    dst_colorspace="smpte240m",  # PyAV 15 heeds tags only if this differs.
                )
                expected = TURNED.get(path.name, np.asarray)(pixels)
                assert np.array_equal(video.read([frame.time - frames[0].time])[0], expected), path
