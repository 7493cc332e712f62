"""Work that starts from video files, beside the same work written plainly with PyAV."""

import copy
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from measuring import Measured, Row, by_function, by_operator, ratio_row, seconds, speed_up
from models import MAIN
from torch import Tensor
from torch.nn.functional import cross_entropy

from pov_prompts import load_backbone, wrap_with_view_prompts
from pov_prompts.data import manifest
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.kernels import machine
from pov_prompts.runs.predict import predict
from pov_prompts.runs.rows import label_ids, readable_rows
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.devices import fastest_precision
from pov_prompts.training.loop import Schedule, fit
from pov_prompts.training.objectives import LearnActions
from pov_prompts.training.runtime import Runtime

FPS, SEGMENT, HD = 30, 2, (720, 1280)
FRAMES, SIDE = MAIN.frames, MAIN.side


def write_video(
    path: Path, size: tuple[int, int], keyframes: int, length: float, moving: float = 1
) -> Path:
    """Encode one group of pictures of a texture, and repeat it for `length` seconds.

    The texture pans in a share of the picture that is `moving`, and is still below that.
    """
    height, width = size
    texture = np.random.default_rng(0).integers(0, 256, (height // 12, width // 6, 3), np.uint8)
    wide = av.VideoFrame.from_ndarray(texture).reformat(2 * width, height).to_ndarray()
    short = path.with_name("group.mp4")
    with av.open(short, "w") as container:
        options = {"preset": "veryfast", "g": str(keyframes), "sc_threshold": "0"}
        stream = container.add_stream("libx264", FPS, options)
        codec = stream.codec_context
        codec.height, codec.width, codec.thread_type = height, width, "FRAME"  # As ffmpeg does.
        for index in range(keyframes):
            pixels, rows = wide[:, :width].copy(), slice(round(moving * height))
            pixels[rows] = wide[rows, 3 * index % width :][:, :width]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    with av.open(short) as source, av.open(path, "w") as container:
        original = source.streams.video[0]
        stream = container.add_stream_from_template(original)
        for repeat in range(round(length * FPS / keyframes)):
            source.seek(0)
            for packet in source.demux():
                if packet.size:
                    packet.pts += repeat * original.duration
                    packet.dts += repeat * original.duration
                    packet.stream = stream
                    container.mux(packet)
    return path


def write_clips(
    folder: Path, size: tuple[int, int], count: int, moving: float = 1
) -> manifest.Manifest:
    first = write_video(folder / "clip.mp4", size, SEGMENT * FPS, SEGMENT, moving)
    paths = (Path(shutil.copy(first, folder / f"clip{n}.mp4")) for n in range(count))
    rows = [manifest.Row(path, view="front", label="ab"[n % 2]) for n, path in enumerate(paths)]
    return manifest.Manifest(folder / "clips.csv", rows)


def plain_clip(row: manifest.Row, count: int = FRAMES, side: int = SIDE, *, seek: bool) -> Tensor:
    """Decode from the start, or seek for each frame. Only the wanted frames are scaled."""
    frames = []
    with av.open(row.video) as container:
        stream = container.streams.video[0]
        decoded = container.decode(stream)
        for part in range(count):
            moment = (row.start or 0) + (part + 0.5) * SEGMENT / count
            if seek:
                container.seek(int(moment / stream.time_base), stream=stream)
                decoded = container.decode(stream)
            frame = next(f for f in decoded if f.time + 1 / FPS > moment)
            frames.append(frame.reformat(side, side, "rgb24").to_ndarray())
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def decoding(folder: Path, keyframes: int) -> Measured:
    """Segments at random places in the second half of the video, with the clip cache off."""
    path = write_video(folder / "long.mp4", HD, keyframes, 1800)
    # Clear of the moments when frames change.
    starts = np.random.default_rng(0).integers(900 * FPS, 1790 * FPS, 10) / FPS + 0.01
    rows = [manifest.Row(path, start=start, end=start + SEGMENT) for start in starts]

    def ours() -> list[Tensor]:
        return [item["clip"] for item in ClipDataset(rows, FRAMES, (SIDE, SIDE), cache_bytes=0)]

    def plain() -> list[Tensor]:
        return [plain_clip(row, seek=True) for row in rows]

    # PyAV takes this untagged HD file for BT.601, so colours differ, but less than frames do.
    found, later = ours()[-1].float(), replace(rows[-1], start=rows[-1].start + 1 / FPS)
    same, other = ((found - plain_clip(row, seek=True)).norm() for row in (rows[-1], later))
    assert same < other
    return speed_up(plain, ours), partial(by_function, ours)


def stock_and_run(
    device: torch.device,
) -> tuple[Callable[[Iterable], Tensor], torch.nn.Module, Run]:
    """A function from rows to the stock host's logits, that host, and a run on a copy of it."""
    shape = {"num_frames": FRAMES, "size": SIDE, "num_classes": 2}
    stock, preprocessing = load_backbone(MAIN.backbone, **shape, pretrained=False)
    options = {"classes": ["a", "b"], "preprocessing": preprocessing}
    run = Run(wrap_with_view_prompts(copy.deepcopy(stock.to(device)), ["front"], **options))

    def logits(rows: Iterable[manifest.Row]) -> Tensor:
        clips = torch.stack([plain_clip(row, seek=False) for row in rows])
        return stock(preprocessing(clips.to(device)))

    return logits, stock, run


def epoch(folder: Path, device: torch.device) -> Measured:
    """Stage 1's first epoch, which also fills the clip cache. Each side runs once, cold."""
    settings = TrainSettings(stage="all", epochs=1, batch_size=16)
    source = write_clips(folder, HD, settings.batch_size * (1 if device.type == "cpu" else 16))
    logits, stock, run = stock_and_run(device)

    def plain() -> None:
        optimizer = torch.optim.AdamW(stock.train().parameters())
        for first in range(0, len(source.rows), settings.batch_size):
            rows = source.rows[first : first + settings.batch_size]
            labels = torch.tensor([run.classes.index(row.label) for row in rows], device=device)
            cross_entropy(logits(rows), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    def ours() -> None:
        labels = label_ids(source.rows, run.classes)
        objective = LearnActions(run.model, labels, settings.label_smoothing, True)
        clips = run.clips(source.rows, augmentation=run.augmentation(settings))
        fit(objective, clips, Schedule(1, 16, 2e-4), Runtime(device=device))

    return seconds(plain) / seconds(ours), partial(by_operator, ours)


def predicting(folder: Path, device: torch.device, *, int8: bool) -> Measured:
    source = write_clips(folder, (256, 340), 32 if device.type == "cpu" else 320)
    logits, stock, run = stock_and_run(device)
    stock.eval()

    @torch.no_grad()
    def plain() -> None:
        for first in range(0, len(source.rows), MAIN.batch):
            logits(source.rows[first : first + MAIN.batch]).softmax(1).cpu()

    def ours() -> None:
        predict(run, readable_rows(source), Runtime(device=device, int8=int8))

    return speed_up(plain, ours), partial(by_operator, ours)


def default_recipe(folder: Path, device: torch.device, **shortcuts: bool) -> Measured:
    """The plain loop classifies the mean of the frames' class tokens, so it pools no descriptor."""
    from transformers import Dinov2Config, Dinov2Model

    moving = 1 / 3 if shortcuts.get("skip_still") else 1
    source = write_clips(folder, (256, 340), 32 if device.type == "cpu" else 640, moving)
    shape = {"size": 112, "num_classes": 2, "framewise": True, "pretrained": False}
    backbone, preprocessing = load_backbone("timm/vit_small_patch14_dinov2", **shape)
    options = {"num_tokens": 0, "classes": ["a", "b"], "preprocessing": preprocessing}
    run = Run(wrap_with_view_prompts(backbone.to(device), ["front"], **options))
    stock = (
        Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
        .to(device)
        .eval()
    )
    head, runtime = torch.nn.Linear(384, 2).to(device), Runtime(device=device)

    @torch.no_grad()
    def plain() -> None:
        for first in range(0, len(source.rows), MAIN.batch):
            rows = source.rows[first : first + MAIN.batch]
            clips = torch.stack([plain_clip(row, 8, 112, seek=False) for row in rows])
            frames = preprocessing(clips.to(device)).transpose(1, 2).flatten(0, 1)
            with runtime.autocast():
                head(stock(frames).pooler_output.unflatten(0, (-1, 8)).mean(1)).softmax(1).cpu()

    def ours() -> None:
        predict(run, readable_rows(source), Runtime(device=device, **shortcuts))

    return speed_up(plain, ours), partial(by_operator, ours)


def rows(folder: Path, device: torch.device) -> list[Row]:
    loop, seeking = "a plain float32 loop", "PyAV, a seek for each frame"
    vnni = bool({"avx512_vnni", "avx_vnni"} & machine.FEATURES)
    half = fastest_precision(device) != "float32"
    train, decode = partial(epoch, folder, device), partial(decoding, folder)
    exact, rough = (partial(predicting, folder, device, int8=int8) for int8 in (False, True))
    dino = partial(default_recipe, folder, device)
    dino_int8, still = partial(dino, int8=True), partial(dino, skip_still=True)
    same = "a plain loop, same precision"
    found = [
        ratio_row("default", "`predict` with the default DINOv2-small", same, 2, dino),
        ratio_row("default-int8", "The same, with `--int8`", "that loop", 2, dino_int8),
        ratio_row("default-still", "The same, with `--skip-still`", "that loop", 2, still),
        ratio_row("default-still-int8", "With both", "that loop", 2, partial(still, int8=True)),
        ratio_row("epoch", "An epoch of `train` on 720p files", loop, 5 if half else 1.5, train),
        ratio_row("predict", "`predict` on many clips", loop, 1.4, exact),
        ratio_row("predict-int8", "The same, with `--int8`", loop, 4 if vnni else 2, rough),
        ratio_row("decode", "4 frames deep in a 30-minute video", seeking, 2, partial(decode, 250)),
        ratio_row("decode-dense", "The same, a keyframe a second", seeking, 2, partial(decode, 30)),
    ]
    return [row for row in found if device.type == "cpu" or "int8" not in row.name]
