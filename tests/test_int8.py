"""Eight-bit inference against float32, and batches that run side by side."""

import threading

import pytest
import torch
from torch import nn

from pov_prompts.data.manifest import read_manifest
from pov_prompts.kernels import int8, machine
from pov_prompts.kernels.cpu import fast_kernels
from pov_prompts.kernels.int8 import Int8Layers
from pov_prompts.runs.run import Run
from pov_prompts.training import devices
from pov_prompts.training.inference import infer
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.streams import side_by_side
from tests.conftest import cli


def in_eight_bits(layer, x, half=False):
    with torch.no_grad(), torch.autocast("cpu", enabled=half), Int8Layers(), fast_kernels(x):
        return layer(x)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("change", [torch.clone, torch.abs, lambda x: -1 - x.abs()])
def test_a_layer_is_close_to_float32(change, bias, half, monkeypatch):
    monkeypatch.setattr(machine, "FEATURES", {"sse4a", "avx512"})  # oneDNN must not take it first.
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 256, bias), change(torch.randn(4, 64, 100).mT)
    layer.weight.data[0] = 0
    found = in_eight_bits(layer, x, half)
    assert found.dtype == (torch.bfloat16 if half else torch.float32)
    assert 0.004 < (found - layer(x)).norm() / layer(x).norm() < 0.02


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_zeros_give_the_bias_and_the_largest_products_do_not_overflow(value):
    layer, x = nn.Linear(64, 256), torch.full((4, 100, 64), value)
    nn.init.ones_(layer.weight)
    torch.testing.assert_close(in_eight_bits(layer, x), layer(x))


def test_converted_weights_do_not_outlive_their_use():
    layer, x = nn.Linear(64, 256, False), torch.randn(4, 100, 64)
    before = in_eight_bits(layer, x)
    layer.weight.data *= -1
    torch.testing.assert_close(in_eight_bits(layer, x), -before)
    with Int8Layers():
        found = layer(x)
    assert found.requires_grad and found.equal(layer(x))


def test_predict_gives_nearly_the_same_probabilities(tiny_run, tiny_data, monkeypatch):
    monkeypatch.setattr(int8, "_FEWEST_PRODUCTS", 0)
    command = ("predict", tiny_run, tiny_data / "test.csv", "--json")
    exact, rough = (
        [clip["predictions"][0]["probability"] for clip in cli(*command, *flag).json]
        for flag in (["--precision", "float32", "--device", "cpu"], ["--int8"])
    )
    assert rough != exact and rough == pytest.approx(exact, abs=0.02)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_batches_run_at_once_in_order_and_a_failure_comes_through(two_threads):
    both = threading.Barrier(2, timeout=60)

    def work(number):
        both.wait()
        return number, torch.get_num_threads()

    assert list(side_by_side(work, range(8), 3)) == [(number, 1) for number in range(8)]
    with pytest.raises(ZeroDivisionError):
        list(side_by_side(lambda number: 1 / number, range(-3, 20), 2))


@pytest.mark.parametrize("prompts", [True, False])
def test_streams_give_the_outputs_of_one(prompts, tiny_run, tiny_data, two_threads, monkeypatch):
    monkeypatch.setitem(devices.BATCH_PIXELS, "cpu", 1)
    run, rows = Run.load(tiny_run), read_manifest(tiny_data / "test.csv").rows
    job = (run.model, run.clips(rows), run.views_of(rows), Runtime("float32", device="cpu"))
    threads = set()
    run.model.backbone.norm.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    if prompts:
        found = infer(*job)
    else:
        with run.model.prompts_disabled():
            found = infer(*job)
    assert threads and threading.get_ident() not in threads
    monkeypatch.setattr("pov_prompts.training.streams.MOST_STREAMS", 1)
    alone = infer(*job, unprompted=True)
    expected = alone.probabilities if prompts else alone.unprompted
    torch.testing.assert_close(found.probabilities, expected, atol=1e-6, rtol=0)
    assert (alone.probabilities - alone.unprompted).abs().max() > 1e-5
