"""Eight-bit inference, against the same layers in float32."""

import pytest
import torch
from torch import nn

from pov_prompts.kernels.cpu import fast_kernels
from pov_prompts.kernels.int8 import has_int8, int8_layers
from tests.conftest import cli

needs_int8 = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="this CPU has no VNNI")


@needs_int8
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "change", [torch.clone, torch.abs, lambda x: -1 - x.abs(), torch.zeros_like]
)
def test_a_layer_is_close_to_float32(change, bias, half):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 256, bias), change(torch.randn(4, 64, 100).mT)
    layer.weight.data[0] = 0
    with torch.autocast("cpu", enabled=half), int8_layers(), fast_kernels(x):
        found = layer(x)
    assert found.dtype == (torch.bfloat16 if half else torch.float32)
    assert (found - layer(x)).norm() <= 0.02 * layer(x).norm()


@needs_int8
def test_converted_weights_do_not_outlive_the_block():
    layer, x = nn.Linear(64, 256, False), torch.randn(400, 64)
    with fast_kernels(x):
        with int8_layers():
            before = layer(x)
        layer.weight.data *= -1
        with int8_layers():
            torch.testing.assert_close(layer(x), -before)
        torch.testing.assert_close(layer(x), x @ layer.weight.T)


@needs_int8
def test_predict_gives_nearly_the_same_probabilities(tiny_run, tiny_data, monkeypatch):
    monkeypatch.setattr("pov_prompts.kernels.cpu._FEWEST_PRODUCTS", 0)
    command = ("predict", tiny_run, tiny_data / "test.csv", "--json", "--precision", "float32")
    exact, rough = (
        [clip["predictions"][0]["probability"] for clip in cli(*command, *flag).json]
        for flag in ([], ["--int8"])
    )
    assert rough != exact and rough == pytest.approx(exact, abs=0.02)


def test_other_hardware_is_refused(tiny_run, tiny_data, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    assert "VNNI" in cli("evaluate", tiny_run, tiny_data / "test.csv", "--int8", fails=True).err
