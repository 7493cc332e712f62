"""Files from strangers are refused quickly and clearly, under a cap on memory and time."""

import io
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pov_prompts import load_pretrained, temporal
from pov_prompts.training.temporal import new_model
from tests.conftest import cli
from tests.faults.forks import cap, error_of, forked
from tests.temporal.kitchen import TRAIN

ADAPTER, WEIGHTS = "adapter_model.safetensors", "temporal_model.safetensors"
CROWDED = {"views": ["a", "b", *map(str, range(4000))], "num_tokens": 1024}
COLOURED = "\x1b[31mred\x1b]0;title\x07\0\ud800"


def refusal(*command):
    error = forked(lambda: cap() or error_of(*command))
    assert isinstance(error, str) and len(error) < 1500, error
    return error


def merged(document, changes):
    nested = {k: merged(document[k], v) for k, v in changes.items() if isinstance(v, dict)}
    return document | changes | nested


def edit(path, changes):
    """Truncate a file, stretch it with a hole, replace it, or change some of its entries."""
    if isinstance(changes, int):
        os.truncate(path, changes)
    elif isinstance(changes, bytes):
        path.write_bytes(changes)
    elif path.suffix == ".json":
        path.write_text(json.dumps(merged(json.loads(path.read_text()), changes)))
    else:
        save_file({name: t.clone() for name, t in load_file(path).items()} | changes, path)


def header(shape, size=4):
    """A safetensors file that claims a tensor of `shape`."""
    text = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def cases(*rows):
    return [pytest.param(*row, id=f"{row[0]}-{row[-1]}") for row in rows]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    cases(
        ("config.json", 100, "config.json"),
        ("config.json", 2**34, "over the limit"),
        ("config.json", b"[" * 10**5, "while decoding a JSON array"),
        ("config.json", {"format_version": 99}, "Upgrade"),
        ("config.json", CROWDED, "more prompts than"),
        ("config.json", CROWDED | {"ranks": {"a": -(9**9)}}, "ranks"),
        ("config.json", {"layers": [0] * 10**4}, "which this MViT is not"),
        ("config.json", {"host": COLOURED}, r"\x1b[31mred"),
        ("config.json", {"preprocessing": {"mean": [float("nan")] * 3}}, "must be finite"),
        ("config.json", {"preprocessing": {"size": [10**6, 10**6]}}, "sides of 1 to"),
        (
            "config.json",
            {"preprocessing": {"num_frames": 16, "size": [2048] * 2}},
            "524,288 tokens",
        ),
        ("config.json", {"base": {"architecture": "os/system"}}, "Unknown backbone"),
        ("config.json", {"base": {"weights": "/home/weights"}}, "not the name of a model"),
        ("config.json", {"base": {"subfolder": "../.."}}, "not a folder of a repository"),
        (ADAPTER, 500, "not a whole safetensors"),
        (ADAPTER, header([10**6, 10**6]), "not a whole safetensors"),
        (ADAPTER, header([0, 2**63], 0), ADAPTER),
        (ADAPTER, {"views.by_id.0.tokens.0": torch.ones(2).to(torch.float8_e4m3fn)}, "float8"),
        (
            ADAPTER,
            {"views.by_id.0.tokens.0": torch.tensor(1e300, dtype=torch.float64)},
            "not finite",
        ),
        (ADAPTER, {"backbone.head.1.weight": torch.ones(200_000, 1)}, "takes 1 features"),
        ("backbone.safetensors", 10_000, "not a whole safetensors"),
        ("footprint.json", {"clip": 5}, "see 'clip'"),
        ("footprint.json", 2**34, "over the limit"),
        ("settings.json", {"train": []}, "see 'train'"),
    ),
)
def test_a_run(tiny_run, tiny_data, tmp_path, name, changes, cause):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    edit(run / name, changes)
    assert cause in refusal("evaluate", run, tiny_data / "test.csv")
    (run / name).unlink()


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("timm/vit_giant_patch14_224", {}, "larger backbone than"),
        ("transformers/vivit", {"hidden_size": 3072, "num_hidden_layers": 40}, "larger backbone"),
        ("transformers/videomae", {"patch_size": 1, "image_size": 1024}, "table of positions"),
        ("transformers/vivit", {"hidden_act": "nope"}, "nope"),
        ("transformers/vivit", {"hidden_size": "x"}, "expected int"),
        ("transformers/vivit", {"num_attention_heads": 0}, "zero"),
    ],
)
def test_a_backbone(tiny_run, tiny_data, tmp_path, architecture, options, cause):
    for module in ("timm", "transformers.models.vivit.modeling_vivit"):
        pytest.importorskip(module)  # Once, and outside the cap.
    run = shutil.copytree(tiny_run, tmp_path / "run")
    edit(run / "config.json", {"base": {"architecture": architecture}})
    edit(run / "config.json", {"base": {"options": options}})
    assert cause in refusal("evaluate", run, tiny_data / "test.csv")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("temporal")
    temporal.save(new_model(TRAIN[:1], width=8, levels=1, dropout=0), folder)
    temporal.load(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    cases(
        ("temporal_config.json", 2**30, "over the limit"),
        ("temporal_config.json", {"model": {"width": 4096, "input_size": 10**9}}, "does not fit"),
        ("temporal_config.json", {"model": {"input_size": 10**30}}, "sound temporal model"),
        ("temporal_config.json", {"model": {"tasks": ["segmentation"] * 10**5}}, "named twice"),
        ("temporal_config.json", {"model": {"support": ["x"] * 10**5}}, "Unknown task"),
        ("temporal_config.json", {"model": {"reach": 2.5}}, "reach"),
        ("temporal_config.json", {"model": {"actions": [[1], [2], [3], [4]]}}, "actions"),
        ("temporal_config.json", {"model": {"module": "os"}}, "module"),
        (WEIGHTS, 500, "not a whole safetensors"),
        (WEIGHTS, {"spread": torch.tensor(torch.nan)}, "not finite"),
    ),
)
def test_a_temporal_model(model, tmp_path, name, changes, cause):
    folder = shutil.copytree(model, tmp_path / "model")
    np.save(tmp_path / "a.npy", TRAIN[0].features.values)
    edit(folder / name, changes)
    assert cause in refusal("temporal", "predict", folder, tmp_path / "a.npy", "--rate", 4)
    (folder / name).unlink()


def npy(shape):
    file = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, layout)
    return file.getvalue() + bytes(range(64))


def zipped(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("features.npy", member)
    return file.getvalue()


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


SOUND = zipped(npy((4, 4)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    cases(
        ("a.npy", npy((10**6, 10**6)), "cannot be read"),
        ("a.npy", npy((4, 4)).replace(b"}", b" "), "cannot be read"),
        ("a.npz", zipped(npy((10**6, 10**6))), "cannot be read"),
        ("a.npz", SOUND[:42] + b"\xff" * 8 + SOUND[50:], "cannot be read"),
        ("a.npz", npz(features=np.full((4, 2), 1e300)), "Row 0"),
        ("a.npz", npz(features=np.eye(3), times=[0, 1e-320, 2e-320]), "nanoseconds"),
        ("a.npz", npz(features=np.ones((4, 9000), "?"), times=[0, 1, 2, 3e5]), "too few"),
        ("a.npz", npz(features=np.eye(3), duration=1j), "cannot be read"),
        ("a.safetensors", header([10**6, 10**6]), "cannot be read"),
    ),
)
def test_features(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal("steps", tmp_path / name, "--rate", 4)


def test_a_strangers_names_never_reach_the_terminal_or_the_page_raw(tiny_run, tiny_data, tmp_path):
    model = load_pretrained(tiny_run)
    model.classes[0] = COLOURED
    model.save_pretrained(tmp_path)
    clip, page = tiny_data / "clips/test-0-0-0.mp4", tmp_path / "page.html"
    cli("report", tmp_path, tiny_data / "test.csv", "--views", "a", "--out", page)
    for text in (cli("predict", tmp_path, clip).out, page.read_text()):
        assert r"\x1b[31mred\x1b]0;title\x07\x00\ud800" in text and "\x1b" not in text
    predictions = cli("predict", tmp_path, clip, "--json").json[0]["predictions"]
    assert COLOURED in [prediction["label"] for prediction in predictions]
