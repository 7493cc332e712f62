"""The demo scene as video files, box files and manifests."""

from collections.abc import Collection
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
from pov_prompts.data.video.releases import ONE_THREAD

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
    adapt_repeats: int = 0,
    unfilmed: Collection[str] = (),
    num_frames: int = 12,
    side: int = 64,
    overwrite: bool = False,
) -> None:
    """Write `train.csv`, `test.csv` and `clips/`, with every event filmed by all five cameras.

    Args:
        train_repeats: How often each of the 12 actions is performed for training.
        test_repeats: Likewise for testing. These are other performances.
        adapt_repeats: Likewise for `adapt.csv`, which has no labels. With 0 it is not written.
        unfilmed: The actions to leave out of `adapt.csv`, such as `"lift block"`.
        side: The frames' height and width, an even number.
    """
    if (
        min(train_repeats, test_repeats, num_frames - 1, side - 15, seed + 1, adapt_repeats + 1) < 1
        or side % 2
    ):
        raise InputError(
            "The demo needs at least 1 repeat and 2 frames, an even side of 16 or more, "
            "and a seed that is not negative."
        )
    folder = Path(folder).resolve()
    repeats = {"train": train_repeats, "test": test_repeats, "adapt": adapt_repeats}
    splits = {split: _events(folder, split, count) for split, count in repeats.items() if count}
    if adapt_repeats:
        splits["adapt"] = [e for e in splits["adapt"] if f"{e[0].verb} {e[0].noun}" not in unfilmed]
    refuse_existing(*(folder / f"{split}.csv" for split in splits), overwrite=overwrite)
    events = [event for split in splits.values() for event in split]
    stems = [row.video.stem for event in events for row in event]
    names = [stem + suffix for stem in stems for suffix in (".mp4", ".json")]

    with new_files(folder / "clips", names, overwrite=overwrite) as staging:
        for number, rows in enumerate(track(events, "filming")):
            rng = np.random.default_rng([seed, number])
            solids = stage(str(rows[0].verb), str(rows[0].noun), num_frames, rng)
            for row in rows:
                frames, corners = film(solids, place_camera(row.view, num_frames, rng), side)
                video = staging / row.video.name
                _encode(video, frames)
                boxes = Boxes(FPS, np.arange(num_frames), corners, (side, side))
                video.with_suffix(".json").write_text(box_file_text(boxes), encoding="utf-8")
    for split in reversed(splits):
        rows = [r.unlabelled() if split == "adapt" else r for event in splits[split] for r in event]
        write_manifest(folder / f"{split}.csv", rows, overwrite=overwrite)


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
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.thread_count = 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(converter.reformat(frame, format="yuv420p", **ONE_THREAD)))
        container.mux(stream.encode())
