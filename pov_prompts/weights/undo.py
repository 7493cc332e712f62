"""What wrapping changes on a backbone, so that it can be put back."""

from torch import nn

from pov_prompts.hosts import host_of


class Undo:
    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self.flags = [(parameter, parameter.requires_grad) for parameter in backbone.parameters()]
        self.modes = [(module, module.training) for module in backbone.modules()]
        self.replaced_classifier: nn.Module | None = None

    def restore(self) -> nn.Module:
        if self.replaced_classifier is not None:
            host_of(self.backbone).set_classifier(self.replaced_classifier)
        for parameter, flag in self.flags:
            parameter.requires_grad_(flag)
        for module, mode in self.modes:
            module.training = mode
        return self.backbone
