"""One view of a wrapped model as an ONNX file."""

import copy
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, brief
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.files import PathLike, new_file
from pov_prompts.method.losses import logits_of
from pov_prompts.model.claim import Undo
from pov_prompts.model.prompted import PromptedModel

MAX_BYTES = 2**31
"""What one ONNX file can hold."""


class _OneView(nn.Module):
    """Takes the tensors of the model's input as a flat list, and gives its main output."""

    def __init__(self, model: PromptedModel, view: str | None, shape: Any, pixels: bool) -> None:
        super().__init__()
        self.model, self.shape = model.for_view(view), shape
        self.preprocessing = model.preprocessing if pixels else None

    def forward(self, tensors: list[Tensor]) -> Tensor:
        inputs = tree_unflatten(tensors, self.shape)
        return logits_of(self.model(self.preprocessing(inputs) if self.preprocessing else inputs))


def _random_input(model: PromptedModel) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if (clip := model.preprocessing) is not None:
        return torch.randint(256, (3, clip.num_frames, 3, *clip.size), generator=generator).byte()
    if model.is_opaque:
        raise InputError("This model's input is unknown. Pass a batch of it as example=.")
    return torch.randn(3, *model.host.trial_shape, generator=generator)


def _named_inputs(example: Any) -> tuple[dict[str, Tensor], Any]:
    """Three rows of each tensor in `example`, named by its keys; and how they nest."""
    leaves, shape = tree_flatten_with_path(example)
    inputs = {}
    for path, leaf in leaves:
        if not (isinstance(leaf, Tensor) and leaf.ndim and len(leaf)):
            raise InputError("The example must be a batch: a tensor, or lists and dicts of them.")
        keys = [getattr(k, "key", getattr(k, "name", getattr(k, "idx", ""))) for k in path]
        name = ".".join(map(str, keys if keys and isinstance(keys[0], str) else ["clips", *keys]))
        rows = leaf.detach().cpu()[torch.arange(3) % len(leaf)]
        inputs[name] = rows.float() if rows.is_floating_point() else rows
    return inputs, shape


def _traced(module: nn.Module, inputs: dict[str, Tensor], output: str) -> Any:
    import onnx

    axes = ["batch", *[torch.export.Dim.DYNAMIC] * (len(inputs) - 1)]  # Only one may be named.
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.onnx.export(
                module,
                ([tensor[:2] for tensor in inputs.values()],),
                path := str(Path(folder, "model.onnx")),
                input_names=list(inputs),
                output_names=[output],
                verbose=False,
                dynamic_shapes=([{0: axis} for axis in axes],),
            )
        except (RuntimeError, TypeError) as error:
            cause = brief(error.__cause__ or error)
            raise InputError(f"PyTorch cannot export this model to ONNX: {cause}") from error
        return onnx.load(path)


@naming_extras()
@torch.no_grad()
@cpu_by_default()
def export_onnx(
    model: PromptedModel,
    path: PathLike,
    view: str | None = None,
    *,
    example: Any = None,
    overwrite: bool = False,
) -> None:
    """Write one view, or the joint prompt, in float32 and for any batch size.

    The file is kept only if onnxruntime agrees with PyTorch, on another batch size than was traced.
    Its input is `clips`: uint8 `[B, T, 3, H, W]` if the model has its preprocessing, and else the
    host's own input. Its output is `logits`, or `output` if it is not known to have classes.

    Args:
        example: A batch of the model's own input, which the file then takes in place of pixels.
            Each tensor of a list or dict becomes an input, named `clips.0` or by its key.
    """
    import onnx
    import onnxruntime

    pixels = example is None and model.preprocessing is not None
    inputs, shape = _named_inputs(_random_input(model) if example is None else example)
    weights = [t for t in model.state_dict().values() if t.is_floating_point()]
    if 4 * sum(tensor.numel() for tensor in weights) >= MAX_BYTES:
        raise InputError("In float32 this model is over the 2 GB that an ONNX file can hold.")
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in weights):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    has_classes = model.classes or not (model.is_opaque or model.gives_embeddings)
    preprocessing = asdict(model.preprocessing) if pixels and model.preprocessing else None
    notes = {"classes": model.classes, "view": view, "preprocessing": preprocessing}

    with new_file(path, overwrite=overwrite) as temporary:
        modes = Undo(model)
        try:
            module = _OneView(model, view, shape, pixels).eval()
            expected = module(list(inputs.values()))
            graph = _traced(module, inputs, "logits" if has_classes else "output")
        finally:
            modes.restore()
        onnx.helper.set_model_props(graph, {key: json.dumps(note) for key, note in notes.items()})
        temporary.write_bytes(graph.SerializeToString())
        try:
            session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
            feed = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
            found = torch.tensor(session.run(None, feed)[0])
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        except Exception as error:  # onnxruntime's errors have no other common base.
            problem = "The ONNX model does not give PyTorch's output, so it was not kept"
            raise InputError(f"{problem}: {brief(error)}") from error
