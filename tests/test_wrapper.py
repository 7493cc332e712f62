"""Choosing views, training prompts, and giving the host back."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pov_prompts import InputError, JointPrompt, view_tuning_loss, wrap_with_view_prompts
from pov_prompts.hosts import host_of
from pov_prompts.hosts.probe import verify
from pov_prompts.model.wrap import baseline_of
from tests.hosts import HOSTS, assert_differs, assert_equal, build, wrapped

LABELS = torch.tensor([0, 3, 1])


def gradients(model, clips):
    model.zero_grad()
    view_tuning_loss(model, clips, LABELS, [0, 1, 1], weight=1, cross_view="all").backward()
    return [p.grad.clone() for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    "view", ["c", 2, -1, True, torch.tensor([0, 2, 0]), torch.tensor(-1), ["a", "b"]]
)
def test_unknown_views_raise_and_list_the_known_ones(view):
    model, clips = wrapped(views=["a", "b"])
    with pytest.raises(InputError, match="'a', 'b'"):
        model(clips, view)


@pytest.mark.parametrize(
    "options",
    [
        {"views": 0},
        {"views": "ab"},
        {"views": ["a", "a"]},
        {"level": "stage"},
        {"level": [9]},
        {"num_tokens": -1},
        {"joint": "max"},
    ],
)
def test_bad_options_leave_the_host_alone(options):
    host, _ = build()
    with pytest.raises(InputError):
        wrap_with_view_prompts(host, **options)
    assert all(p.requires_grad for p in host.parameters())


@pytest.mark.parametrize(
    ("joint", "combine"), [("mean", torch.mean), (JointPrompt("sum"), torch.sum)]
)
def test_no_view_means_the_joint_prompt(joint, combine):
    model, clips = wrapped(joint=joint)
    unseen = model(clips)
    for layer, tokens in model.view_prompts.tokens.items():
        model.view_prompts["front"].tokens[layer].data = combine(tokens.data, 0)
    assert_equal(model(clips, "front"), unseen)


def test_threads_share_neither_a_view_nor_the_off_switch():
    model, clips = wrapped()

    def call(view):
        if view != "off":
            return model(clips, view)
        with model.prompts_disabled():
            return model(clips)

    serial = {view: call(view) for view in ("front", "side", "off")}
    with ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda view: [call(view) for _ in range(50)], serial)
    for expected, repeats in zip(serial.values(), outputs, strict=True):
        assert_equal(torch.stack(repeats), expected.expand(50, -1, -1))


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("training", [False, True])
def test_checkpointing_keeps_gradients(name, training):
    model, clips = wrapped(name)
    expected = gradients(model.train(training), clips)
    assert len(expected) == 3 * len(model.view_prompts.widths) and all(g.any() for g in expected)
    model.gradient_checkpointing_enable()
    calls = []
    for module in model.host.blocks[0].children():
        module.register_forward_hook(lambda module, *_: calls.append(module))
    torch.testing.assert_close(gradients(model, clips), expected)
    assert len(calls) > len(set(calls)), "nothing was recomputed"


def test_what_is_frozen_stays_in_eval_mode():
    model, clips = wrapped(train_head=True)
    assert [name for name, p in model.backbone.named_parameters() if p.requires_grad] == [
        "head.1.weight",
        "head.1.bias",
    ]
    assert_equal(model.train()(clips), model.eval()(clips))
    model.backbone.requires_grad_(True)
    assert_differs(model.train()(clips), model.eval()(clips))


def test_prompt_dropout_applies_in_training_only():
    model, clips = wrapped(dropout=0.5)
    assert_equal(model(clips), model(clips))
    assert_differs(model.train()(clips), model(clips))


def test_unwrap_gives_the_host_back_as_it_came():
    host, clips = build()
    expected, state = host(clips), copy.deepcopy(host.state_dict())
    host.train().norm.requires_grad_(False)
    model = wrap_with_view_prompts(host, classes=["x", "y"])
    assert wrap_with_view_prompts(host, classes=list("abcd"))(clips).shape == (3, 4)
    model.add_lora(2)
    assert model(clips).shape == (3, 2) and model.backbone.norm.weight is host.norm.weight
    with pytest.raises(InputError, match="already has view prompts"):
        wrap_with_view_prompts(model)
    assert model.unwrap() is host
    assert all(module.training for module in host.modules())
    assert [n for n, p in host.named_parameters() if not p.requires_grad] == [
        "norm.weight",
        "norm.bias",
    ]
    torch.testing.assert_close(host.state_dict(), state, atol=0, rtol=0)
    assert_equal(host.eval()(clips), expected)


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_prompts(name, clone):
    model, clips = wrapped(name)
    twin = clone(model)
    assert_equal(twin(clips, "top"), model(clips, "top"))
    assert all(g.any() for g in gradients(twin, clips))
    assert all(p.grad is None for p in model.parameters())


def test_a_headless_host_works_inside_a_larger_model():
    model, clips = wrapped("timm_vit_headless")
    outer = nn.Sequential(model.for_view("side"), nn.Linear(32, 2))
    assert_equal(outer(clips), outer[1](model(clips, "side")))
    outer(clips).sum().backward()
    used = [view.tokens["0"].grad is not None for _, view in model.view_prompts.items()]
    assert used == [False, True, False]


@pytest.mark.parametrize("rank", [0, 3])
def test_views_can_be_added_renamed_and_dropped(rank):
    model, clips = wrapped()
    before = {view: model(clips, view) for view in (None, "side", "top")}
    for name, own_rank in (("wrist", rank), ("head", 2 * rank)):
        model.add_view(name, rank=own_rank)
        assert_equal(model(clips, name), before[None])
        for parameter in model.view_prompts[name].parameters():
            parameter.data.normal_()
    assert all(torch.equal(model(clips, view), output) for view, output in before.items())
    head, wrist = model(clips, "head"), model(clips, "wrist")
    mixed = torch.stack([head[0], before["top"][1], wrist[2]])
    assert_equal(model(clips, ["head", "top", "wrist"]), mixed)
    model.rename_view("top", "above")
    model.rename_view("head", "hat")
    for name in ("front", "wrist", "side"):
        model.drop_view(name)
    assert model.views == ["above", "hat"]
    assert_equal(model(clips, "hat"), head)
    assert_equal(model(clips), before["top"])
    for change in (lambda: model.add_view("hat"), lambda: model.drop_view("above")):
        with pytest.raises(InputError):
            change()


def test_a_bottleneck_adapter_comes_before_each_layer():
    model, clips = wrapped("timm_vit", level="model")
    model.add_view("head", rank=3)
    updates, host = model.view_prompts["head"].bottleneck, model.backbone
    for parameter in updates.parameters():
        nn.init.normal_(parameter, std=0.3)
    prompt = model.view_prompts.tokens["0"][3].expand(3, -1, -1)
    x = torch.cat([prompt, host._pos_embed(host.patch_embed(clips))], 1)
    for block, down, up in zip(host.blocks, updates.down, updates.up, strict=True):
        hidden = F.gelu(F.linear(F.layer_norm(x, [32]), down[:-1].T, down[-1]))
        x = block(x + F.linear(hidden, up[:-1].T, up[-1]))
    assert_equal(model(clips, "head"), host.forward_head(host.norm(x[:, 2:])))


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("mode", ["autocast", torch.bfloat16, torch.float16])
def test_half_precision_stays_close_and_trains(name, mode):
    model, clips = wrapped(name)
    expected, state = model(clips, "top"), model.view_prompts.state_dict()
    if mode != "autocast":
        model, clips = wrap_with_view_prompts(build(name)[0].to(mode), model.views), clips.to(mode)
        model.view_prompts.load_state_dict(state)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        found = model(clips, "top")
        assert all(g.isfinite().all() and g.any() for g in gradients(model, clips))
    found, expected = (getattr(output, "logits", output) for output in (found, expected))
    assert found.element_size() == 2
    assert_equal(found.float(), expected, 0.15)


def test_checkpointing_replays_a_devices_own_random_state(monkeypatch):
    """The CPU stands in for MPS, with a generator that PyTorch's checkpoint does not know of."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.cpu, "get_rng_state", lambda _: generator.get_state(), raising=False)
    monkeypatch.setattr(torch.cpu, "set_rng_state", lambda s, _: generator.set_state(s), False)
    model, clips = wrapped("timm_vit")
    model.host.blocks[1].norm2.register_forward_hook(
        lambda _, __, output: output * torch.rand(output.shape, generator=generator)
    )
    results = []
    for model.gradient_checkpointing in (False, True):
        generator.manual_seed(0)
        results.append((gradients(model, clips), generator.get_state()))
    torch.testing.assert_close(*results)


def test_the_checks_at_wrapping_work_under_another_default_device():
    host, clips = build("timm_vit")
    expected = host(clips)
    with torch.device("meta"):
        verify(host_of(host))
        sketches = baseline_of(host).sketches
    assert sketches and all(sketch.is_cpu for sketch in sketches.values())
    assert_equal(host(clips), expected)
