"""What a wrapped model is made of, and which wrapped models are alive."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.hosts import Host
from pov_prompts.hosts.opaque import Opaque
from pov_prompts.hosts.registry import without_peft
from pov_prompts.method import stored_views
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.model.baseline import Baseline
from pov_prompts.model.twins import twin_of
from pov_prompts.model.undo import Undo

_alive: "WeakSet[ModelParts]" = WeakSet()
_lock = threading.Lock()


class ModelParts(nn.Module):
    """All that saving and training need to know of a `PromptedModel`, which describes them."""

    def __init__(
        self,
        backbone: nn.Module,
        host_type: type[Host],
        view_prompts: ViewPrompts,
        masks: MaskPrompts | None,
        baseline: Baseline,
        undo: Undo,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.view_prompts = view_prompts
        self.masks = masks
        self.baseline = baseline
        self.undo = undo
        self.classes: list[str] | None = None
        self.class_parts: list[list[str]] | None = None
        self.preprocessing: Preprocessing | None = None
        self._host_type = host_type
        self._set_alive(True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_alive(True)

    def _set_alive(self, alive: bool) -> None:
        with _lock:
            (_alive.add if alive else _alive.discard)(self)

    @property
    def host(self) -> Host:
        return self._host_type(without_peft(self.backbone))

    @property
    def views(self) -> list[str]:
        return list(self.view_prompts.views)

    @property
    def is_opaque(self) -> bool:
        """Whether the backbone is of no known family, and so runs whole."""
        return self._host_type is Opaque

    @property
    def gives_embeddings(self) -> bool:
        """Whether the backbone is known to have no classifier."""
        return not self.is_opaque and isinstance(self.host.classifier, nn.Identity | None)

    def unwrap(self) -> nn.Module:
        """Give back the host, with the modes and `requires_grad` flags that it came with."""
        self._set_alive(False)
        backbone = self.undo.backbone
        thawed = {p for p, flag in self.undo.flags if flag and not p.requires_grad}
        for other in holders_of(backbone):
            if frozen := thawed.intersection(other.backbone.parameters()):
                other.backbone = twin_of(other.backbone, aliased=frozen)
        return self.undo.restore()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Shared weights move for all who hold them, so their own heads and prompts go along."""
        super()._apply(fn, recurse)
        moved = set(self.backbone.parameters())
        for model in holders_of(self.backbone):
            if model is not self:
                nn.Module._apply(model, fn, recurse)
            given = model.undo.backbone
            if given is not model.backbone and not moved.isdisjoint(given.parameters()):
                given._apply(fn, recurse)
        return self

    def get_extra_state(self) -> Tensor:
        return stored_views.encode(self.classes)

    def set_extra_state(self, state: Tensor | None) -> None:
        stored = None if state is None else stored_views.decode(state)
        places = {name: index for index, name in enumerate(stored or ())}
        if stored != self.classes and any(
            places.get(name, index) != index for index, name in enumerate(self.classes or ())
        ):
            raise InputError("The state_dict has the model's classes in another order.")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.setdefault(prefix + stored_views.KEY, None)
        super()._load_from_state_dict(state, prefix, *others)


def living_models() -> list[ModelParts]:
    """The wrapped models in this process, copies included, that have not been unwrapped."""
    with _lock:
        return list(_alive)


def holders_of(backbone: nn.Module) -> list[ModelParts]:
    """The living models that use any parameter of `backbone`."""
    parameters = set(backbone.parameters())
    return [m for m in living_models() if not parameters.isdisjoint(m.backbone.parameters())]
