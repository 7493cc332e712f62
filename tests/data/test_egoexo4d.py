import json
import shutil

from tests.clips import write_csv


def take(uid, glasses):
    def stream(name):
        return {"relative_path": name and f"frame_aligned_videos/{name}.mp4"}

    videos = {
        glasses: {"et": stream("eyes"), "rgb": stream(f"{glasses}_214-1")},
        "cam01": {"0": stream("cam01")},
        "cam02": {"0": stream(None)},
        "gp05": {"0": stream("gp05")},
        "collage": {"0": stream("preview")},
    }
    cameras = [{"cam_id": name, "is_ego": name in (glasses, "gp05")} for name in videos]
    paths = {"root_dir": f"takes/{uid}", "frame_aligned_videos": videos}
    return {"take_uid": uid, "capture": {"cameras": cameras}, **paths}


def test_keysteps_with_the_head_camera_marked(imported, tmp_path):
    (tmp_path / "takes.json").write_text(json.dumps([take("a", "aria01"), take("b", "aria02")]))
    steps = {"a": [(1, 2, 7), (3, 3, 7)], "b": [(0.5, 4, 8), (4, 5, 9)], "unlisted": [(0, 1, 7)]}
    keys = ("start_time", "end_time", "step_unique_id")
    annotations = {
        uid: {"take_name": uid, "segments": [dict(zip(keys, s, strict=True)) for s in segments]}
        for uid, segments in steps.items()
    }
    vocabulary = {"7": "Stir", "8": "Wash hands", "9": "wash hands"}
    source = tmp_path / "keystep_val.json"
    source.write_text(json.dumps({"annotations": annotations, "vocabulary": vocabulary}))
    small = tmp_path / "takes/b/frame_aligned_videos/downscaled/448/aria02_214-1.mp4"
    small.parent.mkdir(parents=True)
    small.touch()

    manifest = imported("egoexo4d", source)
    heads = manifest.select("head").rows
    assert manifest.views == ["head", "cam01", "head-gopro"]
    assert [row.extra["is_ego"] for row in manifest.rows] == ["yes", "no", "yes"] * 3
    assert [(row.video, row.label, row.start, row.end) for row in heads] == [
        (tmp_path / "takes/a/frame_aligned_videos/aria01_214-1.mp4", "Stir", 1, 2),
        (small, "Wash hands (8)", 0.5, 4),
        (small, "wash hands (9)", 4, 5),
    ]
    assert len({row.moment for row in manifest.rows}) == 3

    (tmp_path / "keystep_benchmark").mkdir()
    write_csv(tmp_path / "keystep_benchmark/label_mapping.csv", [{"step_unique_id": 7}])
    assert {row.label for row in imported("egoexo4d", source, "--benchmark").rows} == {"Stir"}


def test_the_documentation_samples(imported, command, real_data, tmp_path):
    folder = real_data / "annotations/egoexo4d"
    arguments = ("--root", folder, "--out", tmp_path / "a.csv")
    for name, message in (
        ("keystep_train.json", "no videos for 1 takes: 'georgiatech_covid_07_6'"),
        ("keystep_benchmark/keystep_segment_train.json", "not laid out as Ego-Exo4D's keystep_"),
    ):
        ok, output = command("import", "egoexo4d", folder / "annotations" / name, *arguments)
        assert not ok and message in output

    # The samples are of two different takes, so one is given the other's id.
    source = shutil.copy(folder / "annotations/keystep_train.json", tmp_path)
    (listed,) = json.loads((folder / "takes.json").read_text())
    listed["take_uid"] = "77cd56fc-6b68-4c7f-814b-81545484dd2d"
    (tmp_path / "takes.json").write_text(json.dumps([listed]))
    manifest = imported("egoexo4d", source)
    assert manifest.views == ["head", "cam01", "cam02", "cam03", "cam04"]
    assert [(row.label, row.start, row.end) for row in manifest.select("head").rows] == [
        ("Unbox package", 0.85598, 33.20377),
        ("Read the instructions", 33.204, 56.61153),
    ]
