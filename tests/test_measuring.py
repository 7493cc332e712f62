"""Paired tests, credit, files of predictions, and making a run again, by the commands."""

import csv
import hashlib
import json
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from pov_prompts import InputError, paired_gain
from pov_prompts.data.manifest import read_manifest
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.report.tables import print_comparison
from pov_prompts.runs import evaluate as scoring
from pov_prompts.runs import predict
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from pov_prompts.training.runtime import Runtime
from tests.clips import write_csv
from tests.conftest import TINY, cli


def add_wrong_view(run, rows):
    """Give the run a view 'c' whose head swaps the two classes."""
    run.model.add_view("c")
    width = run.model.read(run.inputs(rows)[0][None], describe=True).descriptors.shape[1]
    head = ViewHead(torch.zeros(2, width), torch.zeros(2), torch.tensor(-1.0))
    run.model.view_prompts["c"].head = head
    return run


def test_two_runs_are_compared_by_a_paired_test(tiny_run, tiny_data, tmp_path):
    test = tiny_data / "test.csv"
    add_wrong_view(Run.load(tiny_run), read_manifest(test).rows).save(tmp_path)
    command = ["evaluate", tmp_path, test, "--against", tiny_run]
    scores = cli(*command, "--json").json
    a, c, expected = scores["views"]["a"], scores["views"]["c"], paired_gain([1] * 4, [0] * 4)
    assert (a["against"]["gain"]["top1"], a["against"]["gain"]["p_value"]) == (0, 1)
    gain = {"top1": -1, "interval": list(expected.interval), "p_value": expected.p_value}
    assert c["against"]["gain"] == c["before"]["gain"] == gain
    assert (c["trained"], c["before"]["baseline"]) == (["a linear head"], "joint prompt")
    assert (a["trained"], a["before"]["baseline"]) == (["prompt tokens"], "backbone alone")
    assert c["action"]["per_class"] == {name: {"clips": 2, "top1": 0} for name in ("close", "open")}
    table = cli(*command).out
    assert "other run" in table and "-100.0" in table and "Trained for c: a linear head." in table
    assert "nothing in a column 'person'" in cli(*command, "--group-by", "person", fails=True).err
    leaks = cli("evaluate", tmp_path, tiny_data / "train.csv", "--against", tiny_run).out
    assert "For the other run, 12 clips are the same" in leaks


def test_without_tokens_only_an_added_camera_runs_twice(tiny_run, tiny_data, monkeypatch):
    run, test, passes = Run.load(tiny_run), read_manifest(tiny_data / "test.csv"), []
    run.model.view_prompts = ViewPrompts(["a", "b"], {}, 0)

    def infer(model, clips, *others, real=predict.infer, **options):
        passes.append(len(clips) * (1 + options.get("unprompted", False)))
        return real(model, clips, *others, **options)

    monkeypatch.setattr(predict, "infer", infer)
    plain = scoring.evaluate(run, test, Runtime()).scores
    assert passes == [12] and "before" not in plain["all"]
    views = scoring.evaluate(add_wrong_view(run, test.rows), test, Runtime()).scores["views"]
    assert passes == [12, 12, 4] and "before" not in views["a"] and not views["a"]["trained"]
    unseen = plain["views"]["c"]["action"]["top1"]
    assert views["c"]["before"]["top1"] == views["c"]["unprompted"]["top1"] == unseen
    assert views["c"]["action"]["top1"] == 1 - unseen


def test_untrained_tokens_and_a_changed_backbone_get_no_before(tiny_run, tiny_data, tmp_path):
    test = tiny_data / "test.csv"
    run = Run.load(tiny_run)
    run.model.view_prompts = ViewPrompts(["a", "b"], run.model.view_prompts.widths)
    entry = scoring.evaluate(run, read_manifest(test), Runtime()).scores["views"]["a"]
    assert "before" not in entry and "unprompted" in entry and not entry["trained"]
    cli("adapt", tiny_run, test, "--view", "c", "--method", "tent", "--out", tmp_path)
    table = cli("evaluate", tmp_path, test).out
    assert "changed the backbone" in table and "before" not in table


def test_predictions_are_written_with_their_rows(tiny_run, tiny_data, tmp_path):
    rows = [
        {"video": row.video, "view": row.view, "label": label, "start": 0, "end": 0.5}
        | {"event": f"=event {row.line}", "person": "ann"}
        for row, label in zip(
            read_manifest(tiny_data / "test.csv").rows, ["open", ""], strict=False
        )
    ]
    manifest, out = write_csv(tmp_path / "m.csv", rows), tmp_path / "results" / "p.csv"
    results = cli("predict", tiny_run, manifest, "--out", out, "--json").json
    with out.open(newline="") as file:
        written = list(csv.DictReader(file))
    for given, cells, result in zip(rows, written, results, strict=True):
        assert (out.parent / cells["video"]).resolve() == given["video"]
        assert (cells["label"], cells["end"], cells["person"]) == (given["label"], "0.5", "ann")
        assert cells["event"] == "'" + given["event"] and result["event"] == given["event"]
        for suffix, guess in zip(("", "_2"), result["predictions"], strict=True):
            assert cells[f"prediction{suffix}"] == guess["label"]
            assert float(cells[f"probability{suffix}"]) == pytest.approx(
                guess["probability"], abs=1e-6
            )
    assert "already exists" in cli("predict", tiny_run, manifest, "--out", out, fails=True).err
    assert (
        "--timeline"
        in cli("predict", tiny_run, manifest, "--out", tmp_path / "p.vtt", fails=True).err
    )


def test_compare_shows_the_interval_where_seeds_agree(capsys):
    action = {"top1": 17 / 21, "top5": 1.0, "interval": [0.6, 0.92]}
    result = {"protocol": "p", "method": "m", "view": "v", "action": action}
    print_comparison([result | {"seed": seed, "leaks": [], "synthetic": False} for seed in (0, 1)])
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[2].split("|")]
    assert cells[3:] == ["81.0", "60-92", "81.0-81.0", "100.0"]


def test_a_run_is_made_again_from_its_settings(tiny_data, tmp_path):
    train, test = tiny_data / "train.csv", tiny_data / "test.csv"
    run, adapted, again = (tmp_path / name for name in ("run", "adapted", "again"))
    recipe = ["--views", "a,b", "--epochs", 1, "--seed", 3, "--no-starter"]
    cli("train", train, *TINY, *recipe, "--precision", "float32", "--out", run)
    adapting = ["adapt", run, test, "--view", "c"]
    options = ["--shots", 1, "--no-refine", "--window", 2, "--precision", "bfloat16"]
    cli(*adapting, *options, "--out", adapted)
    for command, original in ((["train", train], run), (adapting, adapted)):
        cli(*command, "--settings", adapted / "settings.json", "--out", again, "--overwrite")
        for file in original.iterdir():
            assert (again / file.name).read_bytes() == file.read_bytes(), file.name
    text = (adapted / "settings.json").read_text()
    record = json.loads(text)["adapting c"]["made_with"]
    digest = hashlib.sha256(test.read_bytes()).hexdigest()
    assert record["manifests"] == [{"name": "test.csv", "sha256": digest}]
    assert record["precision"] == "bfloat16" and str(tiny_data.parent) not in text
    assert torch.__version__.startswith(record["versions"]["torch"])


def test_each_added_camera_has_its_own_settings(tmp_path):
    file = tmp_path / "settings.json"
    file.write_text(json.dumps({"adapting c": {"seed": 1}, "adapting d": {"made_with": []}}))
    assert AdaptSettings.load(str(file), {}, "C").seed == 1
    for view, message in (("e", "not for 'e'"), ("d", "damaged")):
        with pytest.raises(InputError, match=message):
            AdaptSettings.recorded_options(str(file), view)


def test_version():
    assert cli("--version").out == f"pov-prompts {metadata.version('pov-prompts')}\n"


def test_a_mistyped_path_is_reported_before_torch_is_imported(tmp_path):
    (tmp_path / "here").touch()
    script = """
import sys
from pov_prompts.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stop:
        assert "typo" in stop.code and "does not exist" in stop.code, stop.code
    assert "torch" not in sys.modules, line
"""
    lines = [
        *("train typo.csv --out run", "train here --test typo.csv --out run", "check typo.csv"),
        *("evaluate typo here", "evaluate here typo.csv", "evaluate here here --against typo"),
        *("predict here here typo.mp4", "adapt here a=here b=typo.mp4 --view b --out run"),
        *("steps typo.npy", "temporal train typo.csv --out model", "sync here typo.mp4"),
    ]
    subprocess.run([sys.executable, "-c", script, *lines], check=True, cwd=tmp_path)
