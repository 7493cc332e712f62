"""Choosing a device and a precision, and leaving the program around as it was."""

import subprocess
import sys

import pytest
import torch

from pov_prompts import InputError, load_backbone, load_pretrained, wrap_with_view_prompts
from pov_prompts.runs.settings import KINETICS
from pov_prompts.training import devices
from pov_prompts.training.loop import Schedule, fit
from pov_prompts.training.objectives import LearnActions
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime
from tests.conftest import cli
from tests.hosts import HOSTS, tensor_of, wrapped


@pytest.fixture
def two_gpus(monkeypatch):
    """An A100 and a T4, as far as choosing between them goes."""
    monkeypatch.delenv("POV_PROMPTS_DEVICE", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda d: [(8, 0), (7, 5)][d.index])


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", "cuda:0 in bfloat16"),
        ("CUDA", "cuda:0 in bfloat16"),
        (torch.device("cuda", 1), "cuda:1 in float16"),
    ],
)
def test_each_device_gets_its_own_precision(device, expected, two_gpus):
    assert str(Runtime(device=device)) == expected
    assert str(Runtime("float32", device=torch.device("cpu"))) == "cpu in float32"


def test_the_environment_says_what_auto_means(two_gpus, monkeypatch):
    monkeypatch.setenv("POV_PROMPTS_DEVICE", "cuda:1")
    assert [str(Runtime(device=name).device) for name in ("auto", "cuda")] == ["cuda:1", "cuda:0"]


@pytest.mark.parametrize("name", ["cuda:2", "gpu", "meta", "", "cuda:-1"])
def test_an_absent_device_is_named_beside_those_there_are(name, two_gpus, tiny_run, tiny_data):
    said = cli("evaluate", tiny_run, tiny_data / "test.csv", "--device", name, fails=True).err
    assert f"no device {name!r}" in said and "'cuda:0', 'cuda:1', 'cpu'" in said


@pytest.mark.parametrize("device", devices.available_devices(), ids=str)
def test_every_device_here_trains_and_scores(device, tiny_data, tmp_path):
    shape = ["--backbone", "mvit-tiny", "--frames", 4, "--size", 32, "--epochs", 1]
    said = cli("train", tiny_data / "train.csv", *shape, "--device", device, "--out", tmp_path).err
    assert f"on {device} in" in said
    command = ["predict", tmp_path, tiny_data / "test.csv", "--json", "--device"]
    there, here = (
        [clip["predictions"][0]["probability"] for clip in cli(*command, *where).json]
        for where in ([device], ["cpu", "--precision", "float32"])
    )
    assert there == pytest.approx(here, abs=0.03)


@pytest.mark.parametrize("device", devices.available_devices()[:-1][:1], ids=str)
@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("name", HOSTS)
def test_a_gpu_gives_each_host_the_cpus_outputs_and_gradients(name, precision, device):
    model, clips = wrapped(name)
    results = []
    for runtime in (Runtime("float32", device="cpu"), Runtime(precision, device=device)):
        with runtime.autocast():
            output = tensor_of(model.to(runtime.device)(clips.to(runtime.device), [0, 1, 2]))
        prompts = list(model.view_prompts.parameters())
        gradients = torch.autograd.grad(output.float().square().sum(), prompts)
        results.append([output.float().cpu(), torch.cat([g.flatten() for g in gradients]).cpu()])
    for here, there in zip(*results, strict=True):
        assert (there - here).norm() <= (0.02 if precision == "float32" else 0.2) * here.norm()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_default_batch_trains_in_6_gb_of_a_real_card(precision):
    backbone, shape = load_backbone(KINETICS, pretrained=False)
    model = wrap_with_view_prompts(backbone, preprocessing=shape)
    clips = torch.randint(256, (16, shape.num_frames, 3, *shape.size)).byte()
    items = [{"clip": clip, "index": index} for index, clip in enumerate(clips)]
    objective = LearnActions(model, torch.arange(16), 0.1, True)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, 5.5e9 / torch.cuda.mem_get_info()[1]))
    try:
        losses = fit(objective, items, Schedule(4, 16, 2e-4), Runtime(precision, 0, device="cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert losses[-1] < losses[0]


def fail(output):
    raise NotImplementedError("max_pool3d is not implemented for this device.")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (torch.clone, None),
        (lambda output: output.flip(-1), "away from the CPU's. Use --device cpu"),
        (lambda output: output * torch.nan, "not finite. Use --device cpu"),
        (fail, "fails on cpu:0 in float32: max_pool3d"),
    ],
)
def test_a_device_that_differs_from_the_cpu_is_refused(fault, message, tiny_run):
    model, runtime, calls = load_pretrained(tiny_run).train(), Runtime("float32", device="cpu"), []
    runtime.device = torch.device("cpu", 0)  # Counts as another device.
    modes = [part.training for part in model.modules()]

    def on_second_call(module, inputs, output):
        calls.append(len(output))
        return fault(output) if len(calls) == 2 else output

    model.backbone.norm.register_forward_hook(on_second_call)
    if message:
        with pytest.raises(InputError, match=message):
            place(model, runtime)
    else:
        assert place(model, runtime) is model
    assert calls == [1, 1] and modes == [part.training for part in model.modules()]


def test_the_loop_needs_no_video_libraries():
    code = (
        "import sys, pov_prompts.training.loop, pov_prompts.training.inference; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"accelerate", "av", "torchvision", "pov_prompts.data"} & set(loaded)
