"""What a wrapped model is made of."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.hosts import Host
from pov_prompts.hosts.opaque.host import Opaque
from pov_prompts.hosts.registry import without_peft
from pov_prompts.method import stored_views
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.model.baseline import Baseline
from pov_prompts.model.claim import Claim


class ModelParts(nn.Module):
    """The state of a `PromptedModel`, which documents it. Saving and training need only this."""

    def __init__(
        self,
        backbone: nn.Module,
        host: Host,
        view_prompts: ViewPrompts,
        masks: MaskPrompts | None,
        baseline: Baseline,
        claim: Claim,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.view_prompts = view_prompts
        self.masks = masks
        self.baseline = baseline
        self.claim = claim
        self.classes: list[str] | None = None
        self.class_parts: list[list[str]] | None = None
        self.preprocessing: Preprocessing | None = None
        self._host_type = type(host)
        self.wiring = host.wiring if isinstance(host, Opaque) else None

    @property
    def host(self) -> Host:
        model = without_peft(self.backbone)
        return self._host_type(model) if self.wiring is None else Opaque(model, self.wiring)

    @property
    def views(self) -> list[str]:
        return list(self.view_prompts.views)

    @property
    def is_opaque(self) -> bool:
        """Whether the backbone is of no known family, and so runs through its own `forward`."""
        return self._host_type is Opaque

    @property
    def gives_embeddings(self) -> bool:
        """Whether the backbone is known to have no classifier."""
        return not self.is_opaque and isinstance(self.host.classifier, nn.Identity | None)

    def unwrap(self) -> nn.Module:
        """Give back the host, with the modes and `requires_grad` flags that it came with."""
        return self.claim.release()

    def own_weights(self) -> None:
        """Copy the classifier and the trainable backbone weights, so that nothing shares them.

        Call this before changing those in place, if another wrapper may share the backbone.
        """
        classifier = self.host.classifier
        head = set() if classifier is None else set(classifier.parameters())
        for parameter in self.backbone.parameters():
            if parameter.requires_grad or parameter in head:
                parameter.data = parameter.data.clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move or cast the claimed backbone too, since it shares parameters with its twin."""
        super()._apply(fn, recurse)
        if self.claim.backbone is not self.backbone:
            self.claim.backbone._apply(fn, recurse)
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
        for name, own in self.backbone.named_parameters(f"{prefix}backbone"):
            # Loading writes in place, and another wrapper may share a frozen weight's memory.
            if name in state and not own.requires_grad and not own.equal(state[name].to(own)):
                own.data = own.data.clone()
        super()._load_from_state_dict(state, prefix, *others)
