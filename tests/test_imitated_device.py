"""Whole jobs on the imitated CUDA device, against the same jobs on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pov_prompts import (
    InputError,
    adapt,
    load_pretrained,
    suggest_labels,
    temporal,
    train_frozen,
    wrap_with_view_prompts,
)
from pov_prompts.runs.features import features_of
from pov_prompts.runs.run import Run
from pov_prompts.training import devices, loop
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.temporal import SCHEDULE, evaluate, new_model, train
from tests.conftest import TINY, cli
from tests.hosts import build
from tests.imitation import CUDA, imitated_cuda
from tests.temporal.kitchen import SENTENCES, SMALL, TEST, TRAIN, write_manifest

_GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(4).repeat(4)
PICTURES = torch.randn(4, 3, 32, 32, generator=_GENERATOR)
CLIPS = PICTURES[LABELS] + 0.05 * torch.randn(16, 3, 32, 32, generator=_GENERATOR)
STRANGE = CLIPS.roll(1, 0)
"""From a camera that shows each class as the one before it."""

either_default = pytest.mark.parametrize("default", [False, True], ids=["cpu", "cuda"])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: nn.Linear(2, 2)(x),
        lambda x: x[:1].pin_memory(),
        lambda x: np.asarray(x * 2),
        lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_imitation_refuses_what_cuda_refuses(mistake):
    with imitated_cuda():
        x = torch.ones(2).cuda()
        assert nn.Linear(2, 2).cuda()(x + torch.tensor(1)).device == CUDA and x.cpu().is_cpu
        with pytest.raises(RuntimeError, match=r"cuda:0|generator"):
            mistake(x)


def fresh_model():
    torch.manual_seed(0)
    return wrap_with_view_prompts(build("timm_vit")[0], ["left", "right"], classes=list("abcd"))


@either_default
@pytest.mark.parametrize("inputs", ["cpu", "cuda"])
@pytest.mark.parametrize("evidence", ["labels", "teachers", "none"])
def test_adding_a_camera_from_python(evidence, inputs, default):
    def job(model, clips, strange, labels):
        train_frozen(model, clips, labels, ["left", "right"] * 8, epochs=1)
        chosen = suggest_labels(model, strange, 4)
        given = {"labels": dict(enumerate(labels.tolist())), "teachers": {"left": clips}}
        adapt(model, "wrist", strange, epochs=1, **{k: given[k] for k in given.keys() & {evidence}})
        return list(chosen), model(strange.to(next(model.parameters()).device), "wrist").cpu()

    expected, model = job(fresh_model(), CLIPS, STRANGE, LABELS), fresh_model()
    with imitated_cuda(default=default):
        found = job(model.cuda(), *(x.to(inputs) for x in (CLIPS, STRANGE, LABELS)))
    assert found[0] == expected[0]
    assert_close(found[1].softmax(1), expected[1].softmax(1), atol=0.01, rtol=0)


@either_default
def test_the_commands_train_and_predict(default, tiny_data, tmp_path):
    def job(out, device):
        options = ["--device", device, "--precision", "float32"]
        rows = [tiny_data / "train.csv", "--views", "a,b", "--workers", 0]
        said = cli("train", *rows, *TINY, "--epochs", 1, "--out", out, *options).err
        assert f"on {device} in" in said
        found = cli("predict", out, tiny_data / "test.csv", "--json", *options).json
        return [clip["predictions"][0]["probability"] for clip in found]

    expected = job(tmp_path / "here", "cpu")
    with imitated_cuda(default=default):
        assert job(tmp_path / "there", "cuda:0") == pytest.approx(expected, abs=0.01)


@either_default
@pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")
def test_features_of_a_video_are_decoded_by_workers(default, tiny_run, tiny_data, monkeypatch):
    video, run = next(tiny_data.glob("clips/*")), Run.load(tiny_run)
    options = {"window": 0.5, "stride": 0.05, "precision": "float32", "batch_size": 2}
    expected = features_of(run, video, device="cpu", **options)
    monkeypatch.setattr("pov_prompts.runs.features._WINDOWS_AT_ONCE", 8)
    with imitated_cuda(default=default):
        found = features_of(run, video, **options)
    assert len(found.times) == 11 and found.times == pytest.approx(expected.times)
    assert_close(found.values, expected.values, atol=1e-4, rtol=0)


@either_default
@pytest.mark.parametrize(
    "tasks",
    [["segmentation", "moments", "next", "action", "activity", "order", "boundary"], ["narration"]],
)
def test_long_video_models(tasks, default, tmp_path):
    def job(device):
        model, features = new_model(TRAIN[:2], tasks, **SMALL, levels=2), TEST[0].features
        runtime = Runtime("float32", device=device)
        losses = train(model, TRAIN[:2], replace(SCHEDULE, epochs=1), runtime)
        temporal.save(model, tmp_path / device)
        model = temporal.load(tmp_path / device).to(device)
        if "narration" in tasks:
            stretches, sentences = temporal.candidates(model, features), SENTENCES.to(device)
            answers = [
                temporal.ground(model, stretches, sentences[0]),
                temporal.localise(model, stretches, sentences),
                temporal.match_clips(model, [features], sentences[0]),
                temporal.find_steps(temporal.enriched(model, features), 3),
            ]
        else:
            answers = temporal.predict(model, features, [(1, 4), (5, 8)]).values()
        return losses, [len(answer) for answer in answers], list(evaluate(model, TEST[:1]))

    losses, *expected = job("cpu")
    with imitated_cuda(default=default):
        found = job("cuda")
    assert found == (pytest.approx(losses, rel=1e-3), *expected)


def test_temporal_train_starts_no_workers(tmp_path, monkeypatch):
    """Under forkserver, each tensor of the features would cost a worker a file descriptor."""
    runtimes, feed = [], loop.feed
    monkeypatch.setattr(loop, "feed", lambda *a, **k: runtimes.append(a[2]) or feed(*a, **k))
    manifest = write_manifest(tmp_path, "train", TRAIN)
    with imitated_cuda():
        cli("temporal", "train", manifest, "--rate", 4, "--epochs", 1, "--out", tmp_path / "model")
    assert [(runtime.device, runtime.workers) for runtime in runtimes] == [(CUDA, 0)]


@pytest.mark.parametrize(
    ("card", "builds", "runs"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_120", "compute_120"], False),
        ((12, 0), ["sm_50", "sm_90a"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((8, 9), ["sm_86", "sm_100"], True),
    ],
)
def test_a_card_that_torch_was_not_built_for_is_named(card, builds, runs, tiny_run):
    def fail_on_the_card(module, inputs):
        if inputs[0].is_cuda:
            raise RuntimeError("CUDA error: no kernel image is available.")

    model = load_pretrained(tiny_run)
    model.backbone.norm.register_forward_pre_hook(fail_on_the_card)
    with imitated_cuda(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: card)
        patch.setattr(torch.cuda, "get_arch_list", lambda: builds)
        assert (devices.missing_kernels(CUDA) is None) == runs
        with pytest.raises(InputError, match="--device cpu") as refusal:
            place(model, Runtime("float16"))
    assert ("not built for the Imitation" in str(refusal.value)) != runs
    assert "--precision" not in str(refusal.value)


def test_a_picked_precision_that_overflows_gives_way_to_float32(monkeypatch):
    def trial(device):
        return layer(torch.full((1, 2), 1e6))

    monkeypatch.setattr("pov_prompts.training.runtime.fastest_precision", lambda _: "float16")
    layer, picked, asked = nn.Linear(2, 2), Runtime(device="cpu"), Runtime("float16", device="cpu")
    picked.device = asked.device = torch.device("cpu", 0)  # Counts as another device.
    place(layer, picked, trial)
    assert picked.precision == "float32"
    with pytest.raises(InputError, match=r"not finite\. Use --precision float32"):
        place(layer, asked, trial)
