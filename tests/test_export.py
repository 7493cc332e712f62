"""ONNX files, run by onnxruntime on inputs that the export never saw."""

import json

import onnxruntime
import pytest
import torch
from torch import nn

from pov_prompts import InputError, load_backbone, wrap_with_view_prompts
from pov_prompts.method.corrections import Alignment
from pov_prompts.model.export import export_onnx
from tests.hosts import assert_equal, wrapped
from tests.test_opaque import Then, first, give_head, make


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.tensor(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


def test_a_view_with_a_bottleneck_and_a_head(tmp_path):
    model, clips = wrapped("timm_vit", level="model")
    model.add_view("wrist", rank=2)
    nn.init.normal_(model.view_prompts["wrist"].bottleneck.up[0])
    model.view_prompts["wrist"].alignment = Alignment(torch.rand(32), torch.randn(32))
    expected = give_head(model, clips, "wrist")
    export_onnx(model.train(), tmp_path / "a.onnx", "wrist")
    assert model.training
    assert_equal(run(tmp_path / "a.onnx", clips=clips[:1]), expected[:1], 1e-3)


def test_a_frame_by_frame_model_takes_pixels(tmp_path):
    options = {"num_frames": 3, "size": 32, "pretrained": False, "framewise": True}
    backbone, preprocessing = load_backbone("timm/test_vit", **options)
    model = wrap_with_view_prompts(backbone, ["a"], classes=["x", "y"])
    pixels = torch.randint(256, (4, 3, 3, 32, 32)).byte()
    expected = give_head(model, preprocessing(pixels), "a")
    export_onnx(model, tmp_path / "a.onnx", "a")
    assert_equal(run(tmp_path / "a.onnx", clips=pixels), expected, 1e-3)
    notes = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(notes["classes"]) == ["x", "y"]


def test_an_mvit(tmp_path):
    backbone, preprocessing = load_backbone("mvit-tiny", num_frames=4, size=32, num_classes=3)
    model = wrap_with_view_prompts(backbone, ["a"])
    pixels = torch.randint(256, (1, 4, 3, 32, 32)).byte()
    export_onnx(model, tmp_path / "a.onnx", "a")
    assert_equal(run(tmp_path / "a.onnx", clips=pixels), model(preprocessing(pixels), "a"), 1e-3)


def test_an_opaque_model_in_half_precision_with_a_dict_of_inputs(tmp_path):
    backbone, inputs = make("policy")
    model = wrap_with_view_prompts(backbone, ["a"], num_tokens=0)
    expected = give_head(model, inputs, "a")
    with pytest.raises(InputError, match="example="):
        export_onnx(model, tmp_path / "a.onnx")
    export_onnx(model.half(), tmp_path / "a.onnx", "a", example=first(inputs))
    assert backbone.act.weight.dtype == torch.float16
    assert_equal(run(tmp_path / "a.onnx", **inputs).flatten(1), expected, 1e-2)
    assert onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()[0].shape[0] == "batch"


def test_a_file_that_gives_other_outputs_is_not_kept(tmp_path):
    model = wrap_with_view_prompts(Then(lambda x: x + torch.rand_like(x)), num_tokens=0)
    with pytest.raises(InputError, match="not kept"):
        export_onnx(model, tmp_path / "a.onnx", example=torch.zeros(1, 50))
    assert not any(tmp_path.iterdir())
