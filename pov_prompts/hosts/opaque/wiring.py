"""What is known about the inside of an opaque model, and the first guess at its classifier."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

from torch import nn

from pov_prompts._utils.errors import InputError, listed

MAX_NAMED = 64

_HEAD_NAMES = ("head", "fc", "classifier")
_INSIDE_PEFT = re.compile(r"\.(base_layer|lora_[AB]|modules_to_save|original_module)\b.*")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By path, in the order of definition. A layer that peft has wrapped counts as one."""
    paths = [n for n, module in model.named_modules() if n and isinstance(module, nn.Linear)]
    return {name: model.get_submodule(name) for name in (_INSIDE_PEFT.sub("", p) for p in paths)}


@dataclass
class Wiring:
    """Where an opaque model's classifier and features are.

    The first forward pass fills this in, and it is saved with the adapter.

    Attributes:
        classifier: The path of the linear layer behind the main output. It starts as a guess.
        committed: Whether that layer was named, replaced or made to train, so that a wrong guess
            is an error and cannot be corrected.
        features: The modules whose outputs a head reads. With none, they are found automatically.
        descriptor: The version of the head's input. Version 1, of adapter format 3, ignores frames
            folded into the batch, and corrects the output after a final log-softmax or sigmoid.
        is_linear: Whether the logits are the classifier's outputs, or a mean of them.
        time_major: Whether folded frames are in the order `[T * B]`, not `[B * T]`.
        ending: `"log_softmax"` or `"sigmoid"`, if the model ends in one.
        sources: What a head reads, in words.
    """

    classifier: str | None = None
    committed: bool = False
    features: list[str] = field(default_factory=list)
    descriptor: int = 2
    is_linear: bool | None = None
    time_major: bool | None = None
    ending: str | None = None
    sources: list[str] = field(default_factory=list)

    def check(self, model: nn.Module) -> None:
        """Raise unless the modules that this names are in `model`."""
        _check_names(self.features, [name for name, _ in model.named_modules() if name], "module")
        if self.classifier is not None:
            _check_names([self.classifier], list(linear_layers(model)), "linear layer")
        if len(self.features) > MAX_NAMED:
            raise InputError(f"A head can read at most {MAX_NAMED} named modules.")
        if self.descriptor not in (1, 2):
            raise InputError(f"Unknown descriptor {self.descriptor}. Upgrade pov-prompts.")


def _check_names(names: Iterable[str], known: list[str], what: str) -> None:
    for name in names:
        if name not in known:
            near = get_close_matches(str(name), known, 10, 0)
            raise InputError(f"The model has no {what} {name!r}. The closest are {listed(near)}.")


def guess_classifier(model: nn.Module, num_classes: int | None = None) -> str | None:
    """The linear layer that is defined last or named as a head, and is in no repeated block.

    Of several layers on the same features, such as for verbs and nouns, one with `num_classes`
    outputs is preferred.
    """
    modules = dict(model.named_modules())
    counts = Counter(type(module) for module in modules.values())
    blocks = tuple(
        f"{name}."
        for name, module in modules.items()
        if name and counts[type(module)] > 1 and "container" not in type(module).__module__
    )
    linear = {n: m for n, m in reversed(linear_layers(model).items()) if not n.startswith(blocks)}
    last = [_INSIDE_PEFT.sub("", n) for n, module in modules.items() if module._parameters][-1:]
    guess = next((n for n in linear if n in last or n.partition(".")[0] in _HEAD_NAMES), None)
    if guess is None or num_classes in (linear[guess].in_features, linear[guess].out_features):
        return guess
    wanted = (linear[guess].in_features, num_classes)
    return next((n for n, m in linear.items() if (m.in_features, m.out_features) == wanted), guess)
