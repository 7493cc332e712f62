"""A view is one module: swapping it, aligning its features, and leaving it alone when unused."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from pov_prompts import InputError, load_view_prompts, wrap_with_view_prompts
from pov_prompts.method.corrections import Alignment, Statistics
from tests.hosts import HOSTS, VIEWS, assert_differs, assert_equal, build, tensor_of, wrapped
from tests.test_adapters import STORED, add_head, stored_host


def align(model, clips, view):
    """Returns the features that the classifier should then read."""
    features = model.read(clips, view).features.detach()
    scale, shift = torch.rand(features.shape[1]) + 0.5, torch.randn(features.shape[1])
    model.view_prompts[view].alignment = Alignment(scale, shift)
    model.view_prompts[view].statistics = Statistics(features.mean(0), features.std(0))
    return features * scale + shift


@pytest.mark.parametrize("name", [*HOSTS, "timm_vit_headless"])
def test_the_classifier_reads_aligned_features_before_the_head(name, tmp_path):
    model, clips = wrapped(name)
    views = ["front", "side", None]
    before, raw = tensor_of(model(clips, views)), model.read(clips, "side", describe=True)
    expected = model.host.classifier(align(model, clips, "side"))
    assert_equal(model(clips, "side"), expected, 1e-4)
    add_head(model, clips, "side")
    head = model.view_prompts["side"].head
    expected = head.gain * expected + raw.descriptors @ head.weight.T + head.bias

    after = tensor_of(model(clips, views))
    assert torch.equal(after[::2], before[::2])
    assert_equal(after[1], expected[1], 1e-4)
    torch.testing.assert_close(model.read_raw(clips, "side"), raw)
    assert torch.equal(model.read(clips, "side").features, raw.features)
    for view in ("side", copy.deepcopy(model.view_prompts["side"])):
        assert_equal(model.correct(raw, view).outputs, expected, 1e-4)
    model.save_pretrained(tmp_path)
    other, _ = wrapped(name, views=VIEWS[::-1])
    other.load_state_dict(model.state_dict())
    for loaded in (load_view_prompts(build(name)[0], tmp_path), other):
        assert_equal(loaded(clips, "side"), expected, 1e-4)
        assert_equal(loaded.view_prompts["side"].statistics.mean, raw.features.mean(0))


def test_a_candidate_is_swapped_in_and_out():
    model, clips = wrapped()
    model.add_view("wrist")
    model, clips = model.double(), clips.double()
    current, before = model.view_prompts["wrist"], model(clips, "wrist")
    candidate = copy.deepcopy(current).float()
    nn.init.normal_(candidate.tokens["0"])
    assert torch.equal(model(clips, "wrist"), before)
    model.view_prompts["wrist"] = candidate
    assert candidate.tokens["0"].dtype == torch.float64
    assert_differs(model(clips, "wrist"), before)
    model.view_prompts["wrist"] = current
    assert torch.equal(model(clips, "wrist"), before)
    with pytest.raises(InputError, match="does not fit"):
        model.view_prompts["wrist"] = wrapped(num_tokens=3)[0].view_prompts["top"]


@pytest.mark.parametrize("compiled", [False, True])
def test_only_the_views_that_a_step_used_have_gradients(compiled):
    torch.compiler.reset()
    model, clips = wrapped("timm_vit")
    model.add_view("wrist", rank=2)
    model = copy.deepcopy(model.requires_grad_(False))
    model.view_prompts.requires_grad_(True)
    outer = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model

    def used_after(*ids):
        outer(clips, torch.tensor(ids)).square().sum().backward()
        views = model.view_prompts.items()
        return [name for name, view in views if any(p.grad is not None for p in view.parameters())]

    assert used_after(0, 0, 0) == ["front"]
    assert used_after(3, 3, 1) == ["front", "side", "wrist"]  # Gradients accumulate.
    model.zero_grad(set_to_none=False)
    assert used_after(2, 2, 2) == ["top"]


def test_a_state_dict_from_before_format_4_loads_by_name():
    host, clips = stored_host()
    expected = load_view_prompts(host, STORED / "adapter-v3")
    model = load_view_prompts(host, STORED / "adapter-v3")
    model.drop_view("front")
    model.add_view("front")
    model.view_prompts["head"].head = None
    for parameter in model.view_prompts.parameters():
        parameter.data.normal_()
    model.view_prompts.load_state_dict(load_file(STORED / "state-dict-v3.safetensors"))
    for view in (None, *model.views):
        assert_equal(model(clips, view), expected(clips, view))


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("change", ["classifier", "state_dict", "fine_tuning", "half", "unwrap"])
def test_changing_one_wrapper_leaves_another_of_its_backbone_alone(change, changed):
    host, clips = build("timm_vit")
    models = [wrap_with_view_prompts(host, VIEWS) for _ in range(2)]
    model, other = models[changed], models[1 - changed]
    before = other(clips)
    if change == "classifier":
        model.host.classifier.weight.data.normal_()
    elif change == "state_dict":
        model.load_state_dict(wrap_with_view_prompts(build("timm_vit", 1)[0], VIEWS).state_dict())
    elif change == "fine_tuning":
        model.requires_grad_(True).own_weights()
        model(clips).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    else:
        getattr(model, change)()
    assert torch.equal(other(clips), before)
    assert not any(p.requires_grad for p in other.backbone.parameters())


def test_an_unwrapped_backbone_can_be_wrapped_in_place_again():
    host, _ = build()
    assert wrap_with_view_prompts(wrap_with_view_prompts(host).unwrap()).backbone is host
