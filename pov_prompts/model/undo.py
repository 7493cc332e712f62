"""What wrapping changes on a backbone, so that it can be put back."""

from torch import nn


class Undo:
    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self.flags = [(parameter, parameter.requires_grad) for parameter in backbone.parameters()]
        self.modes = [(module, module.training) for module in backbone.modules()]

    def restore(self) -> nn.Module:
        for parameter, flag in self.flags:
            parameter.requires_grad_(flag)
        for module, mode in self.modes:
            module.training = mode
        return self.backbone
