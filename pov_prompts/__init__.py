"""View prompts make a video transformer work from cameras that it was never trained on."""

from typing import TYPE_CHECKING, Any

from pov_prompts._utils.lazy import import_name

if TYPE_CHECKING:
    from pov_prompts._utils.errors import InputError
    from pov_prompts.adaptation.camera import adapt
    from pov_prompts.adaptation.result import Adaptation
    from pov_prompts.adaptation.suggest import suggest_labels
    from pov_prompts.backbones.preprocessing import Preprocessing
    from pov_prompts.hosts.base import Host
    from pov_prompts.hosts.registry import register_host
    from pov_prompts.method.losses import (
        cross_view_loss,
        information_maximization_loss,
        view_tuning_loss,
    )
    from pov_prompts.method.masking import MaskPrompts
    from pov_prompts.method.prompts import JointPrompt
    from pov_prompts.model.backbone import load_backbone
    from pov_prompts.model.export import export_onnx
    from pov_prompts.model.load import load_pretrained, load_view_prompts, merge_adapters
    from pov_prompts.model.prompted import PromptedModel
    from pov_prompts.model.sharing import load_cameras
    from pov_prompts.model.wrap import wrap_with_view_prompts
    from pov_prompts.training.appearance import CameraCheck, check_camera
    from pov_prompts.training.calibration import set_threshold
    from pov_prompts.training.evaluation import Evaluation, evaluate
    from pov_prompts.training.frozen import train_frozen
    from pov_prompts.training.intervals import Gain, paired_gain
    from pov_prompts.training.live import Answer, Stream

__all__ = [
    "Adaptation",
    "Answer",
    "CameraCheck",
    "Evaluation",
    "Gain",
    "Host",
    "InputError",
    "JointPrompt",
    "MaskPrompts",
    "Preprocessing",
    "PromptedModel",
    "Stream",
    "adapt",
    "check_camera",
    "cross_view_loss",
    "evaluate",
    "export_onnx",
    "information_maximization_loss",
    "load_backbone",
    "load_cameras",
    "load_pretrained",
    "load_view_prompts",
    "merge_adapters",
    "paired_gain",
    "register_host",
    "set_threshold",
    "suggest_labels",
    "train_frozen",
    "view_tuning_loss",
    "wrap_with_view_prompts",
]

_HOMES = {
    "CameraCheck": "training.appearance",
    "check_camera": "training.appearance",
    "set_threshold": "training.calibration",
    "Evaluation": "training.evaluation",
    "evaluate": "training.evaluation",
    "Answer": "training.live",
    "Stream": "training.live",
    "Gain": "training.intervals",
    "paired_gain": "training.intervals",
    "export_onnx": "model.export",
    "train_frozen": "training.frozen",
    "suggest_labels": "adaptation.suggest",
    "Adaptation": "adaptation.result",
    "adapt": "adaptation.camera",
    "Host": "hosts.base",
    "InputError": "_utils.errors",
    "JointPrompt": "method.prompts",
    "MaskPrompts": "method.masking",
    "Preprocessing": "backbones.preprocessing",
    "PromptedModel": "model.prompted",
    "cross_view_loss": "method.losses",
    "information_maximization_loss": "method.losses",
    "load_backbone": "model.backbone",
    "load_cameras": "model.sharing",
    "load_pretrained": "model.load",
    "load_view_prompts": "model.load",
    "merge_adapters": "model.load",
    "register_host": "hosts.registry",
    "view_tuning_loss": "method.losses",
    "wrap_with_view_prompts": "model.wrap",
}


def __getattr__(name: str) -> Any:
    return import_name(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__
