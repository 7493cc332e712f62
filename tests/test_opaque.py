"""`num_tokens=0`: any module gets views, heads and adapters."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pov_prompts import InputError, load_view_prompts, view_tuning_loss, wrap_with_view_prompts
from pov_prompts.backbones.pytorchvideo_models import import_pytorchvideo
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.method.corrections import MAX_INPUTS, ViewHead
from pov_prompts.method.outputs import main_tensor
from tests.hosts import assert_differs, assert_equal, build


def video(frames=4):
    return torch.randn(3, 3, frames, 32, 32)


def swin():
    from torchvision.models.video.swin_transformer import SwinTransformer3d

    return SwinTransformer3d([2, 4, 4], 8, [1, 1], [1, 2], [2, 4, 4], num_classes=5), video()


def x3d():
    create_x3d = import_pytorchvideo().x3d.create_x3d
    sizes = {"width_factor": 1, "depth_factor": 0.2, "head_dim_out": 16, "model_num_class": 5}
    return create_x3d(input_clip_length=4, input_crop_size=32, **sizes), video()


def slowfast():
    create_slowfast = import_pytorchvideo().create_slowfast
    pools = ((1, 1, 1), (4, 1, 1))
    model = create_slowfast(
        stem_dim_outs=(16, 2), head_pool_kernel_sizes=pools, model_num_class=5, head_activation=None
    )
    return model, [video(1), video(4)]


class Policy(nn.Module):
    """A dict in, and a dict with a chunk of actions out."""

    def __init__(self):
        super().__init__()
        self.eyes = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU())
        self.act = nn.Linear(8 + 2, 6)

    def forward(self, observation):
        seen = self.eyes(observation["image"]).mean((2, 3))
        actions = self.act(torch.cat([seen, observation["state"]], 1)).view(-1, 2, 3)
        return {"step": torch.tensor(0), "actions": actions}


def policy():
    return Policy(), {"image": torch.randn(3, 3, 16, 16), "state": torch.randn(3, 2)}


@dataclass(frozen=True)
class Estimate:
    value: torch.Tensor


class TwoArguments(nn.Module):
    """Its tokens have time first, and it gives one number for each input."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, frames, goal):
        return Estimate((self.layer(frames.transpose(0, 1)).mean(0) * goal).sum(1))


def two_arguments(kind):
    inputs = {"frames": torch.randn(3, 3, 8), "goal": torch.randn(3, 8)}
    return TwoArguments(), inputs if kind is dict else list(inputs.values())


MODELS = {
    "swin": swin,
    "x3d": x3d,
    "slowfast": slowfast,
    "policy": policy,
    "by_name": lambda: two_arguments(dict),
    "by_place": lambda: two_arguments(list),
    "feature_map": lambda: (nn.Conv3d(3, 6, 1), video()),
    "no_weights": lambda: (nn.Flatten(), torch.randn(3, 2, 2)),
}


def make(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.eval(), inputs


def first(inputs):
    return torch.utils._pytree.tree_map(lambda x: x[:1], inputs)


def give_head(model, inputs, view):
    """Returns the outputs that it should then give."""
    _, outputs, descriptors = model.read(inputs, view, describe=True)
    weight, bias = torch.randn(outputs.shape[1], descriptors.shape[1]) / 50, outputs[0].detach()
    model.view_prompts[view].head = ViewHead(weight, bias, torch.tensor(0.5))
    return 0.5 * outputs + descriptors @ weight.T + bias


@pytest.mark.parametrize("name", MODELS)
def test_any_module_gets_a_head_for_one_view_and_is_saved(name, tmp_path):
    backbone, inputs = make(name)
    model = wrap_with_view_prompts(backbone, ["old"], num_tokens=0)
    assert model.host.widths == [] and not any(p.requires_grad for p in model.parameters())
    model.save_pretrained(tmp_path / "bare")
    model.add_view("new")
    before = model(inputs)
    descriptors = model.read(inputs, describe=True).descriptors
    assert descriptors.shape[1] <= MAX_INPUTS
    assert_equal(model.read(first(inputs), describe=True).descriptors, descriptors[:1], 1e-3)

    expected = give_head(model, inputs, "new")
    assert_equal(model.read(inputs, "new").outputs, expected)
    mixed = model(inputs, ["old", "new", None])
    assert type(mixed) is type(before)
    mixed, before = main_tensor(mixed), main_tensor(before)
    assert torch.equal(mixed[::2], before[::2]) and mixed.shape == before.shape
    found = mixed[1].mean((1, 2, 3)) if name == "feature_map" else mixed[1].flatten()
    assert_equal(found, expected[1])

    model.save_pretrained(tmp_path / "adapted")
    assert load_view_prompts(backbone, tmp_path / "bare").views == ["old"]
    loaded = load_view_prompts(make(name)[0], tmp_path / "adapted")
    assert_equal(loaded.read(inputs, "new").outputs, expected)


@pytest.mark.parametrize(
    ("name", "path"),
    [("swin", "head"), ("x3d", "blocks.5.proj"), ("policy", "act"), ("slowfast", "blocks.6.proj")],
)
def test_features_are_the_last_linear_layers_input(name, path):
    backbone, inputs = make(name)
    seen, layer = [], backbone.get_submodule(path)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(1)))
    model = wrap_with_view_prompts(backbone, num_tokens=0)
    features, outputs, descriptors = model.read(inputs, describe=True)
    assert model.host.classifier is layer
    assert_equal(features, seen[0])
    assert_equal(outputs, F.linear(features, layer.weight, layer.bias))
    assert descriptors.shape[1] > features.shape[1] + outputs.shape[1], "no feature map was found"


def test_an_encoder_has_no_classifier():
    backbone, clips = make("swin")
    backbone.head = backbone.norm = nn.Identity()
    model = wrap_with_view_prompts(backbone, num_tokens=0)
    assert count_classes(model.host) is None
    assert_equal(model.features(clips), backbone(clips))


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (nn.Softmax(1), [[200.0, 0.0]]),
        (lambda x: torch.softmax(x[..., None], 1).mean(2), [[200.0, 0.0]]),
        (lambda x: (x.softmax(1), (2 * x).softmax(1)), [[200.0, 0.0]]),
        (lambda x: x.softmax(1) @ torch.tensor([[3.0], [5.0]]), [[3.0]]),  # Soft keypoints stay.
    ],
)
def test_only_a_final_softmax_is_left_off(function, expected):
    model = wrap_with_view_prompts(Then(function), num_tokens=0)
    assert main_tensor(model(torch.tensor([[200.0, 0.0]]))).tolist() == expected


def test_it_compiles_into_one_graph():
    torch.compiler.reset()
    backbone, inputs = make("policy")
    backbone.act = nn.Sequential(backbone.act, nn.Softmax(1))
    model = wrap_with_view_prompts(backbone, ["a"], num_tokens=0)
    expected = give_head(model, inputs, "a")
    found = torch.compile(model, backend="eager", fullgraph=True)(inputs, torch.tensor([0, 0, 0]))
    assert_equal(found["actions"].flatten(1), expected)


def test_threads_do_not_see_each_others_calls():
    backbone, clips = make("swin")
    model = wrap_with_view_prompts(backbone, ["a"], num_tokens=0)
    give_head(model, clips, "a")
    serial = [model(clip[None], "a") for clip in clips]
    with ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda clip: [model(clip[None], "a") for _ in range(20)], clips)
    for expected, repeats in zip(serial, outputs, strict=True):
        assert_equal(torch.cat(repeats), expected.expand(20, -1))


def test_new_classes_train_a_new_last_layer_which_is_saved(hub):
    backbone, clips = make("x3d")
    model = wrap_with_view_prompts(backbone, ["a", "b"], num_tokens=0, classes=["x", "y"]).train()
    optimizer, before = torch.optim.Adam(model.host.classifier.parameters(), 0.1), model(clips)
    view_tuning_loss(model, clips, torch.tensor([0, 1, 1]), "a").backward()
    optimizer.step()
    assert_differs(model(clips), before)
    model.push_to_hub("me/x3d")
    loaded = load_view_prompts(backbone, "me/x3d")
    assert loaded.classes == ["x", "y"] and backbone(clips).shape == (3, 5)
    assert_equal(loaded(clips), model(clips))
    with pytest.raises(InputError, match="base weights differ"):
        load_view_prompts(x3d()[0], "me/x3d")


def test_a_known_host_keeps_its_bottlenecks(tmp_path):
    backbone, clips = build("timm_vit")
    model = wrap_with_view_prompts(backbone, ["a"], num_tokens=0)
    model.add_view("b", rank=2)
    with model.training_only("b") as parameters:
        view_tuning_loss(model, clips, torch.tensor([0, 1, 2]), "b").backward()
        torch.optim.SGD(parameters, 0.1).step()
    assert_equal(model(clips, "a"), backbone(clips))
    assert_differs(model(clips, "b"), backbone(clips))
    expected = give_head(model, clips, "b")
    model.save_pretrained(tmp_path)
    assert_equal(load_view_prompts(backbone, tmp_path)(clips, "b"), expected)


def test_a_variant_that_its_host_gets_wrong_runs_whole():
    backbone, clips = build("timm_vit")
    backbone.register_forward_hook(lambda _, __, output: 2 * output)
    assert_equal(wrap_with_view_prompts(backbone, num_tokens=0)(clips), backbone(clips))


def test_what_an_opaque_model_cannot_have_is_refused():
    backbone, clips = make("feature_map")
    model = wrap_with_view_prompts(backbone, ["a"], num_tokens=0, classes=["x", "y"])
    with pytest.raises(InputError, match="needs a known host"):
        model.add_view("b", rank=2)
    assert model.views == ["a"]
    with pytest.raises(InputError, match="2 class names, but 6 outputs"):
        model.read(clips)
    with pytest.raises(InputError, match="Run it once"):
        wrap_with_view_prompts(nn.LazyLinear(3), num_tokens=0)
