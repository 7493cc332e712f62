"""Linear layers in eight bits, on ONNX Runtime. They change results, and only run when asked.

Each layer is a graph of one node, so nothing has to be exported and every host and view works.
Weights get a scale for each output, and inputs one for each call.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pov_prompts._utils.extras import naming_extras

_LEVELS = 63  # Without VNNI, pairs of products are summed in 16 bits, and 127 would overflow.
_FEWEST_PRODUCTS = 2**22  # Below this, the call costs more than it saves.

_active = threading.local()


def in_int8() -> bool:
    return getattr(_active, "now", False)


@naming_extras()
def _session(weight: Tensor, bias: Tensor | None) -> Any:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    weight = weight.detach().float()
    scales = weight.abs().amax(1).clamp_min(1e-30) / _LEVELS
    constants = {
        "levels": (weight / scales[:, None]).round().char().T.contiguous(),
        "scales": scales,
        "bias": torch.zeros_like(scales) if bias is None else bias.detach().float(),
    }
    inputs = ["x", "levels", "scales", "", "bias"]
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeMatMul", inputs, ["y"], domain="com.microsoft")],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    operators = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=operators, ir_version=8)
    options = onnxruntime.SessionOptions()
    # Each layer is its own session, and would otherwise get its own thread pool and memory arena.
    # Callers run batches in parallel instead.
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


class Int8Layers(TorchFunctionMode):
    """Inside `with`, linear layers over tokens run in eight bits, unless gradients are on.

    Any number of threads may enter one instance. It converts each weight once, so none may change
    while it is in use.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sessions: dict[Tensor, Any] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Int8Layers:
        _active.now = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _active.now = False
        super().__exit__(*error)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and (output := self._linear(*args, **kwargs or {})) is not None:
            return output
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if type(weight) is not nn.Parameter or not input.is_cpu or torch.is_grad_enabled():
            return None
        if input.ndim < 3 or input.numel() * len(weight) < _FEWEST_PRODUCTS:
            return None
        with self._lock:
            if weight not in self._sessions:
                self._sessions[weight] = _session(weight, bias)
        x = input.detach().float().contiguous().numpy()
        output = torch.from_numpy(self._sessions[weight].run(None, {"x": x})[0])
        autocast = torch.is_autocast_enabled("cpu")
        return output.to(torch.get_autocast_dtype("cpu") if autocast else input.dtype)
