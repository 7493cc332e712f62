"""A run as an ONNX model."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import new_file
from pov_prompts.method.losses import logits_of
from pov_prompts.runs.run import Run


class _FromPixels(nn.Module):
    def __init__(self, run: Run, view: str | None) -> None:
        super().__init__()
        self.model = run.model.for_view(view)
        self.preprocessing = run.preprocessing

    def forward(self, clips: Tensor) -> Tensor:
        return logits_of(self.model(self.preprocessing(clips)))


def export_onnx(run: Run, path: Path, view: str | None = None, *, overwrite: bool = False) -> None:
    """Write a model from `clips`, uint8 `[B, T, 3, H, W]` for any B, to `logits`.

    The file is kept only if onnxruntime agrees with PyTorch, on another batch size than was traced.
    """
    import onnxruntime

    model, shape = _FromPixels(run, view).cpu().eval(), run.preprocessing
    generator = torch.Generator().manual_seed(0)
    clips = torch.randint(256, (3, shape.num_frames, 3, *shape.size), generator=generator).byte()
    with new_file(path, overwrite=overwrite) as temporary, torch.no_grad():
        program = torch.onnx.export(
            model,
            (clips[:2],),
            input_names=["clips"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
        assert program is not None
        notes = {"classes": run.model.classes, "view": view, "preprocessing": asdict(shape)}
        program.model.metadata_props.update({key: json.dumps(v) for key, v in notes.items()})
        program.save(temporary, external_data=False)
        session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
        found, expected = torch.tensor(session.run(None, {"clips": clips.numpy()})[0]), model(clips)
        if not torch.allclose(found, expected, atol=1e-3, rtol=1e-3):
            gap = (found - expected).abs().max()
            raise InputError(f"The ONNX model's logits are off by {gap:.2g}, so it was not kept.")
