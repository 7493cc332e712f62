"""An imitated CUDA device, which computes real values on the CPU and is as strict as a real one.

A tensor is "on the device" if its storage carries a mark. Like CUDA, the imitation refuses to mix
such a tensor with one on the CPU, to pin it, to hand it to NumPy, or to fill it from a CPU
generator. Autocast is not imitated, and a backward pass is not checked.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.autograd import _engine_run_backward as _run_backward
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")

_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_MAY_MIX |= {"backward", "grad", "is_set_to"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_WAITING = {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__"}
_CONVERTING = {"as_tensor", "asarray", "tensor"}


def _is_marked(tensor):
    with torch._C.DisableTorchFunction():
        is_plain = tensor.layout == torch.strided and tensor.is_cpu
        return is_plain and getattr(tensor.untyped_storage(), "imitated", False)


def _marked(tensor):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().imitated = True
    return tensor


def _moved(tensor, to_device):
    if _is_marked(tensor) == to_device:
        return tensor
    return _marked(tensor.clone()) if to_device else tensor.clone()


def _spelled_out(args):
    """The arguments of `to`, with a tensor replaced by its device and type."""
    if not (args and isinstance(like := args[0], Tensor)):
        return args
    return CUDA if _is_marked(like) else like.device, like.dtype, *args[1:]


class Generator(torch.Generator):
    """A CPU generator that says it is of the device it was made for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)


class Device(TorchFunctionMode):
    """Counts in `waits` the calls that would wait for the device's queue."""

    waits, strict = 0, True

    def run_backward(self, *args, **kwargs):
        """Checkpointed layers run again here, and must see the device that they saw before."""
        strict, self.strict = self.strict, False  # Autograd's own tensors carry no mark.
        try:
            with self:
                return _run_backward(*args, **kwargs)
        finally:
            self.strict = strict

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name in ("__get__", "__set__"):
            return self._attribute(func, *args)
        if name in ("_parse_to", "device"):
            return func(*_spelled_out(args), **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = any(map(_is_marked, tensors))
        self.waits += there and name in _WAITING
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if there and name in ("pin_memory", "numpy", "__array__") and not kwargs.get("force"):
            raise RuntimeError(f"{name} only takes CPU tensors, but this one is on cuda:0.")
        if name == "pin_memory":
            return args[0].clone()
        if there and self.strict and name not in _MAY_MIX | _CONVERTING:
            self._refuse_mixing(name, args, tensors)
        if asked := kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if there else kwargs["device"]
        if (generator := kwargs.get("generator")) and (generator.device.type == "cuda") != there:
            raise RuntimeError(f"{name} got a generator of another device, {generator.device}.")
        result = func(*args, **kwargs)
        if asked and name in _CONVERTING and isinstance(args[0], Tensor):
            return _moved(result, there)
        if name in _MAY_MIX or (asked and not there):
            return result
        if asked and name in _CONVERTING:  # It may share a NumPy array's memory.
            result = result.clone()
        for output in tree_leaves(result) if there else ():
            if isinstance(output, Tensor):
                _marked(output)
        return result

    def _attribute(self, func, tensor, *value):
        name, result = func.__self__, func(tensor, *value)
        name = getattr(name, "__name__", "")
        if value or not _is_marked(tensor):
            return result
        if name == "grad" and result is not None:
            return _marked(result)
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(name, result)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            return _moved(tensor, name == "cuda")
        device, dtype, _, layout = torch._C._nn._parse_to(*_spelled_out(args), **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        there = _is_marked(tensor) if device is None else device.type == "cuda"
        layout = layout or torch.preserve_format
        return _moved(tensor.to(dtype=dtype, copy=copy, memory_format=layout), there)

    def _refuse_mixing(self, name, args, tensors):
        """CUDA takes a scalar from the CPU, and an index or an assigned value."""
        if name in _INDEXING:
            mixed = not _is_marked(args[0]) and any(
                _is_marked(x) and x.ndim for x in tree_leaves(args[1]) if isinstance(x, Tensor)
            )
            if name == "__setitem__" and _is_marked(args[0]) and isinstance(args[2], Tensor):
                by_tensor = any(isinstance(x, Tensor) and x.ndim for x in tree_leaves(args[1]))
                mixed = by_tensor and args[2].ndim and not _is_marked(args[2])
        else:
            mixed = any(x.ndim and not _is_marked(x) for x in tensors)
            changed = tensors[0] if name.endswith("_") and not name.endswith("__") else None
            mixed |= isinstance(changed, Tensor) and not _is_marked(changed)
        if mixed:
            raise RuntimeError(
                f"{name} expected all tensors on one device, but got cuda:0 and cpu."
            )


@contextmanager
def imitated_cuda(*, default=False):
    """Inside this block, the machine has one card. With `default`, it is torch's default device."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (6, 1),  # So "auto" means float32.
        "get_arch_list": ["sm_60"],
        "get_device_name": "Imitation",
        "mem_get_info": (2**33, 2**33),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_rng_state": None,
        "set_rng_state": None,
        "is_current_stream_capturing": False,
    }
    with pytest.MonkeyPatch.context() as patch, Device() as device:
        patch.delenv("POV_PROMPTS_DEVICE", raising=False)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch.autograd, "_engine_run_backward", device.run_backward)
        # A checkpoint notes each tensor's device inside an operator, where the mark is not seen.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", Tensor.size)
        # Optimisers ask it for the real device's stream.
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        with CUDA if default else nullcontext():
            yield device
