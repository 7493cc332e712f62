"""Finding a model's host from its class, without importing any host library."""

from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.hosts.pytorchvideo_mvit import PytorchvideoMViT
from pov_prompts.hosts.slowfast_mvit import SlowFastMViT
from pov_prompts.hosts.timm_mvit import TimmMViT, TimmVideoMViT
from pov_prompts.hosts.timm_vit import TimmEva, TimmViT
from pov_prompts.hosts.torchvision_mvit import TorchvisionMViT
from pov_prompts.hosts.transformers_image import CLIP, DINOv2, DINOv3, SigLIP, ViT
from pov_prompts.hosts.transformers_video import VJEPA2, TimeSformer, VideoMAE, ViViT

_HOSTS: dict[str | type, type[Host]] = {
    "torchvision.MViT": TorchvisionMViT,
    "pytorchvideo.MultiscaleVisionTransformers": PytorchvideoMViT,
    "slowfast.MViT": SlowFastMViT,
    "timm.MultiScaleVit": TimmMViT,
    "timm.VisionTransformer": TimmViT,
    "timm.Eva": TimmEva,
    "transformers.VideoMAEForVideoClassification": VideoMAE,
    "transformers.VideoMAEModel": VideoMAE,
    "transformers.VivitForVideoClassification": ViViT,
    "transformers.VivitModel": ViViT,
    "transformers.TimesformerForVideoClassification": TimeSformer,
    "transformers.TimesformerModel": TimeSformer,
    "transformers.VJEPA2ForVideoClassification": VJEPA2,
    "transformers.VJEPA2Model": VJEPA2,
    "transformers.ViTForImageClassification": ViT,
    "transformers.ViTModel": ViT,
    "transformers.Dinov2ForImageClassification": DINOv2,
    "transformers.Dinov2Model": DINOv2,
    "transformers.Dinov2WithRegistersForImageClassification": DINOv2,
    "transformers.Dinov2WithRegistersModel": DINOv2,
    "transformers.DINOv3ViTModel": DINOv3,
    "transformers.CLIPForImageClassification": CLIP,
    "transformers.CLIPVisionModel": CLIP,
    "transformers.CLIPVisionModelWithProjection": CLIP,
    "transformers.CLIPVisionTransformer": CLIP,
    "transformers.SiglipForImageClassification": SigLIP,
    "transformers.SiglipVisionModel": SigLIP,
    "transformers.SiglipVisionTransformer": SigLIP,
    "pov_prompts.FramewiseVideo": Framewise,
    "pov_prompts.VideoMViT": TimmVideoMViT,
}
_FAMILIES = (
    "the MViTs of torchvision, pytorchvideo, PySlowFast and timm; timm's VisionTransformer and "
    "Eva; and transformers' VideoMAE, ViViT, TimeSformer, V-JEPA 2, ViT, DINOv2, DINOv3 and the "
    "vision towers of CLIP and SigLIP"
)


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
            return host.variant(without_peft(model))
    raise InputError(
        f"{_name(model_class)} cannot take view prompts. These can: {_FAMILIES}. If one of them is "
        "inside your model, wrap that part, before any torch.compile or DDP. To add a family, "
        "subclass pov_prompts.Host and call pov_prompts.register_host. Or give any model views "
        "without prompts: wrap_with_view_prompts(model, num_tokens=0)."
    )


def host_of(model: nn.Module) -> Host:
    return host_type_of(model)(without_peft(model))
