"""Caching a backbone's features on disk, keyed by everything that they depend on."""

import hashlib
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.identity import job_hash
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items

FILE = "features-1.sqlite"
"""Raise its number whenever a release computes other features for the same clip and weights."""

Columns = dict[str, Tensor]


def _bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest_of(leaves: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            digest.update(_bytes(leaf))
            leaf = (leaf.shape, leaf.dtype)
        digest.update(repr(leaf).encode())
    return digest.hexdigest()


def item_keys(items: Items, indices: Sequence[int]) -> list[str]:
    """A cache key for each item: from the data set's `keys_of`, or else a hash of the item."""
    if hasattr(items, "keys_of"):
        return items.keys_of(indices)
    keys = []
    for index in indices:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # As when the item is read for the model.
            keys.append(digest_of(tree_leaves(items[index])))
    return keys


def _checksum(tensor: Tensor) -> tuple[int, ...]:
    """The sum of the bit patterns, which is exact and far quicker than a hash of the weights."""
    kind = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return *tensor.shape, int(tensor.detach().flatten().view(kind).sum(dtype=torch.int32))


def backbone_key(model: PromptedModel) -> str:
    """A cache key for the backbone.

    A known host's classifier is left out, so cached features stay valid when the classes change.
    """
    host, wiring = model.host, model.wiring
    head = () if model.is_opaque else f"{host.classifier_name}."
    state = host.model.state_dict().items()
    weights = {
        n: _checksum(t) for n, t in state if isinstance(t, Tensor) and not n.startswith(head)
    }
    modules = host.model.named_modules()
    layers = [
        (type(m).__name__, m.extra_repr()) for n, m in modules if not f"{n}.".startswith(head)
    ]
    return job_hash(weights, layers, host.classifies_motion, wiring and wiring.features)


@torch.no_grad()
def prompts_key(model: PromptedModel, view: str | None) -> str:
    """A cache key for a view's prompts. Views with no tokens or bottleneck adapter share one."""
    prompts = model.view_prompts
    if not model._prompts_on():
        return digest_of(())
    bottleneck = None if view is None else prompts[view].bottleneck
    own = [] if bottleneck is None else bottleneck.parameters()
    return digest_of([*prompts(prompts.ids(view, 1))[0].values(), *own])


class FeatureStore:
    """Rows of float32 columns in one SQLite file, which several processes may use at once."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.path, self.names = folder / FILE, names

    def _run(self, statement: str, rows: Iterable[Sequence[Any]]) -> list[Any]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as base, base:
                base.execute("PRAGMA page_size = 65536")
                base.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, data BLOB)")
                return [base.execute(statement, row).fetchone() for row in rows]
        except sqlite3.Error as error:
            raise InputError(f"The cache {self.path} cannot be used: {error}.") from error

    def get(self, keys: Sequence[str]) -> tuple[list[int], Columns]:
        """The indices into `keys` of the rows that are stored, and those rows."""
        select = "SELECT data FROM rows WHERE key = ?"
        found = [self._run(select, ([name + key] for key in keys)) for name in self.names]
        places = [place for place, parts in enumerate(zip(*found, strict=True)) if all(parts)]
        return places, {
            name: torch.frombuffer(
                bytearray().join(column[place][0] for place in places), dtype=torch.float32
            ).view(len(places), -1)
            for name, column in zip(self.names, found, strict=True)
            if places
        }

    def put(self, keys: Sequence[str], columns: Columns) -> None:
        rows = (
            (name + key, _bytes(row.float()))
            for name in self.names
            for key, row in zip(keys, columns[name], strict=True)
        )
        self._run("INSERT OR REPLACE INTO rows VALUES (?, ?)", rows)
