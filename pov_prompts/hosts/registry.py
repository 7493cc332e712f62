"""Finding a model's host from its class, without importing any host library."""

from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.hosts.pytorchvideo_mvit import PytorchvideoMViT
from pov_prompts.hosts.timm_mvit import TimmMViT, TimmVideoMViT
from pov_prompts.hosts.timm_vit import TimmEva, TimmViT
from pov_prompts.hosts.torchvision_mvit import TorchvisionMViT
from pov_prompts.hosts.transformers_video import VideoMAE, ViViT

_HOSTS: dict[str | type, type[Host]] = {
    "torchvision.MViT": TorchvisionMViT,
    "pytorchvideo.MultiscaleVisionTransformers": PytorchvideoMViT,
    "timm.MultiScaleVit": TimmMViT,
    "timm.VisionTransformer": TimmViT,
    "timm.Eva": TimmEva,
    "transformers.VideoMAEForVideoClassification": VideoMAE,
    "transformers.VideoMAEModel": VideoMAE,
    "transformers.VivitForVideoClassification": ViViT,
    "transformers.VivitModel": ViViT,
    "pov_prompts.FramewiseVideo": Framewise,
    "pov_prompts.VideoMViT": TimmVideoMViT,
}


def _name(model_class: type) -> str:
    return f"{model_class.__module__.partition('.')[0]}.{model_class.__name__}"


def register_host(model_class: type[nn.Module], host: type[Host]) -> None:
    """Let `wrap_with_view_prompts` take instances of `model_class` and of its subclasses."""
    _HOSTS[model_class] = host


def without_peft(model: nn.Module) -> nn.Module:
    """The model inside a `peft.PeftModel`, whose LoRA layers it holds; any other model as it is."""
    inner = getattr(model, "get_base_model", None)
    return model if inner is None else inner()


def host_type_of(model: nn.Module) -> type[Host]:
    model_class = type(without_peft(model))
    for ancestor in model_class.__mro__:
        if host := _HOSTS.get(ancestor) or _HOSTS.get(_name(ancestor)):
            return host
    known = ", ".join(key if isinstance(key, str) else _name(key) for key in _HOSTS)
    raise InputError(
        f"{_name(model_class)} cannot take view prompts. These can: {known}. If one of them is "
        "inside your model, wrap that part, before any torch.compile or DDP. To add a family, "
        "subclass pov_prompts.Host and call pov_prompts.register_host."
    )


def host_of(model: nn.Module) -> Host:
    return host_type_of(model)(without_peft(model))
