"""The inference loop, and the loader that feeds it."""

import os
import shutil
import threading
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pov_prompts import InputError, wrap_with_view_prompts
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs.run import Run
from pov_prompts.training import devices
from pov_prompts.training.feed import feed
from pov_prompts.training.inference import infer
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.streams import read_ahead
from tests.imitation import imitated_cuda

INPUTS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
# Workers fork, while other tests' threads may be alive.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork", "ignore:This DataLoader will create"
)


@pytest.fixture
def model():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    return wrap_with_view_prompts(backbone, ["a"], num_tokens=0)


def outputs(model, inputs, precision="float32", device="cpu", workers=0):
    runtime = Runtime(precision, workers, device=device)
    return read(model, Chosen(inputs, range(len(inputs))), "a", runtime).outputs


def test_clips_that_overflow_in_float16_get_float32s_answer(model):
    inputs = INPUTS.clone()
    inputs[[3, 21]] *= 1e6
    found, expected = outputs(model, inputs, "float16"), model.backbone(inputs)
    torch.testing.assert_close(found[[3, 21]], expected[[3, 21]])
    assert 0 < (found - expected).abs().max() < 0.02  # The others stay in float16.


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_output_that_is_not_finite_is_an_error_that_names_the_cause(model, precision):
    inputs = INPUTS.clone()
    inputs[17, 0] = torch.nan
    with pytest.raises(InputError, match="item 17 is not finite: the input"):
        outputs(model, inputs, precision)
    model.backbone[2].bias[0] = torch.inf
    with pytest.raises(InputError, match=r"item 0 is not finite: the weight backbone\.2\.bias"):
        outputs(model, INPUTS, precision)


def test_a_manifests_clip_is_named_by_its_row(tiny_run, tiny_data):
    run, rows = Run.load(tiny_run), read_manifest(tiny_data / "test.csv").rows
    run.model.backbone.norm.weight.data[0] = torch.nan
    with pytest.raises(InputError, match=r"test\.csv, row 2: .* not finite: the weight"):
        infer(run.model, run.clips(rows), run.views_of(rows), Runtime(device="cpu"))


def test_a_batch_that_does_not_fit_is_halved(model):
    def limit(module, inputs):
        if len(inputs[0]) > 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    expected = model.backbone(INPUTS)
    model.backbone[0].register_forward_pre_hook(limit)
    torch.testing.assert_close(outputs(model, INPUTS), expected)


def test_a_gpu_gets_large_batches_and_is_not_waited_for_after_each(model, monkeypatch):
    assert devices.clips_per_batch(torch.device("cuda"), 16 * 224 * 224) >= 16
    monkeypatch.setitem(devices.BATCH_PIXELS, "cuda", 4)
    expected, waits = model.backbone(INPUTS), []
    with imitated_cuda() as device:
        model.backbone[0].register_forward_pre_hook(lambda *_: waits.append(device.waits))
        found = outputs(model.cuda(), INPUTS.cuda(), device="cuda", workers=2)
    torch.testing.assert_close(found, expected)
    assert len(waits) == 20 and len(set(waits)) == 1


class Readers:
    """Item i is its number, the process that read it, and a picture of 100 kB."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, os.getpid(), torch.full([100_000], index, dtype=torch.uint8)


def fed(**options):
    batches = [[(i, 0), (i + 1, 0)] for i in range(0, 22, 2)]
    return list(feed(Readers(), batches, Runtime(workers=2, device="cpu"), **options))


def test_each_worker_reads_one_stretch_of_a_long_video():
    stretches = {}
    for numbers, readers, _ in fed(any_order=True):
        stretches.setdefault(int(readers[0]), []).extend(numbers.tolist())
    assert list(stretches.values()) == [list(range(12)), list(range(12, 22))]


@pytest.mark.parametrize(("free", "shared"), [(10**9, True), (10**6, False)])
def test_batches_avoid_a_shared_memory_that_is_too_small(free, shared, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    _, readers, pictures = zip(*fed(), strict=True)
    assert os.getpid() not in torch.cat(readers)
    assert {batch.is_shared() for batch in pictures} == {shared}
    assert torch.cat(pictures)[:, -1].tolist() == list(range(22))


def test_reading_ahead_overlaps_the_caller_keeps_the_order_and_passes_on_a_failure():
    ahead = threading.Event()

    def frames():
        yield from range(3)
        ahead.set()
        yield 3
        raise InputError("cut short")

    early = read_ahead(frames())
    assert next(early) == 0 and ahead.wait(60)
    assert list(islice(early, 3)) == [1, 2, 3]
    with pytest.raises(InputError, match="cut short"):
        next(early)
