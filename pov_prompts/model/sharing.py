"""Moving cameras from one model to another on the same backbone, whatever their classes."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.hub import Source
from pov_prompts.adapters.folder import Adapter
from pov_prompts.backbones.weights.names import named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot, same_fingerprint
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.model.load import stored_prompts
from pov_prompts.model.prompted import PromptedModel


def take_cameras(
    model: PromptedModel, theirs: ViewPrompts, names: Sequence[str], *, with_heads: bool
) -> None:
    """Add copies of these views to `model`, all of them or none."""
    ours = model.view_prompts
    if taken := [name for name in names if name in ours.views]:
        raise InputError(f"The model already has a view named {listed(taken)}. Rename it first.")
    if (ours.num_tokens, ours.widths) != (theirs.num_tokens, theirs.widths):
        raise InputError(
            f"The cameras {listed(names)} have {theirs.num_tokens} tokens at layers "
            f"{list(theirs.widths)}. Give the model the same, with num_tokens= and level=."
        )
    width = getattr(model.host.classifier, "in_features", None)
    for name in names:
        if width and (alignment := theirs[name].alignment) is not None:
            alignment.check(D=width)
    for name in names:
        view = copy.deepcopy(theirs[name])
        if not with_heads:
            view.head = view.rejection = None
        model.add_view(name)
        ours[name] = view


def _has_same_features(model: PromptedModel, adapter: Adapter) -> bool:
    """Whether the model has the weights that the adapter was made on, but for its classifier."""
    head, carried = f"{model.host.classifier_name}.", adapter.group("backbone")
    weights = {n: t for n, t in named_weights(model.backbone).items() if not n.startswith(head)}
    now, base = Snapshot.of(weights), model.baseline.snapshot
    if Snapshot.of({n: t for n, t in carried.items() if not n.startswith(head)}).changed_since(now):
        return False
    # The adapter's fingerprint covers its base's classifier, unless it carries one of its own.
    bases = [now] if now.changed_since(base) else [now, base]
    stated = adapter.config.fingerprint
    return any(same_fingerprint(stated, one.fingerprint(without=carried)) for one in bases)


def load_cameras(model: PromptedModel, source: PathLike, **hub_options: Any) -> list[str]:
    """Add the cameras of someone's adapter to `model`, which keeps its own classes and classifier.

    Each added camera brings its prompts and its feature alignment, which know no classes, and
    leaves its head behind. Returns the cameras' names.

    Args:
        source: A folder or Hub repository, with an adapter for the same backbone and clip shape.
        **hub_options: `revision`, `token`, `subfolder` and `local_files_only`.
    """
    adapter = Adapter.read(Source(os.fspath(source), **hub_options))
    prompts = stored_prompts(adapter, model.host)[0]
    if not _has_same_features(model, adapter):
        raise InputError(
            f"{source} was made on other backbone weights, or for another clip shape, so its "
            "cameras would not suit this model."
        )
    added = [(name, view) for name, view in prompts.items() if name not in prompts.sources]
    names = [n for n, view in added if view.bottleneck or view.alignment or view.tokens_moved]
    if not names:
        raise InputError(f"{source} has no added camera with prompts or an alignment of its own.")
    take_cameras(model, prompts, names, with_heads=False)
    return names
