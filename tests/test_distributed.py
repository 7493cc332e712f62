"""Real processes: two at once, and one that is killed."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from pov_prompts import load_pretrained
from pov_prompts.data.manifest import read_manifest, write_manifest
from tests.conftest import TINY, cli

ROOT = Path(__file__).parents[1]
TRAINING = [*TINY, "--batch-size", 5, "--epochs", 6, "--precision", "float32"]


def test_two_processes_give_the_scores_of_one(tiny_run, tiny_data, tmp_path):
    rows = read_manifest(tiny_data / "train.csv").rows
    write_manifest(tmp_path / "train.csv", rows)
    many = [replace(row, event=f"{row.event}-{copy}") for copy in range(8) for row in rows][:-1]
    write_manifest(tmp_path / "many.csv", many)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
    ]
    result = subprocess.run(
        [
            *launch,
            "--local-addr",
            "127.0.0.1",
            "-m",
            "tests.two_ranks",
            tmp_path,
            tiny_run,
            tmp_path,
        ],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr[-4000:]

    alone = cli("evaluate", tiny_run, tmp_path / "many.csv", "--json").json
    assert json.loads((tmp_path / "scores-0.json").read_text()) == alone and alone["scored"] == 143
    assert (tmp_path / "scores-1.json").read_text() == ""
    assert load_pretrained(tmp_path / "adapted").views == ["a", "b", "c"]
    cli("train", tmp_path / "train.csv", *TRAINING, "--out", tmp_path / "alone")
    two, one = (
        cli("evaluate", tmp_path / n, tiny_data / "test.csv", "--json").json
        for n in ("run", "alone")
    )
    assert two == one and one["all"]["action"]["top1"] == 1
    two, one = (json.loads((tmp_path / n / "metrics.json").read_text()) for n in ("run", "alone"))
    # Each process draws its own stochastic depth, so the losses are close and not equal.
    assert two["stage 1"]["losses"] == pytest.approx(one["stage 1"]["losses"], abs=0.1)


def test_a_killed_run_resumes_to_the_unbroken_result(tiny_data, tmp_path):
    command = ["train", tiny_data / "train.csv", *TRAINING, "--out"]
    with subprocess.Popen(
        [sys.executable, "-m", "pov_prompts", *map(str, command), tmp_path / "killed"]
    ) as job:
        while job.poll() is None and not any(tmp_path.glob("killed/.unfinished/*/*.safetensors")):
            time.sleep(0.01)
        job.kill()
    assert "Going on" in cli(*command, tmp_path / "killed").err
    cli(*command, tmp_path / "unbroken")
    for name in ("adapter_model.safetensors", "backbone.safetensors", "metrics.json"):
        assert (tmp_path / "killed" / name).read_bytes() == (
            tmp_path / "unbroken" / name
        ).read_bytes()
