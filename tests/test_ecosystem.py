"""peft, torch.compile, export and transformers' Trainer."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend

from pov_prompts import InputError, load_view_prompts, view_tuning_loss, wrap_with_view_prompts
from tests.hosts import HOSTS, VIEWS, assert_differs, assert_equal, build, tensor_of, wrapped

LABELS = torch.tensor([0, 3, 1])
TARGETS = r".*\.(qkv|q|v|query|value|q_proj|v_proj)"


def train_a_step(model, clips):
    """Take one step, and give the names of the parameters that it changed."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3)
    view_tuning_loss(model.train(), clips, LABELS, VIEWS).backward()
    optimizer.step()
    model.eval()
    return [name for name, p in model.named_parameters() if not torch.equal(p, before[name])]


def with_lora(name, order):
    """The model to train, and the wrapped model inside it."""
    host, clips = build(name)
    config = {"r": 2, "lora_alpha": 6, "target_modules": TARGETS}
    if order == "lora first":
        host = get_peft_model(host, LoraConfig(**config))
    model = outer = wrap_with_view_prompts(host, VIEWS)
    if order == "prompts first":
        outer = get_peft_model(model, LoraConfig(**config, modules_to_save=["view_prompts"]))
    if order == "add_lora":
        model.add_lora(2)
    return outer, model, clips


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("order", ["lora first", "prompts first", "add_lora"])
def test_lora_and_prompts_train_save_load_and_merge_together(name, order, tmp_path):
    outer, model, clips = with_lora(name, order)
    changed = train_a_step(outer, clips)
    assert (
        {"lora_" in n for n in changed} == {"view_prompts" in n for n in changed} == {True, False}
    )
    assert all("lora_" in n or "view_prompts" in n for n in changed)
    expected, host = outer(clips, view="side"), build(name)[0]
    bare = host(clips)

    model.save_pretrained(tmp_path / "apart")
    loaded = load_view_prompts(host, tmp_path / "apart")
    assert_equal(loaded(clips, "side"), expected)
    for index, merged in enumerate((loaded, model)):
        merged.merge_lora()
        assert not any("lora_" in n for n, _ in merged.named_parameters())
        merged.save_pretrained(tmp_path / str(index))
        assert_equal(load_view_prompts(host, tmp_path / str(index))(clips, "side"), expected, 1e-4)
    assert_equal(host(clips), bare)


def test_pefts_own_save_load_and_merge_work(tmp_path):
    outer, _, clips = with_lora("torchvision_v2", "prompts first")
    train_a_step(outer, clips)
    outer.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(wrap_with_view_prompts(build()[0], VIEWS), tmp_path)
    assert_equal(loaded.merge_and_unload()(clips, "top"), outer(clips, view="top"), 1e-4)


def test_an_adapter_loads_on_a_backbone_that_has_the_same_lora(tmp_path):
    model, _, clips = with_lora("torchvision_v2", "lora first")
    train_a_step(model, clips)
    model.save_pretrained(tmp_path)
    fresh = with_lora("torchvision_v2", "lora first")[1].unwrap()
    assert_equal(load_view_prompts(fresh, tmp_path)(clips), model(clips))


def test_lora_that_an_adapter_cannot_hold_is_never_dropped_silently(tmp_path):
    host = get_peft_model(build()[0], LoraConfig(target_modules=["qkv"], use_dora=True))
    with pytest.raises(InputError, match="merge_lora"):
        wrap_with_view_prompts(host).save_pretrained(tmp_path)


@pytest.mark.parametrize("name", HOSTS)
def test_compiling_gives_one_graph_for_any_view_ids(name):
    torch.compiler.reset()
    model, clips = wrapped(name)
    model.add_view("head", rank=2)
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for ids in torch.tensor([[0, 1, 2], [3, 2, 0]]):
        assert_equal(compiled(clips, ids), model(clips, ids))
    assert counter.frame_count == 1
    with pytest.raises(RuntimeError, match="Unknown view"):
        compiled(clips, torch.tensor([0, 4, 0]))


def test_a_compiled_model_trains_switches_off_and_saves_the_same_keys(tmp_path):
    torch.compiler.reset()
    model, clips = wrapped(train_head=True)
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    losses = [
        view_tuning_loss(m, clips, LABELS, VIEWS, cross_view="all") for m in (model, compiled)
    ]
    prompts = list(model.view_prompts.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss, prompts) for loss in losses))
    with torch.no_grad():
        assert_differs(compiled(clips), model.backbone(clips))
        with model.prompts_disabled():
            assert_equal(compiled(clips), model.backbone(clips))
    model.save_pretrained(tmp_path / "plain")
    compiled.save_pretrained(tmp_path / "compiled")
    plain, other = (load_file(f / "adapter_model.safetensors") for f in tmp_path.iterdir())
    torch.testing.assert_close(plain, other)


@pytest.mark.parametrize("name", HOSTS)
def test_torch_export_keeps_the_view_an_input(name):
    model, clips = wrapped(name)
    program = torch.export.export(model, (clips, torch.tensor([0, 1, 2]))).module()
    ids = torch.tensor([2, 0, 0])
    assert_equal(tensor_of(program(clips, ids)), model(clips, ids))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_trainer_recomputes_activations_and_its_checkpoint_loads_by_name(tmp_path):
    from transformers import Trainer, TrainingArguments

    model, clips = wrapped("videomae")
    items = [{"pixel_values": clip, "labels": 1, "view": 1} for clip in clips]
    names = ("activation_checkpointing", "gradient_checkpointing")
    recompute = {next(n for n in names if n in TrainingArguments.__dataclass_fields__): True}
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], **recompute)
    Trainer(model, arguments, train_dataset=items).train()
    assert model.gradient_checkpointing
    other, _ = wrapped("videomae", views=VIEWS[::-1])
    other.load_state_dict(load_file(tmp_path / "checkpoint-1/model.safetensors"))
    assert_equal(other(clips, "top"), model(clips, "top"))
