"""Marking a backbone as in use, so that two wrappers of it never change each other.

The first wrapper works on the backbone itself, and marks its modules. A later one finds the marks
and works on a *twin*: a copy that shares only the memory of frozen weights.
"""

from typing import Any

from torch import nn

from pov_prompts.model.twins import independent_twin

_MARK = "_has_view_prompts"


class Undo:
    """The modes and `requires_grad` flags of a module, so that they can be put back."""

    def __init__(self, module: nn.Module) -> None:
        self.flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        self.modes = [(part, part.training) for part in module.modules()]

    def restore(self) -> None:
        for parameter, flag in self.flags:
            parameter.requires_grad_(flag)
        for module, mode in self.modes:
            module.training = mode


class Claim:
    """One wrapper's use of a backbone. As a context manager, it is released if the block raises.

    Attributes:
        given: The backbone that the caller passed.
        backbone: The one that the wrapper may freeze, move and train.
    """

    def __init__(self, given: nn.Module, classifier: nn.Module | None) -> None:
        is_taken = any(_MARK in vars(module) for module in given.modules())
        self.given = given
        self.backbone = independent_twin(given, classifier) if is_taken else given
        self.undo: Undo | None = Undo(self.backbone)
        for module in self.backbone.modules():
            vars(module)[_MARK] = True

    def release(self) -> nn.Module:
        """Restore the backbone's modes and flags, and return it.

        Only the first call restores anything, since another wrapper may have claimed it by the
        second.
        """
        if self.undo is not None:
            self.undo.restore()
            unmark(self.backbone)
        self.undo = None
        return self.given

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self.release()

    def __getstate__(self) -> dict[str, Any]:
        """Leave `given` out of copies and pickles, since it may be another wrapper's backbone."""
        return vars(self) | {"given": self.backbone}


def unmark(backbone: nn.Module) -> None:
    for module in backbone.modules():
        vars(module).pop(_MARK, None)
