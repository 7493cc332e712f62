"""Getting a manifest's rows ready for a run."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.checks import find_problems
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Manifest, Row, name_key
from pov_prompts.data.video.still import is_still
from pov_prompts.model.prompted import PromptedModel

MOST_PROBLEMS_SHOWN = 10


def readable_rows(manifest: Manifest, *, skip_bad: bool = False) -> list[Row]:
    """Check every file before any work starts. Bad rows are an error, or left out if asked."""
    problems = find_problems(manifest)
    if problems and not skip_bad:
        lines = [str(problem) for problem in problems[:MOST_PROBLEMS_SHOWN]]
        hint = f"{len(problems):,} rows cannot be used. `pov-prompts check` lists them all."
        raise InputError("\n".join([*lines, hint]))
    bad = {id(problem.row) for problem in problems}
    return [row for row in manifest.rows if id(row) not in bad]


def labelled(manifest: Manifest) -> Manifest:
    rows = [row for row in manifest.rows if row.label]
    if not rows:
        raise InputError(
            f"{manifest.path} has no labelled clips of {listed(manifest.views)}. It needs a "
            "'label' column, or 'verb' and 'noun'."
        )
    return Manifest(manifest.path, rows)


def speller(known: Iterable[str]) -> Callable[[str], str]:
    """Maps a name to the known one that differs from it only in letter case or spacing, if any."""
    exact = set(known)
    loose = {name_key(name): name for name in sorted(exact)}
    return lambda name: name if name in exact else loose.get(name_key(name), name)


def respelled(manifest: Manifest, model: PromptedModel) -> Manifest:
    """Spell views and labels as the model does, so that `Cam0` is not taken for a new camera."""
    verbs, nouns = zip(*model.class_parts, strict=True) if model.class_parts else ((), ())
    known = {"view": model.views, "label": model.classes or (), "verb": verbs, "noun": nouns}
    rows = manifest.rows
    for column, names in known.items():
        spell = speller(names)
        used = {getattr(row, column) for row in rows}
        if changes := {name: spell(name) for name in used if name and spell(name) != name}:
            values = (getattr(row, column) for row in rows)
            rows = [
                replace(row, **{column: changes.get(value, value)})  # type: ignore[arg-type]
                for row, value in zip(rows, values, strict=True)
            ]
    return Manifest(manifest.path, rows)


def still_classes(rows: Sequence[Row], sample: int = 200) -> list[str]:
    """The labels of clips in which nothing moves, in a class-balanced sample."""
    each, taken, chosen = max(2, sample // len({row.label for row in rows})), Counter[object](), []
    for row in random.Random(0).sample(rows, len(rows)):
        taken[row.label] += 1
        chosen += [row] * (taken[row.label] <= each)
    clips, found = ClipDataset(chosen, 8, (32, 32), cache_bytes=0), set()
    for index in clips.decoding_order():
        with suppress(InputError):  # Training reports it.
            if is_still(clips[index]["clip"]):
                found.add(str(chosen[index].label))
    return sorted(found)


def label_ids(rows: Sequence[Row], classes: Sequence[str]) -> Tensor:
    ids: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    for row in rows:
        if row.label not in ids:
            raise InputError(row.locate(f"{row.label!r} is not among {listed(classes)}."))
    return torch.tensor([ids[row.label] for row in rows])


def label_shares(rows: Sequence[Row], classes: Sequence[str], smoothing: float) -> Tensor:
    """`[N, K]`: each row's label as probabilities, with `smoothing` spread over all classes."""
    exact = torch.nn.functional.one_hot(label_ids(rows, classes), len(classes))
    return (1 - smoothing) * exact + smoothing / len(classes)
