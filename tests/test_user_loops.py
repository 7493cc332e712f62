"""What people do to a model in their own training code either works or is refused plainly."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn
from torch.nn.utils import parametrizations, prune

from pov_prompts import (
    InputError,
    load_backbone,
    load_view_prompts,
    view_tuning_loss,
    wrap_with_view_prompts,
)
from pov_prompts.method.bottlenecks import Bottleneck
from tests.hosts import VIEWS, assert_differs, assert_equal, build, wrapped
from tests.test_adapters import TENSORS, add_head

LABELS = torch.tensor([0, 2, 1])


def trainable(model):
    return [name for name, p in model.backbone.named_parameters() if p.requires_grad]


def steps(model, optimizer, clips, view, *, closure=False):
    def backward():
        optimizer.zero_grad()
        view_tuning_loss(model, clips, LABELS, view, weight=1).backward()

    for _ in range(2):
        optimizer.step(backward) if closure else (backward(), optimizer.step())


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.AdamW, weight_decay=0.5),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    ],
)
def test_training_an_added_view_moves_no_other(optimizer, closure):
    model, clips = wrapped("timm_vit")
    for name in ("wrist", "hat"):
        model.add_view(name, rank=2)
    model = copy.deepcopy(model)
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad], lr=0.02)
    steps(model, optimizer, clips, ["front", "side", "hat"], closure=closure)  # Leaves momentum.

    before = {view: model(clips, view) for view in (None, *model.views)}
    steps(model, optimizer, clips, "wrist", closure=closure)
    moved = [view for view, then in before.items() if not torch.equal(model(clips, view), then)]
    assert moved == ["wrist"]


def test_an_unfrozen_backbone_is_fine_tuned_on_an_added_view():
    model, clips = wrapped("timm_vit")
    model.add_view("wrist")
    before = model(clips, "front")
    steps(model, torch.optim.SGD(model.requires_grad_(True).parameters(), 0.1), clips, "wrist")
    assert_differs(model(clips, "front"), before)


def test_training_only_sets_and_restores_the_flags():
    model, _ = wrapped(train_head=True)
    model.add_view("wrist", rank=2)
    model.view_prompts["wrist"].tokens.requires_grad_(False)
    flags = [p.requires_grad for p in model.parameters()]
    with model.training_only("wrist") as parameters:
        assert {p for p in model.parameters() if p.requires_grad} == set(parameters)
        assert set(parameters) == set(model.view_prompts["wrist"].parameters())
    assert [p.requires_grad for p in model.parameters()] == flags
    with pytest.raises(InputError, match="source view"), model.training_only("front"):
        pass


def test_a_new_head_trains_and_a_trained_one_is_frozen():
    def backbone():
        return load_backbone("mvit-tiny", num_frames=4, size=32, num_classes=3)[0]

    for classes in (None, ["x", "y", "z"]):
        model = wrap_with_view_prompts(backbone(), classes=classes)
        assert trainable(model) == ["head.1.weight", "head.1.bias"]
    assert not trainable(wrap_with_view_prompts(backbone(), train_head=False))
    trained = backbone()
    trained.head[1].weight.data += 0.1
    assert not trainable(wrap_with_view_prompts(trained))


@pytest.mark.parametrize("again", ["wrap", "train_head", "classes", "load"])
def test_two_models_on_one_backbone_leave_each_other_alone(again, tmp_path):
    host, clips = build("timm_vit")
    first = wrap_with_view_prompts(host, VIEWS, train_head=True)
    wrapped("timm_vit")[0].save_pretrained(tmp_path)
    options = {"train_head": {"train_head": True}, "classes": {"classes": list("xyz")}}
    if again == "load":
        second = load_view_prompts(host, tmp_path)
    else:
        second = wrap_with_view_prompts(host, VIEWS, **options.get(again, {}))
    assert trainable(first) == ["head.weight", "head.bias"]
    assert second.backbone.pos_embed.data_ptr() == host.pos_embed.data_ptr()
    for learner, other in ((first, second), (second, first)):
        before, own = other(clips), learner(clips)
        steps(learner, torch.optim.SGD(learner.parameters(), 0.1), clips, VIEWS)
        assert torch.equal(other(clips), before) and not torch.equal(learner(clips), own)

    flags, expected = trainable(second), second(clips)
    first.double()
    assert torch.equal(second(clips), expected)
    assert all(p.requires_grad for p in first.unwrap().parameters())
    assert trainable(second) == flags


def with_added_views(order, added):
    model, clips = wrapped(views=order)
    for name in added:
        model.add_view(name, rank=2)
    return model, clips


def test_a_state_dict_loads_by_name_with_its_heads():
    model, clips = with_added_views(["a", "b"], ["c", "d"])
    for parameter in model.view_prompts.parameters():
        parameter.data.normal_(std=0.3)
    add_head(model, clips, "d")
    state = load(save(model.state_dict()))
    averaged = {name: 0.9999 * tensor + 0.0001 * tensor for name, tensor in state.items()}
    for given in (state, averaged):
        other, _ = wrapped(views=["d", "c", "b", "a"])
        for name in "dc":
            other.view_prompts[name].bottleneck = Bottleneck(other.host.widths, 2)
        add_head(other, clips, "a")
        nn.Sequential(other).load_state_dict({f"0.{name}": t for name, t in given.items()})
        for view in (None, *"abcd"):
            assert_equal(other(clips, view), model(clips, view), 1e-4)
    assert torch.equal(state["view_prompts.by_id.1.tokens.0"], model.view_prompts["b"].tokens["0"])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": ["front", "side", "wrist"]}, "views are 'front', 'side', 'top', but"),
        ({"joint": "sum"}, "joint='mean'"),
        ({"classes": ["y", "x"]}, "another order"),
    ],
)
def test_a_state_dict_of_other_views_is_refused(options, message, strict):
    state = wrapped(classes=["x", "y"])[0].state_dict()
    with pytest.raises(InputError, match=message):
        wrapped(**{"classes": ["x", "y"]} | options)[0].load_state_dict(state, strict=strict)


def test_a_state_dict_with_no_names_loads_row_by_row():
    model, clips = with_added_views(VIEWS, ["head"])
    state = {name: p.detach() + 0.1 for name, p in model.named_parameters()}  # As first released.
    other, _ = with_added_views(VIEWS, ["head"])
    other.load_state_dict(state)
    for parameter in model.parameters():
        parameter.data += 0.1
    assert_equal(other(clips, "head"), model(clips, "head"))


@torch.no_grad()
def test_an_ema_copy_saves_only_what_trained(tmp_path):
    model, clips = wrapped("timm_vit")
    ema = copy.deepcopy(model).requires_grad_(False)
    pairs = list(zip(ema.state_dict().values(), model.state_dict().values(), strict=True))
    for _ in range(300):
        for average, value in pairs:
            average.copy_(0.99 * average + (1 - 0.99) * value)
    assert not torch.equal(ema.backbone.pos_embed, model.backbone.pos_embed)
    ema.save_pretrained(tmp_path)
    assert all(name.startswith("views.") for name in load_file(tmp_path / TENSORS))
    assert_equal(load_view_prompts(build("timm_vit")[0], tmp_path)(clips), ema(clips), 1e-4)

    model.backbone.blocks[0].mlp.fc1.weight[0, 0] *= 1.5
    model.backbone.norm.weight += 1e-6
    model.save_pretrained(tmp_path, overwrite=True)
    saved = {name for name in load_file(tmp_path / TENSORS) if name.startswith("backbone.")}
    assert saved == {"backbone.blocks.0.mlp.fc1.weight", "backbone.norm.weight"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_keeps_what_views_own_exact_and_the_host_whole(dtype, tmp_path):
    host, clips = build("timm_vit")
    model = wrap_with_view_prompts(host, VIEWS, classes=["x", "y"])
    model.add_view("wrist", rank=2)
    add_head(model, clips, "wrist")
    expected, owned = model(clips, "wrist"), copy.deepcopy(model.view_prompts["wrist"].state_dict())
    assert_equal(model.to(dtype)(clips.to(dtype), "wrist").float(), expected, 0.15)
    assert all(
        owned[n].equal(t.float()) for n, t in model.view_prompts["wrist"].state_dict().items()
    )
    model.save_pretrained(tmp_path)
    loaded = load_view_prompts(build("timm_vit")[0], tmp_path)
    assert_equal(pickle.loads(pickle.dumps(loaded))(clips, "wrist"), expected, 1e-2)
    assert model.unwrap()(clips.to(dtype)).dtype == dtype


def test_a_hook_runs_or_is_refused():
    model, clips = wrapped()
    expected, host = model(clips), model.backbone
    with host.blocks[1].mlp.register_forward_hook(lambda _, __, output: 0 * output):
        assert_differs(model(clips), expected)
    for module, name in ((host, "backbone"), (host.blocks[1].attn, "blocks.1.attn")):
        hook = module.register_forward_hook(lambda *_: None)
        with hook, pytest.raises(InputError, match=f"'{name}' would never run"):
            model(clips)
    for module in model.modules():  # As a profiler does.
        module.register_forward_hook(lambda *_: None)
    assert_equal(model(clips), expected)


def test_an_offloaded_host_is_refused(tmp_path):
    from accelerate import cpu_offload

    model, clips = wrapped("videomae")
    host = cpu_offload(model.backbone, "cpu")
    for attempt in (
        lambda: model(clips),
        lambda: model.save_pretrained(tmp_path),
        lambda: wrap_with_view_prompts(host),
        lambda: wrap_with_view_prompts(host, num_tokens=0),
    ):
        with pytest.raises(InputError, match="offloaded"):
            attempt()


@pytest.mark.parametrize(
    "change",
    [parametrizations.weight_norm, partial(prune.l1_unstructured, name="weight", amount=9)],
)
def test_a_parametrised_or_pruned_host_works(change, tmp_path):
    hosts = [build()[0] for _ in range(2)]
    for host in hosts:
        change(host.blocks[0].attn.qkv)
    model, clips = wrap_with_view_prompts(hosts[0], VIEWS), build()[1]
    steps(model, torch.optim.SGD(model.parameters(), 0.1), clips, VIEWS)
    model.save_pretrained(tmp_path)
    assert_equal(load_view_prompts(hosts[1], tmp_path)(clips), model(clips))
    change(model.backbone.blocks[1].attn.qkv)
    with pytest.raises(InputError, match=r"no longer has 'blocks\.1\.attn\.qkv\.weight'"):
        model.save_pretrained(tmp_path, overwrite=True)


class Halves(nn.DataParallel):
    """`nn.DataParallel`'s own cutting, replicas and threads, with the CPU for both devices."""

    dim = 0

    def forward(self, *args, **kwargs):
        from torch.nn.parallel import scatter_gather

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scatter_gather.Scatter, "apply", lambda _, __, dim, x: x.chunk(2, dim))
            shares = zip(*self.scatter(args, kwargs, [0, 1]), strict=True)
        replica = self.module._replicate_for_data_parallel()
        with ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(lambda s: replica(*s[0], **s[1]), shares)))


@pytest.mark.parametrize("cross_view", ["sampled", "all", "partial"])
def test_data_parallel_gives_the_same_loss(cross_view):
    model, clips = wrapped()
    losses = []
    for outer in (model, Halves(model)):
        torch.manual_seed(0)
        losses.append(
            view_tuning_loss(outer, clips, LABELS, VIEWS, weight=9, cross_view=cross_view)
        )
    assert_equal(*losses)
    with model.prompts_disabled():
        assert_equal(Halves(model)(clips), model.backbone(clips))
