"""Users' own models: frames folded into the batch, several output layers, and other endings."""

import json
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pov_prompts import InputError, load_view_prompts, train_frozen, wrap_with_view_prompts
from pov_prompts.method.corrections import Alignment
from tests.hosts import assert_differs, assert_equal
from tests.test_adapters import STORED
from tests.test_opaque import Then, give_head


class PerFrame(nn.Module):
    """An image model on each frame of `[B, T, 3, H, W]`, under a head that ignores their order."""

    def __init__(self, folding="by_clip"):
        super().__init__()
        self.folding = folding
        pooling = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.frames = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.ReLU(inplace=True), *pooling)
        self.head = nn.Linear(6, 3)

    def vectors(self, clips):
        if self.folding == "by_clip":
            return self.frames(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
        if self.folding == "by_time":
            return torch.stack(self.frames(torch.cat(clips.unbind(1))).split(len(clips)), 1)
        return torch.stack([self.frames(frame) for frame in clips.unbind(1)], 1)

    def forward(self, clips):
        return self.head(self.vectors(clips).mean(1)).log_softmax(1)


def without_seeds():
    """The stored adapter's base and input. Seeds differ between releases."""
    net = PerFrame()
    for p in net.parameters():
        p.data = (torch.arange(p.numel()) * 7 % 11 - 5).view_as(p) / 8
    return net, (torch.arange(2 * 4 * 3 * 81) ** 2 % 17 / 8 - 1).view(2, 4, 3, 9, 9)


def wrap(net, **options):
    return wrap_with_view_prompts(net, ["a", "b"], num_tokens=0, **options)


def described(model, clips):
    return model.read(clips, describe=True).descriptors


@pytest.fixture
def clips():
    torch.manual_seed(0)
    return torch.randn(4, 4, 3, 9, 9)  # As many clips as frames, so shapes hide the folding.


@pytest.mark.parametrize(
    ("folding", "features"),
    [
        *((folding, []) for folding in ("by_clip", "by_time")),
        *((folding, ["frames", "frames.0"]) for folding in ("by_clip", "by_time", "in_a_loop")),
    ],
)
def test_a_head_reads_each_clips_own_frames_in_order(folding, features, clips, tmp_path):
    net = PerFrame(folding)
    model = wrap(net, features=features)
    alone = torch.cat([described(model, clip[None]) for clip in clips])
    assert_equal(described(model, clips), alone, 1e-4)
    assert_differs(described(model, clips.flip(1)), alone)
    trend = torch.cos(torch.pi * (torch.arange(4) + 0.5) / 4) / 4 @ net.vectors(clips)
    start = 6 if features else 6 + 3 + 6
    assert_equal(alone[:, start : start + 6], trend)
    kinds = [f"the output of {name}" for name in features] or [
        "a vector for each frame",
        "a feature map",
    ]
    assert model.host.head_sources[-2:] == [f"{k} (6 channels, over 4 frames)" for k in kinds]

    expected = give_head(model, clips, "b").log_softmax(1)
    model.save_pretrained(tmp_path)
    assert_equal(load_view_prompts(net, tmp_path)(clips, "b"), expected, 1e-4)


@pytest.mark.parametrize("features", [[], ["frames"]])
def test_a_head_on_frames_compiles(features, clips):
    torch.compiler.reset()
    model = wrap(PerFrame("by_time"), features=features)
    give_head(model, clips, "b")
    model.view_prompts["b"].alignment = Alignment(torch.rand(6), torch.rand(6))
    compiled = torch.compile(model, backend="eager", fullgraph=not features)
    ids = torch.tensor([0, 1, 1, 0])
    assert_equal(compiled(clips, ids), model(clips, ids))


def test_named_modules_are_read_by_each_thread_for_itself(clips):
    model = wrap(PerFrame(), features=["frames"])
    expected = described(model, clips)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda clip: [described(model, clip[None]) for _ in range(30)], clips)
    for row, repeats in zip(expected, found, strict=True):
        assert_equal(torch.cat(repeats), row.expand(30, -1))
    assert not model.backbone.frames._forward_hooks


def test_wrong_names_are_refused(clips, tmp_path):
    net = PerFrame()
    net.spare = nn.ReLU()
    with pytest.raises(InputError, match=r"no module 'frame'\. The closest are 'frames'"):
        wrap(net, features=["frame"])
    with pytest.raises(InputError, match=r"no linear layer 'frames'\. The closest are 'head'"):
        wrap(net, classifier="frames")
    with pytest.raises(InputError, match="calls it 0 times"):
        described(wrap(net, features=["spare"]), clips)
    wrap(net).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for wiring in ({"features": ["gone"]}, {"features": 3}, {"descriptor": 9}, {"other": 1}, [1]):
        (tmp_path / "config.json").write_text(json.dumps(config | {"wiring": wiring}))
        with pytest.raises(InputError):
            load_view_prompts(net, tmp_path)


def test_a_head_of_format_3_gives_the_outputs_that_it_gave_then(tmp_path):
    net, clips = without_seeds()
    model = load_view_prompts(net, STORED / "opaque-v3")
    model.save_pretrained(tmp_path)
    expected = [[-1.3701, -0.835, -1.1646], [-0.4437, 2.3416, -2.1721]]
    for loaded in (model, load_view_prompts(net, tmp_path)):
        assert_equal(loaded(clips, ["a", "b"]), torch.tensor(expected), 1e-3)


class VerbsAndNouns(nn.Module):
    def __init__(self, nouns, then=nn.Identity):
        super().__init__()
        self.body, self.then = nn.Linear(8, 16), then()
        self.verb, self.noun = nn.Linear(16, 3), nn.Linear(16, nouns)

    def forward(self, x):
        x = self.body(x).relu()
        return self.then(self.verb(x)), self.noun(x.flip(1))


@pytest.mark.parametrize("nouns", [3, 5])
def test_the_classifier_is_the_layer_behind_the_main_output(nouns):
    torch.manual_seed(0)
    net, labels = VerbsAndNouns(nouns), torch.arange(60) % 3
    clips = 3 * F.one_hot(labels, 8) + 0.1 * torch.randn(60, 8)
    other, model = (wrap(net, classes=list("xyz")) for _ in range(2))
    before = net(clips)
    train_frozen(model, clips, labels, "a")
    verbs, found = model(clips)
    assert verbs.argmax(1).equal(labels) and found.equal(before[1])
    assert other(clips)[0].equal(before[0])
    assert_equal(model.features(clips), net.body(clips).relu())


@pytest.mark.parametrize("then", [nn.Identity, nn.Tanh])
def test_a_wrongly_replaced_layer_is_refused_at_the_first_input(then):
    net, x = VerbsAndNouns(5, then), torch.randn(2, 8)
    with pytest.raises(InputError, match="Wrap with classifier='verb'"):
        wrap(net, classes=list("wxyz"))(x)
    verbs, nouns = wrap(net, classes=list("wxyz"), classifier="verb")(x)
    assert verbs.shape == (2, 4) and nouns.equal(net(x)[1])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("log_softmax", nn.LogSoftmax(1)),
        ("log_softmax", lambda x: x[:, :, None].log_softmax(dim=-2).squeeze(2)),
        ("log_softmax", lambda x: x.softmax(1).log()),
        ("sigmoid", nn.Sigmoid()),
        ("sigmoid", lambda x: torch.sigmoid(x[:, :, None]).mean(2)),
    ],
)
def test_heads_work_before_the_ending_and_every_view_has_it(name, function):
    net, x = nn.Sequential(nn.Linear(4, 3), Then(function)), torch.randn(2, 4)
    model = wrap(net)
    assert_equal(model.read(x).outputs, net[0](x))
    assert model.host.ending == name
    logits = give_head(model, x, "b")
    mixed = model(x, ["a", "b"])
    assert mixed[0].equal(net(x)[0])
    assert_equal(mixed[1], function(logits)[1])


@pytest.mark.parametrize("then", [nn.Identity(), nn.Sigmoid(), nn.Softmax(1), nn.Tanh()])
def test_alignment_needs_an_output_that_comes_straight_from_the_classifier(then):
    net, x = nn.Sequential(nn.Linear(4, 3), then), torch.randn(2, 4)
    model, scale, shift = wrap(net), torch.rand(4), torch.randn(4)
    model.view_prompts["b"].alignment = Alignment(scale, shift)
    if isinstance(then, nn.Tanh):
        with pytest.raises(InputError, match="cannot align"):
            model(x, "b")
        assert not model.host.can_align
    else:
        assert_equal(model(x, "b"), model(x * scale + shift, "a"))
        assert_equal(model.read(x, "b").outputs, net[0](x * scale + shift))


def test_with_no_classifier_the_embedding_is_aligned():
    model, x = wrap(nn.Flatten()), torch.randn(2, 2, 2)
    model.view_prompts["b"].alignment = Alignment(torch.full([4], 2), torch.ones(4))
    assert_equal(model(x, "b"), 2 * x.flatten(1) + 1)
    assert_equal(model.features(x, "b"), 2 * x.flatten(1) + 1)


@pytest.mark.parametrize("saved", [None, ["head"]])
def test_a_classifier_under_peft_is_found_again_on_the_bare_model(saved, tmp_path):
    from peft import LoraConfig, get_peft_model

    def net():
        torch.manual_seed(0)
        return nn.Sequential(OrderedDict(body=nn.Linear(4, 4), head=nn.Linear(4, 3)))

    targets = ["body"] if saved else ["head"]
    config = LoraConfig(target_modules=targets, modules_to_save=saved, init_lora_weights=False)
    model, x = wrap(get_peft_model(net(), config), classes=list("xyz")), torch.randn(2, 4)
    expected = give_head(model, x, "b")
    model.save_pretrained(tmp_path)
    assert_equal(load_view_prompts(net(), tmp_path)(x, "b"), expected)
