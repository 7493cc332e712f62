import json
import shutil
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


def publish(hub, root):
    commit = "a" * 40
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


@pytest.mark.parametrize("write", [write_format_2, write_format_3])
def test_the_hub_gives_only_the_videos_asked_for(imported, command, tmp_path, hub, write):
    publish(hub, root := write(tmp_path / "robot"))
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


def edit_info(root, features=(), **more):
    info = json.loads((root / "meta/info.json").read_text()) | more
    info["features"] |= dict(features)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_episodes(root, change):
    """Replace each entry in the list of episodes, of either format."""
    for path in root.glob("meta/episodes.jsonl"):
        entries = map(json.loads, path.read_text().splitlines())
        path.write_text("\n".join(json.dumps(change(entry)) for entry in entries))
    for path in root.glob("meta/episodes/*/*.parquet"):
        entries = pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()
        write_parquet(path, list(map(change, entries)))


def write_parquet(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pytest.importorskip("pyarrow").Table.from_pylist(entries)
    pytest.importorskip("pyarrow.parquet").write_table(table, path)


def with_frames(root, cells, tasks=None, names="__index_level_0__"):
    """Give each episode these `tasks` in the list, and a table with `cells(episode, frame)`."""
    for episode in range(4):
        frames = [
            {"episode_index": episode, "task_index": 0} | cells(episode, n) for n in range(10)
        ]
        write_parquet(root / f"data/chunk-000/file-00{episode}.parquet", frames)
    old = (root / "meta/episodes.jsonl").exists()
    place = "{episode_index:03d}" if old else "{file_index:03d}"
    edit_info(root, data_path=f"data/chunk-000/file-{place}.parquet")

    def change(entry):
        entry |= {"data/chunk_index": 0, "data/file_index": entry["episode_index"], "tasks": tasks}
        return {key: value for key, value in entry.items() if value is not None}

    edit_episodes(root, change)
    sentences = [{"task_index": 1, names: "lift"}, {"task_index": 0, names: "wipe"}]
    if old:
        lines = (json.dumps(entry | {"task": entry[names]}) for entry in sentences)
        (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    else:
        write_parquet(root / "meta/tasks.parquet", sentences)
    return root


def labels_and_frames(rows):
    """Each event's label, and the first and last frame that both its cameras show."""
    ends = [(frames[0], frames[-1]) for frames in shown(rows)]
    assert ends[::2] == ends[1::2] and len({row.moment for row in rows}) == len(rows) // 2
    return [(row.label, *pair) for row, pair in zip(rows[::2], ends[::2], strict=True)]


@pytest.mark.parametrize("names", ["task", "__index_level_0__"])
@pytest.mark.parametrize("write", [write_format_2, write_format_3])
def test_tasks_are_found_by_their_index(imported, command, tmp_path, write, names):
    root = with_frames(write(tmp_path / "robot"), lambda e, n: {"task_index": e % 2}, names=names)
    expected = [(("wipe", "lift")[e % 2], 10 * e, 10 * e + 9) for e in range(4)]
    assert labels_and_frames(imported("lerobot", root).rows) == expected
    (root / "data/chunk-000").rename(root / "data/chunk-001")  # The list now points elsewhere.
    assert labels_and_frames(imported("lerobot", root).rows) == expected
    shutil.rmtree(root / "data")
    ok, output = command("import", "lerobot", root, "--out", tmp_path / "a.csv")
    assert not ok and "keeps its labels in data/" in output


def test_the_hub_gives_only_the_tables_that_are_needed(imported, tmp_path, hub):
    publish(
        hub, with_frames(write_format_3(tmp_path / "robot"), lambda e, n: {"task_index": e % 2})
    )
    rows = imported("lerobot", "lab/robot", "--views", "top", "--episodes", 2).rows
    assert [row.label for row in rows] == ["wipe", "lift"]
    assert len(list((tmp_path / "hub-cache").rglob("data/*/*.parquet"))) == 2


def test_an_episode_is_cut_between_its_tasks(imported, tmp_path):
    root = write_format_3(tmp_path / "robot")
    with_frames(root, lambda e, n: {"task_index": int(n >= 3)}, ["lift", "wipe"])
    found = labels_and_frames(imported("lerobot", root).rows)
    assert found[-2:] == [("wipe", 30, 32), ("lift", 33, 39)] and len(found) == 8


def by_index(root):
    steps = [0, 0, 0, 1, 1, 1, 1, 0, 0, 0]
    write_parquet(root / "meta/subtasks.parquet", [{"subtask": "reach"}, {"subtask": "grasp"}])
    with_frames(root, lambda e, n: {"subtask_index": -1 if e == 1 else steps[n]}, ["wipe"])


def by_language(root):
    timed = [("subtask", 0.70000005, "reach"), ("plan", 0.1, "1. reach"), ("subtask", 0.0, "reach")]
    timed += [("subtask", 0.25, "grasp")]
    rows = [dict(zip(("style", "timestamp", "content"), row, strict=True)) for row in timed]
    with_frames(root, lambda e, n: {"language_persistent": [] if e == 1 else rows}, ["wipe"])
    edit_info(root, {"language_persistent": {"dtype": "language"}})


def by_stage(root):
    cells = {"names": ["reach", "grasp", "reach"], "start_times": [0, 0.3, 0.7]}
    cells = {f"dense_subtask_{k}": v for k, v in (cells | {"end_times": [0.3, 0.7, 2]}).items()}
    rest = {"tasks": ["wipe"], "sparse_subtask_names": ["task"]}
    edit_episodes(root, lambda entry: entry | rest | ({} if entry["episode_index"] == 1 else cells))


@pytest.mark.parametrize("annotate", [by_index, by_language, by_stage])
def test_subtasks_become_rows(imported, command, tmp_path, annotate):
    annotate(root := write_format_3(tmp_path / "robot"))
    manifest, steps = imported("lerobot", root), [("reach", 0, 2), ("grasp", 3, 6), ("reach", 7, 9)]
    expected = [(label, 10 * e + a, 10 * e + b) for e in (0, 2, 3) for label, a, b in steps]
    assert labels_and_frames(manifest.rows) == [*expected[:3], (None, 10, 19), *expected[3:]]
    assert {row.extra["task"] for row in manifest.rows} == {"wipe"}
    assert len({row.recording for row in manifest.rows}) == 4
    assert command("check", manifest.path)[0]
    whole = imported("lerobot", root, "--no-subtasks").rows
    assert labels_and_frames(whole) == [("wipe", 10 * e, 10 * e + 9) for e in range(4)]


def test_the_validity_mark_is_no_part_of_a_label(imported, tmp_path):
    root = write_format_2(tmp_path / "robot")
    edit_episodes(root, lambda entry: entry | {"tasks": [*entry["tasks"][:1], "valid"]})
    labels = [row.label for row in imported("lerobot", root).rows[::2]]
    assert labels == ["Pick up the pen", "Pick up the pen", None, "wipe"]


@pytest.mark.parametrize(
    "details", [{"info": {"is_depth_map": True}}, {"video_info": {"video.is_depth_map": True}}]
)
def test_depth_maps_are_left_out_unless_asked_for(imported, tmp_path, details):
    edit_info(root := write_format_2(tmp_path / "robot"), {WRIST: {"dtype": "video"} | details})
    assert imported("lerobot", root).views == ["top"]
    assert imported("lerobot", root, "--views", "left.wrist").views == ["left.wrist"]


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"train": "0:4"}, [None] * 4),
        ({"train": "0:2", "test": "3:4"}, ["train", "train", "", "test"]),
        ({"train": "0:4", "val": "3:4"}, ["train", "train", "train", "val"]),
    ],
)
def test_several_splits_become_a_column(imported, tmp_path, splits, expected):
    rows = imported("lerobot", write_format_2(tmp_path / "robot", splits=splits)).rows
    assert [row.extra.get("split") for row in rows[::2]] == expected


def test_a_faulty_merge_is_found(imported, command, tmp_path):
    root = write_format_3(tmp_path / "one file")
    edit_episodes(root, lambda entry: entry | {f"videos/{WRIST}/file_index": 0})
    ok, output = command("check", imported("lerobot", root).path)
    assert not ok and "both claim the same frames" in output and "2 problems" in output

    edit_episodes(write_format_3(tmp_path / "length"), lambda entry: entry | {"length": 30})
    with_frames(write_format_3(tmp_path / "tasks"), lambda e, n: {}, ["lift", "pour"])
    with_frames(write_format_3(tmp_path / "twice"), lambda e, n: {"episode_index": 0})
    for name in ("length", "tasks", "twice"):
        ok, output = command("import", "lerobot", tmp_path / name, "--out", tmp_path / "a.csv")
        assert not ok and "contradicts itself" in output and "episode 0" in output


@pytest.mark.parametrize(
    "name", ["meta/info.json", "meta/tasks.*", "meta/episodes/*/*0.*", "data/*/*0.parquet"]
)
def test_a_git_lfs_pointer_is_named(command, tmp_path, name):
    (path,) = with_frames(write_format_3(tmp_path / "robot"), lambda e, n: {}).glob(name)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    ok, output = command("import", "lerobot", tmp_path / "robot", "--out", tmp_path / "a.csv")
    assert not ok and f"{path} is a Git LFS pointer" in output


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
