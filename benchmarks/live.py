"""Print the speeds of docs/live.md: DINOv2-small at 112 x 112, in CPU time on one thread.

    python benchmarks/live.py [stream] [timeline] [--precision float32]

`timeline` also runs on releases that have no `Stream`, so that they can be compared.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch

import pov_prompts
from pov_prompts.data.manifest import Row
from pov_prompts.runs.run import Run
from pov_prompts.runs.timeline import predict_timelines
from pov_prompts.training.runtime import Runtime

FPS, WINDOW = 30, 2.0


def footage(seconds):
    """A texture that pans across 640 x 480 frames."""
    texture = np.random.default_rng(0).integers(0, 256, (12, 400, 3), np.uint8)
    texture = texture.repeat(40, 0).repeat(40, 1)
    return (texture[:, 3 * n : 3 * n + 640] for n in range(round(seconds * FPS)))


def stream(model, runtime):
    """Each window also runs whole, straight after the stream, so that both meet the same load."""
    for rate in (FPS, 5):
        live = pov_prompts.Stream(model, "a", rate, precision=runtime.precision)
        streamed, whole, count = 0.0, 0.0, 0
        for n, frame in enumerate(footage(2 * WINDOW + 4)):
            began = time.process_time()
            answer = live.push(frame, n / FPS)
            middle = time.process_time()
            if n < 2 * WINDOW * FPS:
                continue
            if answer:
                with torch.no_grad(), runtime.autocast():
                    model(model.preprocessing(answer.clip[None]), view="a")
                whole, count = whole + time.process_time() - middle, count + 1
            streamed += middle - began
        print(
            f"Stream at rate {rate}: {count / streamed:.1f} labels a second, and "
            f"{count / whole:.1f} with each window whole: {whole / streamed:.2f}x"
        )


def timeline(model, runtime, seconds=30):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        with av.open(str(path), "w") as container:
            video = container.add_stream("libx264", FPS, {"preset": "ultrafast"})
            video.codec_context.height, video.codec_context.width = 480, 640
            for frame in footage(seconds):
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame.copy(), "rgb24")))
            container.mux(video.encode())
        began = time.process_time()
        predict_timelines(Run(model), [Row(path, "a")], runtime)
        print(f"Timeline: {(time.process_time() - began) / seconds:.3f} s for each second of video")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurements", nargs="*", default=["stream", "timeline"])
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    torch.set_num_threads(1)
    runtime, classes = Runtime(options.precision, device="cpu"), list("abcdefghijkl")
    backbone, shape = pov_prompts.load_backbone(
        "facebook/dinov2-small", size=112, num_classes=len(classes), framewise=True
    )
    model = pov_prompts.wrap_with_view_prompts(
        backbone, ["a"], num_tokens=0, classes=classes, preprocessing=replace(shape, seconds=WINDOW)
    )
    print(f"On {runtime}")
    for name in options.measurements:
        {"stream": stream, "timeline": timeline}[name](model.eval(), runtime)


main()
