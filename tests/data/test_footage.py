"""Footage whose time or pixels are not what they seem is read right, or refused by `check`."""

import io
import struct
from datetime import datetime, timedelta

import av
import numpy as np
import pytest
from PIL import Image

from pov_prompts._utils.errors import InputError
from pov_prompts.data.checks import find_problems
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.video.opening import open_video
from pov_prompts.data.video.timing import sample_times
from tests.clips import frame_numbers, numbered_frames, write_frames, write_video


def problem(path, **columns):
    found = find_problems(Manifest(path, [Row(path, **columns)]))
    return "".join(map(str, found))


def read(path, count, start=None, end=None, fps=None):
    assert not problem(path, start=start, end=end, fps=fps)
    with open_video(path, fps) as video:
        return video.read(sample_times(*video.span(start, end), np.full(count, 0.5)))


def joined(path, kind, count=60):
    with path.open("wb") as file:
        for frame in numbered_frames(count):
            Image.fromarray(frame).save(file, kind)
    return path


@pytest.mark.parametrize("name", ["webcam.mjpeg", "misnamed.avi"])
def test_bare_mjpeg_is_timed_by_fps_or_read_whole(tmp_path, name):
    path = joined(tmp_path / name, "JPEG")
    assert frame_numbers(read(path, 4, 1, 2, fps=10)) == [11, 13, 16, 18]
    assert frame_numbers(read(path, 2, 5, 6, fps=10)) == [52, 57]
    assert frame_numbers(read(path, 60)) == list(range(60))
    assert "'fps' column" in problem(path, start=1, end=2)


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.h263", "h263")])
def test_other_bare_streams_are_refused(tmp_path, name, codec):
    path = write_video(tmp_path / name, numbered_frames(9, (96, 128)), codec=codec)
    assert f"{name} has no timestamps" in problem(path, fps=10)


@pytest.mark.parametrize(("name", "codec"), [("a.m2v", "mpeg2video"), ("a.raw", "mpeg4")])
def test_bare_streams_that_state_their_rate_are_read(tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w", format="m4v" if codec == "mpeg4" else codec) as file:
        stream = file.add_stream(codec, rate=10, width=96, height=64)
        for number, pixels in enumerate(numbered_frames(60, (64, 96))):
            frame = av.VideoFrame.from_ndarray(pixels.copy())
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    assert frame_numbers(read(tmp_path / name, 4, 5, 6)) == [51, 53, 56, 58]


def test_one_picture_is_a_clip_but_joined_pictures_and_text_are_not(tmp_path):
    for name, kind in (("a.png", "PNG"), ("a.jpg", "JPEG")):
        assert frame_numbers(read(joined(tmp_path / name, kind, 1), 2)) == [0, 0]
    assert "no timestamps" in problem(joined(tmp_path / "b.png", "PNG"))
    (tmp_path / "notes.txt").write_text("some words\n" * 500)
    assert "no picture" in problem(tmp_path / "notes.txt")


NOW, NOON = 1_700_000_000, datetime(2024, 1, 31, 23, 59, 59)
CLOCKS = {
    "float": lambda t: round(NOW + 0.1 + t, 6),
    "float with a dash": lambda t: str(round(NOW + t, 6)).replace(".", "_"),
    "milliseconds": lambda t: NOW * 10**3 + round(t * 1e3),
    "microseconds": lambda t: f"cam2_{NOW * 10**6 + round(t * 1e6)}",
    "nanoseconds": lambda t: NOW * 10**9 + round(t * 1e9),
    "seconds and nanoseconds": lambda t: f"{NOW + t:.9f}".replace(".", "_"),
    "count and time": lambda t: f"{round(t * 20)}_{NOW + t:.3f}",
    "date": lambda t: f"{NOON + timedelta(seconds=t):%Y-%m-%d_%H-%M-%S.%f}",
    "packed date": lambda t: f"{NOON + timedelta(seconds=t):%Y%m%d%H%M%S%f}"[:-3],
}
NEED_FPS = {
    "elapsed seconds": lambda t: round(t, 4),
    "elapsed milliseconds": lambda t: round(t * 1e3),
    "milliseconds with a fraction": lambda t: round(86_400 + t * 1e3, 2),
    "microseconds since starting up": lambda t: 912_345_678 + round(t * 1e6),
    "count after a point": lambda t: f"cam1.{round(t * 20)}",
    "count after a date": lambda t: f"20240131_120000_{round(t * 20)}",
}


def named(folder, stems):
    for number, stem in enumerate(stems):
        write_frames(folder, numbered_frames(1, first=number), f"{stem}.png")
    return folder


@pytest.mark.parametrize("jitter", [0, 0.004])
@pytest.mark.parametrize("naming", CLOCKS | NEED_FPS)
def test_frames_named_by_time_are_in_order_and_on_time(tmp_path, naming, jitter):
    times = np.arange(45) / 20 + np.r_[0, np.random.default_rng(0).random(44)] * jitter
    named(tmp_path, map((CLOCKS | NEED_FPS)[naming], times.tolist()))
    assert frame_numbers(read(tmp_path, 45)) == list(range(45))
    assert frame_numbers(read(tmp_path, 4, 1, 2, fps=20)) == [22, 27, 32, 37]
    if naming in CLOCKS:
        assert frame_numbers(read(tmp_path, 4, 1, 2)) == [22, 27, 32, 37]
    else:
        assert "'fps' column" in problem(tmp_path, start=1, end=2)


@pytest.mark.parametrize(
    "stems",
    [
        [f"{NOW + n // 20}.{n % 20 * 50_000_000}" for n in range(45)],
        [f"{NOW + n // 20}_{n % 20}" for n in range(45)],
        [f"{n // 20}.{n % 20}" for n in range(45)],
    ],
)
def test_two_whole_numbers_give_the_order_but_no_times(tmp_path, stems):
    assert frame_numbers(read(named(tmp_path, stems), 45)) == list(range(45))
    assert "several numbers" in problem(tmp_path, start=1, end=2, fps=20)


@pytest.mark.parametrize(("step", "expected"), [(5, [7, 10]), (30, [1, 1]), (2.5, [15, 21])])
def test_every_few_frames_keep_their_numbers(tmp_path, step, expected):
    named(tmp_path, [int(step * n) for n in range(30)])
    assert frame_numbers(read(tmp_path, 2, 1, 2, fps=30)) == expected


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ([3000 * n for n in range(9)], "neither frame numbers nor times"),
        ([0, 101, 199, 302], "neither frame numbers nor times"),
        (["rgb_1", "depth_2"], "differ in more than numbers"),
        ([f"cam{n % 2}_{NOW}{n}00" for n in range(6)], "the time goes back"),
        ([f"{NOW}_{n}" for n in (5, 123, 47)], "may be a fraction or not"),
    ],
)
def test_unclear_names_are_refused(tmp_path, stems, message):
    assert message in problem(named(tmp_path, stems), fps=30)


@pytest.mark.parametrize("name", [int, lambda n: NOW * 1000 + 100 * n])
def test_only_rows_that_meet_a_hole_are_refused(tmp_path, name):
    named(tmp_path, [name(n) for n in (*range(20), *range(35, 60))])
    for columns in ({}, {"fps": 10}, {"fps": 10, "start": 2.5, "end": 3}):
        assert f"lacks 15 frames between '{name(19)}.png'" in problem(tmp_path, **columns)
    assert frame_numbers(read(tmp_path, 1, 1.9, 2, fps=10)) == [19]
    assert frame_numbers(read(tmp_path, 1, 3.5, 3.6, fps=10)) == [20]


def test_a_few_missing_frames_are_pointed_out(tmp_path, capsys):
    assert not problem(named(tmp_path / "take", [0, 1, 2, 5, 6, 8, 9]))
    assert "missing from 'take': 3 in all" in capsys.readouterr().err


RAMP = np.tile(np.linspace(0, 1, 96), (32, 1))
MILLIMETRES = (500 + 1500 * RAMP).astype(np.uint16)
MEASUREMENTS = {
    "depth.png": MILLIMETRES,
    "depth-with-gaps.png": np.where(RAMP < 0.1, 0, np.where(RAMP > 0.9, 0xFFFF, MILLIMETRES)),
    "thermal.tif": MILLIMETRES + 29_000,
    "metres.tif": RAMP.astype(np.float32),
    "32-bit.tif": MILLIMETRES.astype(np.int32),
}


def encode(path, pixels, layout, stored, codec="ffv1", **tags):
    """One frame whose pixel values are kept, under these colour tags."""
    with av.open(str(path), "w") as container:
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=layout)
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
        stream.codec_context.pix_fmt = stored
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            if hasattr(frame, name):
                setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize("name", MEASUREMENTS)
@pytest.mark.parametrize("place", [0, 7])
def test_measurements_are_refused_wherever_they_are(tmp_path, name, place):
    write_frames(tmp_path, numbered_frames(12), "{}" + name[-4:])
    write_frames(tmp_path, [MEASUREMENTS[name]], "{}" + name[-4:], place)
    assert "as depth or thermal frames do" in problem(tmp_path)
    with pytest.raises(InputError, match="8 bits"), open_video(tmp_path, 1) as video:
        video.read([place])


@pytest.mark.parametrize("name", ["grey.mkv", "colour.mkv", "grey/0.png", "colour/0.png"])
def test_sixteen_bits_are_read_only_if_they_use_their_range(tmp_path, name):
    def write(values, folder):
        (path := tmp_path / folder / name).parent.mkdir(parents=True)
        colour, picture = "colour" in name, name.endswith("png")
        layout = "rgb48le" if colour else "gray16le"
        stored = layout[:-2] + "be" if picture else "gbrp16le" if colour else layout
        pixels = np.stack([values] * 3, -1) if colour else values
        encode(path, pixels, layout, stored, "png" if picture else "ffv1")
        return path.parent if picture else path

    assert "16-bit values from only" in problem(write(MILLIMETRES, "depth"))
    shown = read(write((RAMP * 0xFFFF).astype(np.uint16), "full"), 1)[0, ..., 0]
    assert np.abs(shown - RAMP * 255).max() <= 2


COLOURS = np.array([[0, 0, 0], [60, 60, 60], [128, 128, 128], [200, 40, 40], [40, 180, 90]])
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


def shown(path, signal, weights, size, bits=8, full=False, **tags):
    """Encode stripes of R'G'B' `signal` by the standards' formulae, and read each stripe back."""
    (red, blue), top, scale = weights, 2**bits - 1, 2 ** (bits - 8)
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = (signal[:, [2, 0]] - luma[:, None]) / [2 - 2 * blue, 2 - 2 * red]
    luma = luma * top if full else (16 + 219 * luma) * scale
    planes = np.c_[luma, 128 * scale + chroma * (top if full else 224 * scale)].round()
    stripes = planes[np.arange(size[1]) * len(signal) // size[1]].T[:, None]
    layout = "yuv444p" if bits == 8 else f"yuv444p{bits}le"
    frame = av.VideoFrame(size[1], size[0], layout)
    for plane, values in zip(frame.planes, stripes, strict=True):
        rows = np.frombuffer(plane, "u1" if bits == 8 else "<u2").reshape(size[0], -1)
        rows[:, : size[1]] = values
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=10)
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = layout
        for name, value in (tags | {"color_range": 1 + full}).items():
            setattr(stream.codec_context, name, value)
            if hasattr(frame, name):
                setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    with open_video(path) as video:
        return video.read([0], (4, 8 * len(signal)))[0, 2, 4::8].astype(int)


@pytest.mark.parametrize(("bits", "full"), [(8, False), (8, True), (10, False), (10, True)])
@pytest.mark.parametrize(
    ("weights", "size", "tags"),
    [
        (BT709, (720, 1280), {}),
        (BT709, (1280, 720), {}),
        (BT601, (480, 640), {}),
        (BT601, (640, 360), {}),
        (BT601, (720, 1280), {"colorspace": 6}),
        (BT709, (32, 80), {"colorspace": 1}),
        (BT2020, (32, 80), {"colorspace": 9}),
        (BT2020, (32, 80), {"color_primaries": 9}),
        (BT709, (32, 80), {"colorspace": 1, "color_trc": 9}),
    ],
)
def test_colours_follow_the_tags_or_else_the_size(tmp_path, weights, size, tags, bits, full):
    found = shown(tmp_path / "a.mkv", COLOURS / 255, weights, size, bits, full, **tags)
    assert np.abs(found - COLOURS).max() <= 3


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593], 1e-9)[:, None] / 1000
    scene = nits / 1000 * luminance ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(("transfer", "curve"), [(16, pq), (18, hlg)])
def test_hdr_shows_ordinary_colours_as_they_were_and_keeps_highlights(tmp_path, transfer, curve):
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = np.r_[203 * (COLOURS / 255) ** 2.4 @ np.transpose(to_2020), [[203] * 3, [900] * 3]]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    *colours, white, lamp = shown(tmp_path / "a.mkv", curve(nits), BT2020, (32, 112), 10, **tags)
    assert np.abs(colours - COLOURS).max() <= 5
    assert 245 <= white.min() <= white.max() < lamp.min()


@pytest.mark.parametrize(("code", "name"), [(8, "YCgCo"), (14, "ICtCp"), (12, "matrix 12")])
def test_a_colour_space_that_cannot_be_converted_is_named(tmp_path, code, name):
    path = encode(
        tmp_path / "a.mkv", np.zeros((3, 16, 16), "u1"), "yuv444p", "yuv444p", colorspace=code
    )
    assert f"a.mkv is in a colour space that cannot be converted to RGB ({name}" in problem(path)


@pytest.mark.parametrize("layout", ["gray10le", "gray12le", "yuv420p12le"])
def test_depth_packed_as_video_is_refused_but_dim_colour_is_not(tmp_path, layout):
    def write(name, shares, hue=0.5):
        frame, top = av.VideoFrame(96, 32, layout), 2 ** int(layout[-4:-2]) - 1
        for plane, values in zip(frame.planes, (shares, hue, 0.5), strict=False):
            rows = np.frombuffer(plane, "<u2").reshape(plane.height, -1)
            rows[:, : plane.width] = values * top
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream("ffv1", rate=10, width=96, height=32, pix_fmt=layout)
            container.mux([*stream.encode(frame), *stream.encode()])
        return tmp_path / name

    near = 0.07 + 0.09 * RAMP  # About 35 to 85 cm, on LeRobot's scale.
    assert f"{layout[-4:-2]}-bit values from only" in problem(write("depth.mkv", near))
    assert not problem(write("grey.mkv", RAMP))
    if "yuv" in layout:
        assert not problem(write("dim.mkv", near, 0.45 + 0.1 * RAMP[0, ::2]))


def recording(kind, frames, start=0, codec="libx264", sar="1", **options):
    """The bytes of a file at 10 frames a second, whose clock begins at `start` seconds."""
    with av.open(data := io.BytesIO(), "w", format=kind, options=options) as container:
        coding = {"g": "5"} | ({"x264-params": f"sar={sar}/1"} if codec == "libx264" else {})
        height, width = frames[0].shape[:2]
        rate = 10 if codec == "libx264" else 25
        stream = container.add_stream(codec, rate, coding, width=width, height=height)
        for number, pixels in enumerate(frames, rate * start):
            frame = av.VideoFrame.from_ndarray(pixels.copy(), format="rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return data.getvalue()


@pytest.mark.parametrize(
    ("kind", "parts", "message"),
    [
        ("mpegts", [(30, 0), (20, 0)], "jumps by -3.0 s"),
        ("mpegts", [(20, 0), (90, 0)], "jumps by -2.0 s"),
        ("mpegts", [(30, 0), (10, 0), (30, 4)], "jumps by -3.0 s"),
        ("mpegts", [(30, 500), (20, 0)], "joined end to end"),
        ("mpegts", [(30, 0), (20, 500)], "joined end to end"),
        ("mpeg", [(50, 0), (75, 0)], "joined end to end"),
        ("matroska", [(30, 0), (50, 0)], "jumps by -3.0 s"),
    ],
)
def test_joined_recordings_are_refused(tmp_path, kind, parts, message):
    codec = "mpeg2video" if kind == "mpeg" else "libx264"
    (path := tmp_path / "joined").write_bytes(
        b"".join(recording(kind, numbered_frames(count), start, codec) for count, start in parts)
    )
    assert message in problem(path)
    with pytest.raises(InputError, match="joined"):
        open_video(path)


def test_a_recording_that_goes_on_in_another_stream_is_refused(tmp_path):
    parts = [recording("mpegts", numbered_frames(30), mpegts_start_pid=n) for n in ("256", "400")]
    (path := tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert "goes on in a second video stream" in problem(path)


def test_pieces_of_one_recording_may_be_joined(tmp_path):
    parts = [recording("mpegts", numbered_frames(30, first=10 * s), s) for s in (1, 4)]
    (path := tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert frame_numbers(read(path, 60)) == list(range(10, 70))


def square(height, width, stretch=1):
    """A picture with a white square, half as high as its shorter side, in its middle."""
    down, across = np.ogrid[:height, :width]
    half = min(height, width * stretch) / 4
    inside = (abs(down + 0.5 - height / 2) < half) & (
        abs(across + 0.5 - width / 2) * stretch < half
    )
    return np.repeat(inside[..., None] * np.uint8(255), 3, 2)


@pytest.mark.parametrize(
    ("name", "later", "side"),
    [
        ("a.ts", (128, 192), 32),
        ("a.ts", (96, 64), 21),
        ("a.ts", (32, 192), 8),
        ("a.ts", (64, 96, 2), 16),
        ("a.ts", (64, 48, 2), 32),
        ("folder", (96, 64), 21),
        ("folder", (128, 192), 32),
    ],
)
def test_a_square_stays_square_when_the_picture_changes_shape(tmp_path, name, later, side):
    before, after, path = [square(64, 96)] * 10, [square(*later)] * 10, tmp_path / name
    if name == "folder":
        write_frames(path, before + after)
    else:
        sar = later[2] if len(later) > 2 else 1
        path.write_bytes(recording("mpegts", before, 1) + recording("mpegts", after, 2, sar=sar))
    with open_video(path, 10) as video:
        for times in (np.arange(20) / 10, [1.7], [0.2]):
            for time, bright in zip(times, video.read(times)[..., 0] > 127, strict=True):
                found = bright.any(1).sum(), bright.any(0).sum()
                assert found == pytest.approx([32 if time < 1 else side] * 2, abs=1), time
                assert bright[32, 48]


def cropped(path, picture, top, bottom, left, right, **options):
    """A video whose container's header cuts off these borders."""
    height, width = picture.shape[:2]
    data = bytearray(write_video(path, [picture] * 2, crf=1, **options).read_bytes())
    if path.suffix == ".mkv":  # The track's tags, which are not needed, make room for the crop.
        crop = b"".join(
            bytes([0x54, code, 0x81, value])
            for code, value in zip(b"\xbb\xaa\xcc\xdd", (top, bottom, left, right), strict=True)
        )
        track = data.index(b"\xae\x01\0\0\0\0\0\0")
        sizes = data.index(bytes([0xB0, 0x81, width, 0xBA, 0x81, height]))
        spare = data.index(b"\x73\xc5\x88", track)  # The track's id, then its flags and language.
        codec = data.index(b"\x86\x8fV_MPEG4", spare)
        data[sizes - 1] += len(crop)
        data[sizes:sizes] = crop
        void = codec - spare - len(crop) - 2
        data[spare:codec] = bytes([0xEC, 0x80 + void]) + bytes(void)
    else:
        kept = width - left - right, 1, height - top - bottom, 1
        crop = struct.pack(">I4s8i", 40, b"clap", *kept, left - right, 2, top - bottom, 2)
        at = data.rindex(b"moov")
        for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
            at = data.index(box, at)
            struct.pack_into(">I", data, at - 4, int.from_bytes(data[at - 4 : at], "big") + 40)
        at = data.index(b"avcC", at) - 4
        data[at:at] = crop
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("name", "turn"), [("a.mov", None), ("a.mp4", 90), ("a.mkv", None)])
def test_a_crop_in_the_header_is_applied(tmp_path, name, turn):
    picture = np.zeros((64, 96, 3), np.uint8)
    picture[4:48, 24:88] = 120
    picture[4:26, 24:56] = 240
    path = cropped(tmp_path / name, picture, 4, 16, 24, 8, rotation=turn)
    expected = np.rot90(picture[4:48, 24:88], (turn or 0) // 90).astype(int)
    assert np.abs(read(path, 1)[0] - expected).max() <= 8
    with open_video(path) as video:
        half = expected[::2, ::2]
        assert np.abs(video.read([0], half.shape[:2])[0] - half).mean() < 4


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize("name", ["a.mp4", "frames/0.png", "frames/2.png", "a.json", "all.csv"])
def test_a_git_lfs_pointer_is_named(tmp_path, command, name):
    write_video(tmp_path / "a.mp4", numbered_frames(3))
    write_frames(tmp_path / "frames", numbered_frames(3))
    (tmp_path / "all.csv").write_text("video,view,boxes\na.mp4,a,a.json\nframes,b,\n")
    (tmp_path / name).write_text(POINTER)
    ok, output = command("check", tmp_path / "all.csv")
    assert not ok and f"{tmp_path / name} is a Git LFS pointer" in output
