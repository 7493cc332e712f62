"""Each special kernel runs where it should, nowhere else, and gives the stock result."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pov_prompts.kernels import cpu, machine
from pov_prompts.kernels.cpu import fast_kernels
from pov_prompts.kernels.depthwise import depthwise_conv
from pov_prompts.kernels.recompute import max_pool
from tests.hosts import HOSTS, MVIT_VARIANTS, wrapped

AMD_AVX512 = {"sse4a", "avx512", "avx512_bf16"}
ONEDNN = "_linear_pointwise"
x86 = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="these kernels are for x86")


class Operators(TorchDispatchMode):
    """Counts the operators that really run."""

    def __init__(self):
        super().__init__()
        self.ran = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ran[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


@pytest.fixture
def newer_cpu(monkeypatch):
    """oneDNN's float32 kernel is right on any x86, and only slower on some."""
    monkeypatch.setattr(machine, "FEATURES", machine.FEATURES | {"sse4a", "avx512"})
    monkeypatch.setattr(cpu, "_FEWEST_PRODUCTS", 0)


def tuning_step(model, clips):
    """The output and the prompts' gradients, and the operators that gave them."""
    with Operators() as operators:
        output = model(clips, [0, 1, 2])
        gradients = torch.autograd.grad(output.square().sum(), [*model.view_prompts.parameters()])
    return [output, *gradients], operators.ran


@x86
@pytest.mark.parametrize(
    ("features", "redirected"),
    [(AMD_AVX512, True), ({"sse4a", "avx2"}, False), ({"avx512", "amx_bf16"}, False)],
)
def test_float32_goes_to_onednn_only_on_amd_with_avx512(features, redirected, monkeypatch):
    monkeypatch.setattr(machine, "FEATURES", features)
    x = torch.randn(512, 128)
    with Operators() as operators, fast_kernels(x):
        nn.Linear(128, 128)(x)
    assert (ONEDNN in operators.ran) == redirected


@x86
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_redirected_linear_layers_give_autograds_results(bias, half, newer_cpu):
    if half and "avx512_bf16" not in machine.FEATURES:
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    layer, x = nn.Linear(128, 96, bias), torch.randn(4, 128, 200).mT.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        expected, inputs = layer(x), (x, *layer.parameters())
        with fast_kernels(x):
            found = layer(x)
    assert found.grad_fn.name() == "_LinearBackward"
    ours, theirs = (torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected))
    for first, second in zip((found, *ours), (expected, *theirs), strict=True):
        assert first.dtype == second.dtype
        assert (first - second).norm() <= (1e-2 if half else 1e-5) * second.norm()


@pytest.mark.parametrize("stand_in", [None, lambda x, weight: x])
def test_a_missing_or_changed_private_operator_falls_back(stand_in, newer_cpu, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, ONEDNN, stand_in, raising=False)
    monkeypatch.setattr(cpu, "_onednn_works", cpu._onednn_works.__wrapped__)
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    with fast_kernels(x):
        found = layer(x)
    assert found.equal(layer(x))


@x86
@pytest.mark.parametrize("name", [*list(HOSTS)[:4], *MVIT_VARIANTS])
def test_the_switch_leaves_stock_operators_and_the_same_result(name, newer_cpu, monkeypatch):
    model, clips = wrapped(name)
    found, special = tuning_step(model, clips)
    monkeypatch.setattr(machine, "ENABLED", False)
    expected, stock = tuning_step(model, clips)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
    assert special[ONEDNN] and special["scatter_add_"]
    assert not stock[ONEDNN] and not stock["scatter_add_"] and not stock["flip"]


def test_the_switch_and_the_older_cpu_are_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("POV_PROMPTS_KERNELS", "off")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    code = "from pov_prompts.kernels.machine import *; print(ENABLED, 'avx512' in str(FEATURES))"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"False"]


@x86
@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"is_causal": True}])
def test_bfloat16_attention_is_within_rounding_of_float64(options, monkeypatch):
    monkeypatch.setattr(machine, "FEATURES", AMD_AVX512)
    q, k, v, grad = torch.randn(4, 2, 3, 40, 16, generator=torch.Generator().manual_seed(0))
    inputs = [x.bfloat16().requires_grad_() for x in (q, k, v)]
    with Operators() as operators, fast_kernels(q):
        found = F.scaled_dot_product_attention(*inputs, **options)
    assert operators.ran["bmm"] == (0 if "is_causal" in options else 2)
    expected = F.scaled_dot_product_attention(*(x.double() for x in inputs), **options)
    ours, theirs = (torch.autograd.grad(y, inputs, grad.to(y)) for y in (found, expected))
    for first, second in zip((found, *ours), (expected, *theirs), strict=True):
        assert (first.double() - second).norm() <= 0.015 * second.norm()


def test_a_batch_cut_into_pieces_gives_the_same_outputs_and_gradients(monkeypatch):
    model, clips = wrapped()
    expected, whole = tuning_step(model, clips)
    monkeypatch.setattr(cpu, "_MOST_VALUES", 2500)
    found, cut = tuning_step(model, clips)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert cut["gelu"] > whole["gelu"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*(st.integers(1, most) for most in (9, 4, 4))), min_size=2, max_size=3))
def test_depthwise_gradients_are_autograds(axes):
    size, kernel, stride = zip(*axes, strict=True)
    padding = [k // 2 for k in kernel]
    x = torch.randn(2, 3, *size, dtype=torch.double, requires_grad=True)
    weight = torch.randn(3, 1, *kernel, dtype=torch.double, requires_grad=True)
    found = depthwise_conv(x, weight, stride, padding)
    expected = (F.conv3d if len(axes) == 3 else F.conv2d)(x, weight, None, stride, padding, 1, 3)
    assert found.grad_fn.name() == "_DepthwiseBackward"
    grad = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(y, (x, weight), grad) for y in (found, expected))
    torch.testing.assert_close((found, *ours), (expected, *theirs))


@pytest.mark.parametrize(
    ("pool", "grid"),
    [
        (nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)), (2, 7, 6)),
        (nn.MaxPool2d(3, 2, ceil_mode=True), (200, 170)),  # Past the reach of 16-bit indices.
    ],
)
def test_max_pool_gradients_are_autograds(pool, grid):
    x = torch.randn(2, *grid, 3).movedim(-1, 1).requires_grad_()
    found, expected = max_pool(x, pool), pool(x)
    assert found.grad_fn.name() == "_MaxPoolBackward"
    ours, theirs = (torch.autograd.grad(y.square().sum(), x) for y in (found, expected))
    torch.testing.assert_close((found, *ours), (expected, *theirs))


@pytest.mark.parametrize("name", [*list(HOSTS)[:4], *MVIT_VARIANTS])
def test_a_frozen_mvit_keeps_less_for_the_same_gradients(name, monkeypatch, newer_cpu):
    model, clips = wrapped(name)

    def step():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss = model(clips, [0, 1, 2]).square().sum()
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept}
        return sum(sizes.values()), torch.autograd.grad(loss, [*model.view_prompts.parameters()])

    recompute, found = step()
    monkeypatch.setattr("pov_prompts.kernels.recompute._runs_eager_backward", lambda x: False)
    plain, expected = step()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert recompute < 0.9 * plain


def test_layers_before_the_first_prompt_run_once_for_all_passes():
    model, clips = wrapped(level=[1, 3])
    views, sizes = torch.tensor([[0, 1, 2], [1, 2, 0]]), []
    expected = torch.cat([model(clips, ids) for ids in views])
    for block in model.backbone.blocks[:2]:
        block.norm1.register_forward_hook(lambda _, given, output: sizes.append(len(output)))
    torch.testing.assert_close(model(clips, views), expected, atol=1e-5, rtol=1e-5)
    assert sizes == [3, 6]
