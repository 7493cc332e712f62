"""Uncut recordings for tests: a spot that moves in fits and starts, and sounds in a room."""

import av
import numpy as np

from tests.clips import action_frames, write_video

LONGEST = 400
FINE = np.arange(0, LONGEST, 0.01)


def wobble(seed, seconds):
    """A smooth random curve over `FINE`, with unit deviation."""
    kernel = np.hanning(round(seconds * 100))
    curve = np.convolve(np.random.default_rng(seed).normal(size=len(FINE)), kernel, "same")
    return curve / curve.std()


def film(path, seconds, *, start=0.0, fps=10, camera=0, scene=0, drift=0.0, script=(), sound=None):
    """Record a scene from `start` on its clock.

    Each camera sees the spot at its own angle. `script` is a list of (seconds, action), where the
    action is a colour that `tiny_run` knows (0 is open, 1 is close), or None for a pause.
    """
    times = start + np.arange(round(seconds * fps)) / fps * (1 + drift)
    script = script or [(LONGEST, 0)]
    ends, actions = np.cumsum([part[0] for part in script]), [part[1] for part in script]
    moving = np.array([action is not None for action in actions] + [True])
    speed = 1.5 * np.exp(0.7 * wobble(scene, 0.5)) * moving[ends.searchsorted(FINE, "right")]
    angles = np.interp(times, FINE, speed.cumsum() * 0.01) + camera
    y, x = np.mgrid[:32, :32] - 16
    frames, action = [], 0
    for angle, part in zip(angles, ends.searchsorted(times, "right"), strict=True):
        action = action if actions[part] is None else actions[part]
        spot = np.exp(-((x - 9 * np.cos(angle)) ** 2 + (y - 8 * np.sin(angle)) ** 2) / 12)
        frames.append(action_frames(action, camera, count=1)[0] + 50 * spot[..., None])
    frames = np.array(frames).clip(0, 255).astype(np.uint8)
    if sound is None:
        return write_video(path, frames, fps, preset="ultrafast")
    return write_with_sound(path, frames, fps, sound)


def heard(seconds, *, start=0.0, rate=16_000, room=0, microphone=0, drift=0.0, knocks=2.0):
    """Knocks of random pitch, so many a second, with a microphone's own noise and echo."""
    rng, own = np.random.default_rng(room), np.random.default_rng([room, microphone, 1])
    times = start + np.arange(round(seconds * rate)) / rate * (1 + drift)
    samples = np.zeros(len(times))
    for when, pitch in rng.uniform((0, 200), (LONGEST, 3000), (round(knocks * LONGEST), 2)):
        span = slice(*times.searchsorted([when, when + 0.2]))
        since = times[span] - when
        samples[span] += np.sin(2 * np.pi * pitch * since) * np.exp(-since * 30)
    samples += 0.4 * np.roll(samples, own.integers(rate // 200, rate // 50))
    return (own.uniform(0.1, 0.3) * samples + own.normal(0, 0.02, len(times))).astype("f4"), rate


def write_with_sound(path, frames, fps, *sounds, picture_starts=0):
    """Each track is samples, `[T]` or `[T, channels]`, and their rate.

    The first picture comes `picture_starts` frames in.
    """
    codec = {".mp4": "aac", ".avi": "pcm_s16le"}.get(path.suffix, "flac")
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", fps, {"preset": "ultrafast"})
        video.codec_context.height, video.codec_context.width = frames.shape[1:3]
        blocks = []
        for samples, rate in sounds:
            layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples[0].size]
            block = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            block.sample_rate, block.pts = rate, 0
            blocks.append((container.add_stream(codec, rate, layout=layout), block))
        for number, pixels in enumerate(frames, picture_starts):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            container.mux(video.encode(frame))
        container.mux(video.encode())
        for audio, block in blocks:
            container.mux(audio.encode(block) + audio.encode())
    return path
