"""CPU time of the importers on made-up annotations, small and large.

    python benchmarks/importers.py 1000 100000

Each size is a number of rows. No video is opened, so none is made, but for `folders`' empty files.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
from pyarrow import parquet

from pov_prompts.data.importers.egoexo4d import read_egoexo4d
from pov_prompts.data.importers.folders import read_folders
from pov_prompts.data.importers.lerobot import read_lerobot
from pov_prompts.data.manifest import write_manifest

CAMERAS = ["front", "side", "top", "wrist"]
STEPS_PER_TAKE = 25


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lerobot(root, events, version, template):
    features = {camera: {"dtype": "video"} for camera in CAMERAS}
    info = {"codebase_version": version, "fps": 30, "chunks_size": 1000, "video_path": template}
    save(root / "meta/info.json", json.dumps(info | {"features": features}))
    return [{"episode_index": e, "tasks": [f"task {e % 50}"], "length": 300} for e in range(events)]


def lerobot_2(root, events):
    template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    episodes = lerobot(root, events, "v2.1", template)
    save(root / "meta/episodes.jsonl", "\n".join(map(json.dumps, episodes)))
    return lambda: read_lerobot(root)


def lerobot_3(root, events):
    template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    episodes = lerobot(root, events, "v3.0", template)
    for number, episode in enumerate(episodes):
        file, place = divmod(number, 50)
        cells = {"chunk_index": 0, "file_index": file}
        cells |= {"from_timestamp": 10.0 * place, "to_timestamp": 10.0 * place + 10}
        episode |= {f"videos/{c}/{name}": cell for c in CAMERAS for name, cell in cells.items()}
    (folder := root / "meta/episodes/chunk-000").mkdir(parents=True)
    parquet.write_table(pyarrow.Table.from_pylist(episodes), folder / "file-000.parquet")
    return lambda: read_lerobot(root)


def egoexo4d(root, events):
    uids = [f"take{number}" for number in range(events // STEPS_PER_TAKE)]
    videos = {camera: {"0": {"relative_path": f"{camera}.mp4"}} for camera in CAMERAS}
    shared = {"capture": {"cameras": []}, "frame_aligned_videos": videos}
    save(root / "takes.json", json.dumps([{"take_uid": u, "root_dir": u, **shared} for u in uids]))
    steps = range(STEPS_PER_TAKE)
    segments = [{"start_time": s, "end_time": s + 1, "step_unique_id": s} for s in steps]
    document = {
        "annotations": {uid: {"take_name": uid, "segments": segments} for uid in uids},
        "vocabulary": {step: f"step {step}" for step in steps},
    }
    save(root / "keystep.json", json.dumps(document))
    return lambda: read_egoexo4d(root / "keystep.json", root)


def folders(root, events):
    for event in range(events):
        for camera in CAMERAS:
            save(root / f"label{event % 50}/take_{event}_{camera}.mp4", "")
    return lambda: read_folders(root, "{label}/{event}_{view}.mp4")


if __name__ == "__main__":
    for make in (lerobot_2, lerobot_3, egoexo4d, folders):
        for size in map(int, sys.argv[1:]):
            with tempfile.TemporaryDirectory() as name:
                read = make(Path(name).resolve(), size // len(CAMERAS))
                started = time.process_time()
                write_manifest(Path(name, "manifest.csv"), rows := read())
                print(f"{make.__name__}: {len(rows):,} rows, {time.process_time() - started:.2f} s")
