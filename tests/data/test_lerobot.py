import json
from urllib.parse import urlsplit

import pytest

from pov_prompts.data.checks import find_leaks, find_problems, footprint
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.splits import split_rows
from tests.clips import frame_numbers, numbered_frames, write_video
from tests.hub_server import Repository

TOP, WRIST = "observation.images.top", "observation.images.left.wrist"
TASKS = [["Pick up the pen"], ["pick up  the pen\n"], [""], ["wipe", "lift"]]


def write_info(root, version, video_path, **more):
    features = {TOP: {"dtype": "video"}, WRIST: {"dtype": "video"}, "action": {"dtype": "float32"}}
    info = {"codebase_version": version, "fps": 10, "chunks_size": 2, "video_path": video_path}
    (root / "meta").mkdir(parents=True, exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features} | more))


def write_format_2(root, **info):
    """Four episodes of a second. Episode e shows the numbers from 10 * e."""
    template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    write_info(root, **{"version": "v2.0", "video_path": template} | info)
    entries = [{"episode_index": e, "tasks": tasks, "length": 10} for e, tasks in enumerate(TASKS)]
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(e) + "\n" for e in entries))
    for episode, chunk in enumerate("0011"):
        for key in (TOP, WRIST):
            path = root / f"videos/chunk-00{chunk}/{key}/episode_00000{episode}.mp4"
            write_video(path, numbered_frames(10, first=10 * episode), 10)
    return root


def write_format_3(root):
    """The same episodes. One camera has them in one file, and the other in two."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    write_info(root, "v3.0", "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4")
    entries = [{"episode_index": e, "tasks": tasks} for e, tasks in enumerate(TASKS)]
    for key, per_file in ((TOP, 4), (WRIST, 3)):
        for episode, entry in enumerate(entries):
            file, place = divmod(episode, per_file)
            cells = {"chunk_index": 0, "file_index": file}
            cells |= {"from_timestamp": float(place), "to_timestamp": place + 1.0}
            entry |= {f"videos/{key}/{name}": value for name, value in cells.items()}
            if not place:
                frames = numbered_frames(10 * per_file, first=10 * episode)
                write_video(root / f"videos/{key}/chunk-000/file-00{file}.mp4", frames, 10)
    (folder := root / "meta/episodes/chunk-000").mkdir(parents=True)
    for file, part in enumerate((entries[:2], entries[2:])):
        parquet.write_table(arrow.Table.from_pylist(part), folder / f"file-00{file}.parquet")
    return root


def shown(rows):
    return [frame_numbers(item["clip"]) for item in ClipDataset(rows, 10, (32, 48))]


@pytest.mark.parametrize("write", [write_format_2, write_format_3])
def test_episodes_become_events_that_can_be_split(imported, tmp_path, write):
    manifest = imported("lerobot", write(tmp_path / "robot"))
    rows = manifest.rows
    assert manifest.views == ["top", "left.wrist"] and not find_problems(manifest)
    assert [row.label for row in rows[::2]] == [*["Pick up the pen"] * 2, None, "lift; wipe"]
    assert shown(rows) == [list(range(10 * e, 10 * e + 10)) for e in range(4) for _ in "tw"]
    assert [row.moment for row in rows[::2]] == [row.moment for row in rows[1::2]]
    kept, held = split_rows(rows, 0.5)
    assert len(held) == 4 and not find_leaks(footprint(kept), held)


@pytest.mark.parametrize("write", [write_format_2, write_format_3])
def test_the_hub_gives_only_the_videos_asked_for(imported, command, tmp_path, hub, write):
    root, commit = write(tmp_path / "robot"), "a" * 40
    files = {p.relative_to(root).as_posix(): p.read_bytes() for p in root.rglob("*") if p.is_file()}
    hub.repositories["lab/robot"] = Repository(True, {"main": commit}, {commit: files})

    class DataSets(hub.RequestHandlerClass):
        def do_GET(self):
            path = urlsplit(self.path).path
            if path.startswith("/api/datasets/lab/robot/tree/"):
                sizes = [{"path": name, "size": len(data)} for name, data in files.items()]
                return self.reply(200, [size | {"type": "file", "oid": "0"} for size in sizes])
            if path.startswith("/api/datasets/lab/robot"):
                siblings = [{"rfilename": name} for name in files]
                return self.reply(200, {"id": "lab/robot", "sha": commit, "siblings": siblings})
            self.path = self.path.removeprefix("/datasets") if "/datasets/" in path else "/"
            return super().do_GET()

        do_HEAD = do_GET

    hub.RequestHandlerClass = DataSets
    rows = imported("lerobot", "lab/robot", "--views", "left.wrist", "--episodes", 2).rows
    assert shown(rows) == [list(range(10)), list(range(10, 20))]
    assert set((tmp_path / "hub-cache").rglob("*.mp4")) == {row.video for row in rows}
    assert rows[0].moment == imported("lerobot", root).rows[0].moment
    ok, output = command("import", "lerobot", "lab/other", "--out", tmp_path / "other.csv")
    assert not ok and "Could not find the folder lab/other" in output


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"version": "v1.6"}, "Formats 2 and 3 are read"),
        ({"video_path": None, "features": {TOP: {"dtype": "image"}}}, "not stored as video"),
        ({"video_path": "../{video_key}.mp4"}, "leads out of"),
        ({"video_path": "{video_key.upper}.mp4"}, "'video_path' is"),
        ({"video_path": "{camera}.mp4"}, "it lacks 'camera'"),
        ({"fps": 0}, "info.json is not laid out as"),
    ],
)
def test_faults_are_named(command, tmp_path, info, message):
    source = write_format_2(tmp_path / "robot", **info)
    ok, output = command("import", "lerobot", source, "--out", tmp_path / "a.csv")
    assert not ok and message in output


def test_a_damaged_list_of_episodes_is_named(command, tmp_path):
    for write, name in ((write_format_2, "episodes.jsonl"), (write_format_3, "file-001.parquet")):
        (path,) = write(source := tmp_path / name).rglob(name)
        path.write_bytes(path.read_bytes()[:-20])
        ok, output = command("import", "lerobot", source, "--out", tmp_path / "a.csv")
        assert not ok and str(path) in output and "is not laid out as" in output


def test_real_data_sets(imported, real_data):
    manifest = imported("lerobot", real_data / "lerobot/v2")
    row = manifest.rows[7]
    assert len(manifest.rows) == 10 and not find_problems(manifest)
    assert (row.view, row.label, row.end) == ("cam1", "bimanual cloth manipulation", 12.15)
    assert row.video.match("chunk-000/observation.images.cam1/episode_000003.mp4")
    pytest.importorskip("pyarrow")
    manifest = imported("lerobot", real_data / "lerobot/v3")
    found = [(row.view, row.label, row.start, row.end) for row in manifest.rows]
    assert found == [(view, "pick up the pen", 0, 20) for view in ("top", "wrist")]
    assert not find_problems(manifest)
