"""The demo scene as video files, box files and manifests."""

from itertools import product
from pathlib import Path

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.files import PathLike, new_files, refuse_existing
from pov_prompts._utils.progress import track
from pov_prompts.data.boxes import Boxes, box_file_text
from pov_prompts.data.demo.cameras import FIXED_VIEWS, HEAD_VIEW, film, place_camera
from pov_prompts.data.demo.scene import NOUNS, VERBS, stage
from pov_prompts.data.manifest import Row, write_manifest

with naming_extras():
    import av
    from av.video.reformatter import VideoReformatter

FPS = 12


def write_demo(
    folder: PathLike,
    *,
    seed: int = 0,
    train_repeats: int = 10,
    test_repeats: int = 5,
    num_frames: int = 12,
    side: int = 64,
    overwrite: bool = False,
) -> None:
    """Write `train.csv`, `test.csv` and `clips/`, with every event filmed by all five cameras.

    Args:
        train_repeats: How often each of the 12 actions is performed for training.
        test_repeats: Likewise for testing. These are other performances.
        side: The frames' height and width, an even number.
    """
    if min(train_repeats, test_repeats, num_frames - 1, side - 15, seed + 1) < 1 or side % 2:
        raise InputError(
            "The demo needs at least 1 repeat and 2 frames, an even side of 16 or more, "
            "and a seed that is not negative."
        )
    folder = Path(folder).resolve()
    refuse_existing(folder / "train.csv", folder / "test.csv", overwrite=overwrite)
    train = _events(folder, "train", train_repeats)
    test = _events(folder, "test", test_repeats)
    stems = [row.video.stem for event in train + test for row in event]
    names = [stem + suffix for stem in stems for suffix in (".mp4", ".json")]

    with new_files(folder / "clips", names, overwrite=overwrite) as staging:
        for number, rows in enumerate(track(train + test, "filming")):
            rng = np.random.default_rng([seed, number])
            solids = stage(str(rows[0].verb), str(rows[0].noun), num_frames, rng)
            for row in rows:
                frames, corners = film(solids, place_camera(row.view, num_frames, rng), side)
                video = staging / row.video.name
                _encode(video, frames)
                boxes = Boxes(FPS, np.arange(num_frames), corners, (side, side))
                video.with_suffix(".json").write_text(box_file_text(boxes), encoding="utf-8")
    for name, events in (("test.csv", test), ("train.csv", train)):
        write_manifest(folder / name, (row for rows in events for row in rows), overwrite=overwrite)


def _events(folder: Path, split: str, repeats: int) -> list[list[Row]]:
    """The rows of each event."""

    def row(event: str, view: str, verb: str, noun: str) -> Row:
        video = folder / "clips" / f"{event}-{view}.mp4"
        boxes, extra = video.with_suffix(".json"), {"synthetic": "yes"}
        return Row(video, view, verb=verb, noun=noun, event=event, boxes=boxes, extra=extra)

    return [
        [row(f"{split}-{number:03d}", view, verb, noun) for view in (*FIXED_VIEWS, HEAD_VIEW)]
        for number, (_, verb, noun) in enumerate(product(range(repeats), VERBS, NOUNS))
    ]


def _encode(path: Path, frames: np.ndarray) -> None:
    converter = VideoReformatter()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", FPS, {"crf": "16", "preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        stream.thread_count = 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(converter.reformat(frame, format="yuv420p", threads=1)))
        container.mux(stream.encode())
