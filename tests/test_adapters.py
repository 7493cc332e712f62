"""Saving and loading: everything, or an error that changes nothing."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from pov_prompts import (
    InputError,
    load_pretrained,
    load_view_prompts,
    merge_adapters,
    wrap_with_view_prompts,
)
from pov_prompts._utils.files import new_file
from pov_prompts.method.corrections import ViewHead
from tests.hosts import HOSTS, VIEWS, assert_differs, assert_equal, build, wrapped

TENSORS = "adapter_model.safetensors"
HEAD = {"top": ["head"]}
STORED = Path(__file__).parent / "stored"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    wrapped(classes=["x", "y", "z"])[0].save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", HOSTS)
def test_only_the_prompts_are_saved_and_they_come_back(name, tmp_path):
    model, clips = wrapped(name)
    model.save_pretrained(tmp_path)
    assert set(contents(tmp_path)) == {TENSORS, "config.json", "README.md"}
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    assert all(key.startswith("views.") for key in load_file(tmp_path / TENSORS))
    loaded = load_view_prompts(build(name)[0], tmp_path)
    assert_equal(loaded(clips, [None, "top", "side"]), model(clips, [None, "top", "side"]))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    views=st.lists(st.text(min_size=1), min_size=1, max_size=3, unique=True),
    level=st.lists(st.integers(0, 3), min_size=1),
    rank=st.integers(0, 2),
    num_tokens=st.integers(1, 4),
    joint=st.sampled_from(["mean", "sum"]),
)
def test_any_adapter_round_trips(tmp_path_factory, rank, **options):
    model, clips = wrapped(**options)
    model.add_view("added later", rank=rank)
    for parameter in model.view_prompts["added later"].parameters():
        parameter.data.normal_()
    folder = tmp_path_factory.mktemp("adapter")
    model.save_pretrained(folder)
    loaded = load_view_prompts(build()[0], folder)
    assert loaded.views == [*options["views"], "added later"]
    views = [None, options["views"][-1], "added later"]
    assert_equal(loaded(clips, views), model(clips, views))


@pytest.mark.parametrize("name", [*HOSTS, "timm_vit_headless"])
def test_the_head_and_its_class_names_travel_with_the_prompts(name, tmp_path):
    model, clips = wrapped(name, classes=["wave", "NA", "007"])
    nn.init.normal_(model.host.classifier.weight)
    model.requires_grad_(False).save_pretrained(tmp_path)
    host = build(name)[0]
    before = host(clips)
    torch.manual_seed(123)
    loaded = load_view_prompts(host, tmp_path)
    assert loaded.classes == ["wave", "NA", "007"]
    assert_equal(loaded(clips), model(clips))
    assert loaded.unwrap() is host
    assert_equal(host(clips), before)


def test_any_backbone_weight_that_changed_is_saved(tmp_path):
    model, clips = wrapped()
    model.backbone.norm.weight.data *= 2
    model.save_pretrained(tmp_path)
    assert [key for key in load_file(tmp_path / TENSORS) if "views" not in key] == [
        "backbone.norm.weight"
    ]
    assert_equal(load_view_prompts(build()[0], tmp_path)(clips), model(clips))


def test_the_base_is_checked(saved):
    with pytest.raises(InputError, match="base weights differ"):
        load_view_prompts(build(seed=1)[0], saved)
    assert load_view_prompts(build(seed=1)[0], saved, check_base=False).views == VIEWS
    with pytest.raises(InputError, match="is for a TorchvisionMViT"):
        load_view_prompts(build("timm_mvit")[0], saved, check_base=False)
    with pytest.raises(InputError, match="load_view_prompts"):
        load_pretrained(saved)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_base_check_survives_a_cast(saved, dtype):
    assert load_view_prompts(build()[0].to(dtype), saved).views == VIEWS
    with pytest.raises(InputError, match="base weights differ"):
        load_view_prompts(build(seed=1)[0].to(dtype), saved)


@pytest.mark.parametrize("key", ["views.by_id.0.tokens.1", "backbone.head.1.bias"])
def test_a_renamed_key_is_named_and_nothing_changes(saved, key):
    tensors = load_file(saved / TENSORS)
    tensors[f"{key}x"] = tensors.pop(key)
    save_file(tensors, saved / TENSORS)
    host, clips = build()
    with pytest.raises(InputError, match=key.removeprefix("backbone.") + "x"):
        load_view_prompts(host, saved)
    assert all(p.requires_grad for p in host.parameters())
    assert_equal(host(clips), build()[0](clips))


def stored_host():
    """The stored adapters' base and three copies of a clip. Seeds differ between releases."""
    host, state = build()[0], load_file(STORED / "host.safetensors")
    clips = state.pop("clip").float().expand(3, -1, -1, -1, -1)
    host.load_state_dict(state)
    return host, clips


def test_an_adapter_of_format_1_gives_the_logits_that_it_gave_then():
    host, clips = stored_host()
    model = load_view_prompts(host, STORED / "adapter-v1", check_base=False)
    assert (model.views, model.classes) == ([*VIEWS, "head"], ["x", "y", "z"])
    logits = model(clips, ["top", "head", None])
    expected = [[-0.0543, 0.1717, 0.0436], [-0.0774, 0.0514, 0.0258], [-0.0505, 0.1742, 0.0273]]
    assert_equal(logits, torch.tensor(expected), 1e-3)


def test_an_adapter_of_format_2_gives_the_logits_that_it_gave_then():
    host, clips = stored_host()
    model = load_view_prompts(host, STORED / "adapter-v2")
    assert model.preprocessing.crop and not model.preprocessing.flip and model.masks.kind == "soft"
    expected = [[-0.9339, -1.658, 0.3714], [-1.1908, -1.7045, 1.0031], [-0.7209, -1.2902, 0.5183]]
    assert_equal(model(clips, ["top", "head", None]), torch.tensor(expected), 1e-3)


def test_an_adapter_of_format_3_gives_the_logits_that_it_gave_then():
    """A head is only as stable as the descriptor that it reads."""
    host, clips = stored_host()
    model = load_view_prompts(host, STORED / "adapter-v3")
    expected = [[-0.0543, 0.1717, 0.0436], [0.1491, -0.1817, -0.866], [-0.0505, 0.1742, 0.0273]]
    assert_equal(model(clips, ["top", "head", None]), torch.tensor(expected), 1e-3)


def test_a_run_of_format_2_keeps_its_bottleneck_and_warm_start(tmp_path):
    from pov_prompts.runs.run import Run

    run = Run.load(STORED / "run-v2")
    assert run.settings and run.metrics and run.footprint
    run.save(tmp_path)
    pixels = (torch.arange(4 * 3 * 32 * 32) * 7 % 251).view(1, 4, 3, 32, 32).byte()
    expected = [
        [-0.12241, -0.17042],
        [-0.21663, -0.1502],
        [-0.13492, -0.15896],
        [-0.16945, -0.14538],
    ]
    for model in (run.model, load_pretrained(tmp_path)):
        assert model.preprocessing.crop and not model.preprocessing.flip
        model.add_view("d")
        model.view_prompts["d"].bottleneck = model.view_prompts.starter
        logits = model(model.preprocessing(pixels)[[0] * 4], ["a", "c", None, "d"])
        assert_equal(logits, torch.tensor(expected), 1e-4)


def add_head(model, clips, view):
    _, outputs, descriptors = model.read(clips, describe=True)
    weight = torch.randn(outputs.shape[1], descriptors.shape[1]) / 20
    model.view_prompts[view].head = ViewHead(weight, weight[:, 0], torch.tensor(0.5))


@pytest.mark.parametrize(
    ("parts", "tensors", "message"),
    [
        ({"nobody": ["head"]}, {}, "parts must be some of the views"),
        ({"top": ["forward"]}, {}, "must be among"),
        ("top", {}, "parts must be dict"),
        ({"top": ["head"], "side": ["head"]}, {}, "head of 'side' is unusable. It needs 'weight'"),
        ({}, {}, "Not in the model: 'views.by_id.2.head.bias'"),
        (HEAD, {"head.extra": torch.ones(1)}, "'extra'"),
        (HEAD, {"head.gain": torch.ones(2)}, r"gain has shape \[2\], not \[\]"),
        (HEAD, {"head.bias": torch.ones(4)}, r"bias has shape \[4\], not \[5\]"),
        (HEAD, {"head.bias": torch.ones(5).long()}, "floating-point"),
        (HEAD, {"head.bias": torch.full([5], torch.inf)}, "not finite"),
        (HEAD, {"head.weight": torch.ones(5, 9000)}, "limit of 7,552"),
        (HEAD, {"head.weight": torch.ones(5, 7)}, "for 7 descriptor values"),
        (HEAD, {"head.weight": torch.ones(1, 7), "head.bias": torch.ones(1)}, "for 1 outputs"),
        (
            {"top": ["head", "statistics"]},
            {"statistics.mean": torch.ones(3), "statistics.deviation": torch.ones(3)},
            "for 3 features",
        ),
    ],
)
def test_a_strangers_head_is_refused_at_loading(tmp_path, parts, tensors, message):
    model, clips = wrapped()
    add_head(model, clips, "top")
    model.save_pretrained(tmp_path)
    config, stored = tmp_path / "config.json", load_file(tmp_path / TENSORS)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"parts": parts}))
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    save_file(stored | {f"views.by_id.2.{n}": t for n, t in tensors.items()}, tmp_path / TENSORS)
    with pytest.raises(InputError, match=message):
        load_view_prompts(build()[0], tmp_path)


def test_loading_into_a_wrapped_model_raises(saved):
    with pytest.raises(InputError, match="already has view prompts"):
        load_view_prompts(wrapped()[0], saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"starter_rank": 10**9}, "more prompts than"),
        ({"starter_rank": -1}, "starter_rank"),
        ({"views": "abc"}, "views"),
        ({"num_tokens": True}, "num_tokens must be int"),
        ({"num_tokens": 0}, "layers must be empty"),
        ({"fingerprint": {"float32": 1}}, "fingerprint"),
        ({"lora": {"a": 10**400}}, "too large"),
        ({"model_type": "pov-prompts-temporal"}, "temporal predict"),
        ({"num_tokens": 10**9}, "more prompts than"),
        ({"layers": [0, 1, 99]}, "level"),
        ({"ranks": {"top": 10**9}}, "more prompts than"),
        ({"dropout": 7}, "dropout"),
        ({"sources": ["nobody"]}, "sources"),
        ({"mask_size": 10**6, "mask_kind": "hard"}, "size"),
        ({"classes": ["only"]}, "1 classes"),
        ({"lora": {"nowhere": 1.0}}, "nowhere"),
        ({"auto_map": {"AutoModel": "evil.Model"}}, "auto_map"),
        ({"base": {"architecture": "timm/local-dir:/etc"}}, "not the name of a model"),
        ({"base": {"architecture": "mvit-tiny", "weights": "../other"}}, "not the name of a model"),
        (
            {
                "preprocessing": {
                    "num_frames": 10**6,
                    "size": [8, 8],
                    "mean": [0] * 3,
                    "std": [1] * 3,
                }
            },
            "frames",
        ),
    ],
)
def test_a_strangers_config_is_only_data(saved, change, message):
    config = saved / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_view_prompts(build()[0], saved)


@pytest.mark.parametrize("name", [TENSORS, "config.json"])
def test_a_truncated_or_missing_file_is_named(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=name):
        load_view_prompts(build()[0], saved)
    (saved / name).unlink()
    with pytest.raises(InputError, match=name):
        load_view_prompts(build()[0], saved)


def test_a_file_with_no_tensors_is_refused(saved):
    save_file({}, saved / TENSORS)
    with pytest.raises(InputError, match="no tensors"):
        load_view_prompts(build()[0], saved)


@pytest.mark.parametrize("values", [torch.zeros(0), torch.full((3, 2, 8), torch.nan)])
def test_a_failed_save_keeps_the_earlier_adapter(saved, values):
    before, model = contents(saved), wrapped()[0]
    with pytest.raises(InputError, match="already exists"):
        model.save_pretrained(saved)
    model.view_prompts[0].tokens["1"].data = values
    with pytest.raises(InputError, match=r"views\.by_id\.0\.tokens\.1"):
        model.save_pretrained(saved, overwrite=True)
    assert contents(saved) == before


def test_several_adapters_share_one_backbone_without_touching_each_other(tmp_path):
    expected = {}
    for name, classes in {"kitchen": ["a", "b"], "lab": list("vwxyz"), "plain": None}.items():
        model, clips = wrapped(classes=classes, train_head=bool(classes))
        if classes:
            nn.init.normal_(model.host.classifier.weight)
        model.save_pretrained(tmp_path / name)
        expected[name] = model(clips)
    host = build()[0]
    adapters = nn.ModuleDict({name: load_view_prompts(host, tmp_path / name) for name in expected})
    for name, output in expected.items():
        assert_equal(adapters[name](clips), output)
        assert (
            adapters[name].backbone.conv_proj.weight.data_ptr() == host.conv_proj.weight.data_ptr()
        )
    assert_differs(expected["lab"], expected["plain"])


def test_the_views_of_adapters_merge(tmp_path, saved):
    first, clips = wrapped(views=["a", "b"])
    second = wrap_with_view_prompts(build()[0], ["c"])
    second.add_view("d", rank=2)
    nn.init.normal_(second.view_prompts["d"].bottleneck.up[0])
    add_head(first, clips, "b")
    add_head(second, clips, "d")
    clash = wrapped(views=["a", "b"])[0]
    add_head(clash, clips, "b")
    clash.view_prompts["b"].head.gain += 1
    summed = wrap_with_view_prompts(build()[0], ["e"], joint="sum")
    for name, model in {"first": first, "second": second, "clash": clash, "sum": summed}.items():
        model.save_pretrained(tmp_path / name)
    merged = merge_adapters(build()[0], [tmp_path / "first", tmp_path / "second"])
    assert (merged.views, merged.view_prompts.sources) == (["a", "b", "c", "d"], ["a", "b", "c"])
    assert_equal(merged(clips, "b"), first(clips, "b"))
    assert_equal(merged(clips, ["c", "d", "d"]), second(clips, ["c", "d", "d"]))
    with pytest.raises(InputError, match="another view named 'b'"):
        merge_adapters(build()[0], [tmp_path / "first", tmp_path / "clash"])
    with pytest.raises(InputError, match="differ in their joint prompt's mode"):
        merge_adapters(build()[0], [tmp_path / "first", tmp_path / "sum"])
    with pytest.raises(InputError, match="differ in their head"):
        merge_adapters(build()[0], [tmp_path / "first", saved])


def test_the_card_says_what_views_own(tmp_path):
    model, clips = wrapped(num_tokens=0)
    model.add_view("wrist", rank=2)
    add_head(model, clips, "top")
    model.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "no prompts" in card and "tokens" not in card
    assert "| wrist | added | a bottleneck adapter of rank 2 |" in card
    assert "| top | source | a linear head" in card and "| side | source | nothing |" in card


def test_the_card_says_whose_tokens_were_trained(tmp_path):
    def card(model):
        model.save_pretrained(tmp_path, overwrite=True)
        return (tmp_path / "README.md").read_text()

    host, clips = stored_host()
    model = wrap_with_view_prompts(host, ["a", "b"])
    assert card(model).count("untrained tokens") == 2 and "prompt-tuning" not in card(model)
    model(clips, "b").square().sum().backward()
    torch.optim.AdamW(model.parameters(), 1e-3).step()
    model.add_view("c")
    for text in (card(model), card(load_view_prompts(host, tmp_path))):
        assert "| b | source | trained tokens |" in text and "prompt-tuning" in text
        assert "| a | source | untrained tokens |" in text and "added | untrained" in text
    assert "| top | source | tokens |" in card(load_view_prompts(host, STORED / "adapter-v3"))


def test_names_stay_text_on_the_card(tmp_path):
    wrapped(views=["<script>x</script>", "[a](http://b)|\n# c"])[0].save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert not any(markup in card for markup in ("<script", "](", "\n# c"))


def test_any_safetensors_writer_reports_a_full_disk_and_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="No space left"), new_file(tmp_path / "weights") as staged:
        staged.write_bytes(b"part")
        raise SafetensorError("No space left on device")
    assert not contents(tmp_path)
