"""Datasets, labels and groups as people write them, turned into what the library works with."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.memory import is_out_of_memory
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.reading import count_items, runtime_for
from pov_prompts.training.stages import modes_kept

UNLABELLED = -1
INPUT_KEYS = ("pixel_values_videos", "pixel_values", "video", "clip", "frames", "image", "input")
LABEL_KEYS = ("label", "labels")

Steps = tuple[Any, ...]
"""The path from an item to its input. A step is an index, a slice, a key or a list of keys."""


def _follow(item: Any, steps: Steps) -> Any:
    for step in steps:
        item = {key: item[key] for key in step} if isinstance(step, list) else item[step]
    return torch.as_tensor(item.copy()) if isinstance(item, np.ndarray) else item


@dataclass
class _Inputs:
    """Item i is the input inside `source[i]`."""

    source: Any
    steps: Steps

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return _follow(self.source[index], self.steps)


class _MappedInputs(_Inputs, Mapping):
    """The same for a mapping, which may lack some indices."""

    def __iter__(self) -> Iterator[int]:
        return iter(self.source)

    def __contains__(self, index: object) -> bool:
        return index in self.source


def _candidates(item: Any, arguments: Sequence[str]) -> Iterator[Steps]:
    """The parts of an item that could be the input, the largest first."""
    inner: list[Any] = []
    if isinstance(item, Mapping):
        unlabelled = [key for key in item if key not in LABEL_KEYS]
        if len(unlabelled) < len(item):  # A transformers model would compute its loss from them.
            yield (unlabelled,)
        yield ()
        if named := [key for key in unlabelled if key in arguments]:
            yield (named,)
        pictures = [key for key in unlabelled if getattr(item[key], "ndim", 0) >= 3]
        inner = [key for key in INPUT_KEYS if key in item] or pictures * (len(pictures) == 1)
    else:
        yield ()
        if isinstance(item, list | tuple) and item:
            yield from ((slice(count),) for count in range(len(item) - 1, 1, -1))
            inner = [0]
    for key in inner[:1]:
        yield from ((key, *steps) for steps in _candidates(item[key], arguments))


@torch.no_grad()
def _accepted(model: PromptedModel, item: Any, precision: str) -> Steps:
    """The largest part of an item that an opaque model runs on.

    A pair may be two inputs, as for SlowFast, or an input and its target. Only running the model
    tells which.
    """
    arguments: list[str] = []
    with suppress(TypeError, ValueError):  # A traced model has no signature.
        arguments = list(inspect.signature(model.backbone.forward).parameters)
    runtime, errors = runtime_for(model, precision), []
    with modes_kept(model), runtime.autocast():
        for steps in _candidates(item, arguments):
            try:
                model.eval()(runtime.to_device(default_collate([_follow(item, steps)])))
                return steps
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
    reasons = " Or: ".join(dict.fromkeys(map(brief, (errors[0], errors[-1]))))
    message = f"The model runs on neither an item nor a part of it: {reasons}"
    raise InputError(message) from errors[-1]


def inputs_of(
    model: PromptedModel, clips: Any, name: str = "clips", precision: str = "float32"
) -> Items:
    """A view of `clips` whose items are only the model's input, or `clips` if they already are.

    Args:
        clips: A tensor, a map-style `Dataset` or a mapping from index to item. An item is an
            input, a tuple that starts with one, or a dict that holds one.
        name: What messages call `clips`.
        precision: The precision of the trial call that finds which parts of an item an opaque model
            takes.
    """
    count_items(clips, name)
    is_mapping = isinstance(clips, Mapping)
    if is_mapping and not _is_index(key := next(iter(clips))):
        raise InputError(f"{name} must give an item for each index, but has the key {key!r}.")
    with torch.random.fork_rng(devices=[]):  # The data set may augment at random.
        item = clips[next(iter(clips)) if is_mapping else 0]
    if model.is_opaque and isinstance(item, Mapping | list | tuple):
        steps: Steps | None = _accepted(model, item, precision)
    else:
        parts = _candidates(item, ())
        steps = next((steps for steps in parts if isinstance(_follow(item, steps), Tensor)), None)
    if steps is None:
        found = f"the keys {listed(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise InputError(
            f"Each item of {name} must be one input of the model, a tuple that starts with one, or "
            f"a dict that holds one under any of {listed(INPUT_KEYS)}. Found {found}."
        )
    if not steps and not isinstance(item, np.ndarray):
        return clips
    return (_MappedInputs if is_mapping else _Inputs)(clips, steps)


def _plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as Python's own values, which hash by value."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_index(value: Any) -> bool:
    return type(_plain(value)) is not bool and isinstance(_plain(value), int)


def _for_each_item(values: Any, count: int, name: str) -> list[Any]:
    if isinstance(values := _plain(values), str | Mapping | set) or not hasattr(values, "__len__"):
        raise InputError(
            f"{name} must list a value for each clip, not be a {type(values).__name__}."
        )
    if len(values) != count:
        raise InputError(f"{name} has {len(values):,} values, but there are {count:,} clips.")
    return [_plain(value) for value in values]


def label_tensor(labels: Any, count: int, classes: Sequence[str] | None = None) -> Tensor:
    """`[N]`: each item's class index, or `UNLABELLED`.

    Args:
        labels: None, a mapping from an item's index to its class, or every item's class with None
            where there is none. A class is an index, or one of the names in `classes`.
    """
    if labels is None:
        given = []
    elif isinstance(labels, Mapping):
        given = [(_plain(index), _plain(label)) for index, label in labels.items()]
    else:
        given = list(enumerate(_for_each_item(labels, count, "labels")))
    numbers = {name: number for number, name in enumerate(classes or ())}
    result = [UNLABELLED] * count
    for index, label in given:
        if not _is_index(index) or not 0 <= index < count:
            raise InputError(f"labels has the key {index!r}, but the clips are 0 to {count - 1}.")
        if label is None:
            continue
        place = f"labels[{index}] is {brief(repr(label))}"
        if isinstance(label, str):
            if not classes:
                raise InputError(f"{place}, but the model has no class names. Wrap with classes=.")
            if label not in numbers:
                raise InputError(f"{place}, which is not among the classes {listed(classes)}.")
            label = numbers[label]
        elif not _is_index(label) or label < 0:
            raise InputError(f"{place}. Give a class's index or name, or None for no label.")
        elif classes and label >= len(classes):
            raise InputError(f"{place}, but the classes are 0 to {len(classes) - 1}.")
        result[index] = label
    return torch.tensor(result, dtype=torch.long)


def group_numbers(groups: Any, count: int, name: str = "groups") -> Tensor:
    """`[N]`: a number for each item's group, counting from 0 in the order of first appearance."""
    numbers: dict[Any, int] = {}
    result = []
    for index, group in enumerate(_for_each_item(groups, count, name)):
        if group is None or group != group:  # NaN is a table's empty cell.
            raise InputError(f"{name}[{index}] is {group}. Name a group for every clip.")
        key = tuple(map(_plain, group)) if isinstance(group, list | tuple) else group
        result.append(numbers.setdefault(key, len(numbers)))
    return torch.tensor(result, dtype=torch.long)
