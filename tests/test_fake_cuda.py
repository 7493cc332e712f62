"""The default model's memory, on CUDA tensors that have shapes but no values.

Autograd cannot run backwards on them, so this covers each part up to the start of that pass.
"""

import weakref
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pov_prompts import load_backbone, wrap_with_view_prompts
from pov_prompts.hosts.pooling import relative
from pov_prompts.method.losses import information_maximization_loss
from pov_prompts.runs.settings import KINETICS
from pov_prompts.runs.train import FINE_TUNING
from pov_prompts.training import gradients
from pov_prompts.training.inference import model_input
from pov_prompts.training.loop import Objective, Schedule, _Batches
from pov_prompts.training.objectives import LearnActions
from pov_prompts.training.runtime import Runtime

CARD, CONTEXT = 6 * 10**9, 5 * 10**8


class Memory(TorchDispatchMode):
    """The bytes of the CUDA tensors that are alive, and the pooling convolutions' layouts."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak, self.depthwise_layouts = {}, 0, 0, set()

    def free(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if func is torch.ops.aten.convolution.default and args[-1] > 1:
            self.depthwise_layouts.add(args[0].is_contiguous())
        for tensor in tree_leaves(output):
            if (
                isinstance(tensor, torch.Tensor)
                and id(held := tensor.untyped_storage()) not in self.sizes
            ):
                self.sizes[id(held)] = held.nbytes()
                weakref.finalize(held, self.free, id(held))
                self.now += held.nbytes()
        self.peak = max(self.peak, self.now)
        return output


class Compares(Objective):
    divisible = False

    def __init__(self, model):
        super().__init__()
        self.model, self.parts = model.requires_grad_(True), 0

    def encode(self, batch):
        rows = self.model.features_and_logits(model_input(self.model, batch["clip"]), "a")
        self.parts += 1
        if self.parts == 5:  # These alone would not fit together, and the rest are the same.
            raise Fitted
        return rows[1:]

    def loss(self, logits):
        return information_maximization_loss(logits)


class Fitted(Exception):
    """Ends the step, once enough of it has gone forward."""


class FakeCard(Runtime):
    """Only the model's work is faked, since shuffling and reading need real values."""

    def __init__(self):
        super().__init__("float32", 0, device="cpu")
        self.device = torch.device("cuda", 0)
        self.fake, self.memory = FakeTensorMode(allow_non_fake_inputs=True), Memory()

    @contextmanager
    def seeded(self, seed):
        with self.fake, self.memory:
            yield

    def to_device(self, batch):
        with self.seeded(0):
            return {
                name: torch.empty(
                    x.shape, dtype=x.dtype, device=self.device, requires_grad=x.requires_grad
                )
                for name, x in batch.items()
                if x is not None
            }


def stop(loss):
    raise Fitted


@pytest.fixture(scope="module")
def default_model():
    backbone, preprocessing = load_backbone(KINETICS, pretrained=False)
    return wrap_with_view_prompts(backbone, ["a", "b"], preprocessing=preprocessing)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this PyTorch has no CUDA")
@pytest.mark.parametrize("compares", [False, True])
def test_the_default_batch_fits_a_card_of_6_gb(compares, default_model, monkeypatch):
    model, preprocessing = deepcopy(default_model), default_model.preprocessing
    size, card = FINE_TUNING.batch_size, FakeCard()
    labels = torch.zeros(size, dtype=torch.long)
    objective = Compares(model) if compares else LearnActions(model, labels, 0.1, whole=True)
    for module in objective.train().modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update(card.to_device(tensors))
    weights = card.memory.now
    monkeypatch.setattr(gradients, "free_bytes", lambda _: CARD - CONTEXT - card.memory.now)
    monkeypatch.setattr(relative, "_cached_layout", relative._layout)
    clip = torch.zeros(preprocessing.num_frames, 3, *preprocessing.size, dtype=torch.uint8)
    items = [{"clip": clip, "index": index} for index in range(size)]
    batches = _Batches(objective, items, Schedule(1, size, 1e-3), card, None)
    with pytest.raises(Fitted):
        batches.backward(0, stop)
    gradients_and_moments = 3 * weights
    assert 10**9 < card.memory.peak < CARD - CONTEXT - gradients_and_moments
    assert card.memory.depthwise_layouts == {True}
