"""The one inference loop: a model over a tensor of inputs, a data set, or a manifest's clips."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.identity import job_hash
from pov_prompts._utils.memory import is_out_of_memory
from pov_prompts._utils.progress import track
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.kernels.int8 import Int8Layers
from pov_prompts.kernels.still import UNSUPPORTED, skip_still
from pov_prompts.model.prompted import PromptedModel, Reading
from pov_prompts.training.cache import FeatureStore, backbone_key, item_keys, prompts_key
from pov_prompts.training.devices import clips_per_batch
from pov_prompts.training.feed import Items, feed, shares_of
from pov_prompts.training.frames import Digests, TokenCache, digests_of
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.streams import side_by_side

if TYPE_CHECKING:
    from pov_prompts.data.dataset import ClipDataset
    from pov_prompts.data.manifest import Row

_BATCHES_PER_COPY = 32  # Copying results to the CPU waits for the device, so it is done seldom.
_CLIPS_PER_SAVE = 1024
_OVERLAP = 0.01  # Seconds. Rows that overlap by less only touch.
_CLIPS_OF_TOKENS = 16  # Overlapping clips share the tokens of this many clips' frames.

Views = str | Sequence[str | None] | None
_Columns = dict[str, Tensor]


@dataclass
class Chosen:
    """Item i is `{"clip": clips[indices[i]], "index": i}`."""

    clips: Items
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"clip": self.clips[self.indices[index]], "index": index}


@dataclass
class Inputs:
    """Item i is one normalised clip. `read` takes the uint8 clips, and normalises on the device."""

    clips: ClipDataset
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Tensor:
        return self.preprocessing(self.clips[index]["clip"][None])[0]

    def keys_of(self, indices: Sequence[int]) -> list[str]:
        normalised = job_hash(self.preprocessing.mean, self.preprocessing.std)
        return [normalised + key for key in self.clips.keys_of(indices)]


class Boxes(Inputs):
    """Item i is the boxes of a clip, `[T, 3, 4]`."""

    def __getitem__(self, index: int) -> Tensor:
        return self.clips[index]["boxes"]


class _Pixels(Inputs):
    """Item i is the clip before it is normalised, which has a quarter of the bytes."""

    def __getitem__(self, index: int) -> Tensor:
        return self.clips[index]["clip"]


class Readings(Reading):
    """A `Reading` of many clips.

    Attributes:
        indices: `[N]`, each row's position among the clips. It has gaps where some were skipped.
        unprompted: `[N, K]`, the outputs of the backbone alone, if asked for.
    """

    indices: Tensor
    unprompted: Tensor | None


def count_items(clips: Any, name: str) -> int:
    if not (hasattr(clips, "__len__") and hasattr(clips, "__getitem__")):
        raise InputError(
            f"{name} must be a tensor or a map-style Dataset, not a {type(clips).__name__}. "
            "For a DataLoader, pass its .dataset."
        )
    if not len(clips):
        raise InputError(f"{name} is empty.")
    return len(clips)


def runtime_for(model: PromptedModel, precision: str = "float32", workers: int = 0) -> Runtime:
    """A runtime that leaves the model on its device."""
    weight = next(model.parameters(), torch.empty(0))
    return Runtime(precision, workers, device=weight.device)


def read(
    model: PromptedModel,
    clips: Chosen,
    view: Views,
    runtime: Runtime,
    *,
    describe: bool = False,
    raw: bool = False,
    unprompted: bool = False,
    skip_bad: bool = False,
    batch_size: int | None = None,
) -> Readings:
    """One row for each clip, on the CPU and on every process. The model is left in eval mode.

    Clips that overflow in float16 run again in float32. Any other value that is not finite is an
    error.

    Args:
        view: One for all the clips, or one for each. None is the joint prompt.
        describe: Also give the descriptors that a view's head reads.
        raw: Leave off the view's alignment and head.
        unprompted: Also give the outputs of the backbone alone.
        skip_bad: Leave out clips that cannot be decoded.
        batch_size: By default, one that suits the device.
    """
    if not len(clips):
        raise InputError("None of the clips can be read.")
    if runtime.skip_still and not isinstance(model.host, Framewise):
        raise InputError(UNSUPPORTED)
    place(model, runtime).eval()
    forward = _Forward(model, view, runtime, describe, raw, unprompted)
    size = partial(_batch_size, model, clips, runtime) if batch_size is None else lambda: batch_size
    if model.feature_cache is None:
        columns = _finite(forward, clips, range(len(clips)), size(), skip_bad)
    else:
        columns = _cached(forward, clips, size, skip_bad)
    if not columns:
        raise InputError("None of the clips can be read.")
    readings = Readings(columns["features"], columns["outputs"], columns.get("descriptors"))
    readings.indices, readings.unprompted = columns["indices"], columns.get("unprompted")
    return readings


def _finite(
    forward: _Forward, clips: Chosen, positions: Sequence[int], size: int, skip_bad: bool
) -> _Columns:
    if not (columns := _run(forward, clips, positions, size, skip_bad)):
        return columns
    runtime = copy.copy(forward.runtime)
    if runtime.precision == "float16" and len(rows := _not_finite(columns)):
        runtime.say(f"{len(rows):,} clips are not finite in float16, and run again in float32.")
        runtime.precision = "float32"
        again = replace(forward, runtime=runtime)
        for name, column in _run(again, clips, columns["indices"][rows].tolist(), size).items():
            columns[name][rows] = column
    if len(rows := _not_finite(columns)):
        raise InputError(_why_not_finite(forward.model, clips, int(columns["indices"][rows[0]])))
    return columns


@torch.no_grad()
def _cached(forward: _Forward, clips: Chosen, size: Callable[[], int], skip_bad: bool) -> _Columns:
    """Like `_finite`, but only the clips that the model's cache lacks go through the backbone."""
    model, runtime, view = forward.model, forward.runtime, forward.view
    assert model.feature_cache is not None
    views = [view] * len(clips) if view is None or isinstance(view, str) else view
    shared = job_hash(backbone_key(model), runtime.precision, runtime.int8)
    shared += "skip still" * runtime.skip_still
    own = {name: job_hash(shared, prompts_key(model, name)) for name in set(views)}
    items = item_keys(clips.clips, clips.indices)
    keys = [own[name] + item for name, item in zip(views, items, strict=True)]
    names = ["features", "descriptors"] + ["outputs"] * model.is_opaque
    store = FeatureStore(model.feature_cache, names)
    places, stored = runtime.gather([store.get(keys)] if runtime.rank == 0 else [])[0]
    parts = [stored | {"indices": torch.tensor(places, device="cpu")}] if places else []
    missing = sorted(set(range(len(clips))).difference(places))
    fresh = replace(forward, describe=True, raw=True, unprompted=False)
    for start in range(0, len(missing), _CLIPS_PER_SAVE):
        if part := _finite(
            fresh, clips, missing[start : start + _CLIPS_PER_SAVE], size(), skip_bad
        ):
            if runtime.rank == 0:
                store.put([keys[place] for place in part["indices"].tolist()], part)
            parts.append({name: part[name] for name in [*names, "indices"]})
    if not parts:
        return {}
    columns = _in_order(parts) if missing else parts[0]
    if not model.is_opaque:
        pieces = columns["features"].split(_CLIPS_PER_SAVE)
        logits = [model.host.classify(piece.to(runtime.device)).cpu() for piece in pieces]
        columns["outputs"] = torch.cat(logits)
    elif not missing:  # An opaque host learns how the model is wired from its first input.
        _run(fresh, clips, [0], 1)
    if not forward.raw:
        reading = Reading(columns["features"], columns["outputs"], columns["descriptors"])
        rows = [views[place] for place in columns["indices"].tolist()]
        columns["outputs"] = model.correct(reading, rows).outputs
    if forward.unprompted:
        with model.prompts_disabled():
            plain = _cached(replace(forward, unprompted=False), clips, size, skip_bad)
        columns["unprompted"] = plain["outputs"]
    return columns


@dataclass
class _Forward:
    """Runs the model on a batch, in any thread, and leaves the results on the device."""

    model: PromptedModel
    view: Views
    runtime: Runtime
    describe: bool
    raw: bool
    unprompted: bool
    frames: TokenCache | None = None

    def __post_init__(self) -> None:
        self._kernels = Int8Layers() if self.runtime.int8 else nullcontext()
        self._switch = nullcontext if self.model._prompts_on() else self.model.prompts_disabled

    def __call__(self, inputs: Any, indices: list[int], digests: Digests = ()) -> list[_Columns]:
        """The columns of the batch, or of its halves if it does not fit in memory."""
        try:
            return [self._columns(inputs, indices, digests)]
        except RuntimeError as error:
            if not (is_out_of_memory(error) and isinstance(inputs, Tensor) and len(indices) > 1):
                raise
        halves = slice(len(indices) // 2), slice(len(indices) // 2, None)
        return [part for h in halves for part in self(inputs[h], indices[h], digests[h])]

    def _read(self, inputs: Any, indices: list[int], digests: Digests) -> Reading:
        model, view = self.model, self.view
        views = view if view is None or isinstance(view, str) else [view[i] for i in indices]
        if self.frames is None:
            reader = model.read_raw if self.raw else model.read
            return reader(inputs, views, describe=self.describe)
        each = views if isinstance(views, list) else [views] * len(indices)
        raw = self.frames.read_raw(inputs, each, digests, describe=self.describe)
        return raw if self.raw else model.correct(raw, views)

    def _columns(self, inputs: Any, indices: list[int], digests: Digests) -> _Columns:
        model = self.model
        with (
            torch.no_grad(),
            self.runtime.autocast(),
            self._kernels,
            skip_still.set(self.runtime.skip_still),
            self._switch(),
        ):
            features, outputs, descriptors = self._read(inputs, indices, digests)
            columns = {"features": features, "outputs": outputs}
            if self.describe and descriptors is not None:
                columns["descriptors"] = descriptors
            if self.unprompted:
                with model.prompts_disabled():
                    columns["unprompted"] = model.read(inputs).outputs
        return columns | {"indices": torch.tensor(indices, device="cpu")}


def _run(
    forward: _Forward, clips: Chosen, positions: Sequence[int], size: int, skip_bad: bool = False
) -> _Columns:
    """The columns for the clips at `positions`, in ascending order, from all the processes."""
    model, runtime, source = forward.model, forward.runtime, clips.clips
    if isinstance(source, Inputs):
        turns = {index: turn for turn, index in enumerate(source.clips.decoding_order())}
        positions = sorted(positions, key=lambda position: turns[clips.indices[position]])
        rows = [source.clips.rows[clips.indices[position]] for position in positions]
        # In eight bits, each core needs batches of its own, and tokens depend on their batch.
        # With `skip_still` they depend on their clip.
        is_exact = not (runtime.int8 or runtime.skip_still)
        if isinstance(model.host, Framewise) and is_exact and _mostly_overlap(rows):
            capacity = _CLIPS_OF_TOKENS * source.preprocessing.num_frames * max(1, runtime.workers)
            forward = replace(forward, frames=TokenCache(model, capacity))
        clips = Chosen(_Pixels(source.clips, source.preprocessing), clips.indices)
    # Whole batches are shared out, so that results do not depend on the number of processes.
    batches = [[(i, 0) for i in positions[n : n + size]] for n in range(0, len(positions), size)]
    mine = shares_of(batches, runtime.world)[runtime.rank]

    def run(batch: dict[str, Any]) -> list[_Columns]:
        inputs = runtime.to_device(batch["clip"])
        inputs = source.preprocessing(inputs) if isinstance(source, Inputs) else inputs
        digests = digests_of(batch["clip"]) if forward.frames else ()
        return forward(inputs, batch["index"].tolist(), digests)

    # With few batches, cores would idle while the last ones finish; but int8 has no other threads.
    streams = len(mine) if runtime.int8 else len(mine) // 4
    if runtime.device.type != "cpu" or model.is_opaque or forward.frames:
        streams = 1  # An unknown model may keep state, and a frame cache does.
    loader = feed(clips, mine, runtime, skip_bad=skip_bad, any_order=True)
    results = []
    with closing(loader), closing(side_by_side(run, loader, streams)) as done:
        tracked = track(done, "running the model", len(mine)) if runtime.rank == 0 else done
        while group := [part for parts in islice(tracked, _BATCHES_PER_COPY) for part in parts]:
            results.append(_joined(group))
    results = runtime.gather(results)
    return _in_order(results) if results else {}


def _mostly_overlap(rows: Sequence[Row]) -> bool:
    """Whether most of these rows, sorted by video and time, start before the last one has ended."""
    overlaps = sum(
        one.video == other.video and (other.start or 0) + _OVERLAP < (one.end or 0)
        for one, other in pairwise(rows)
    )
    return overlaps > len(rows) / 2


def _in_order(parts: Sequence[_Columns]) -> _Columns:
    columns = _joined(parts)
    order = columns["indices"].argsort()
    return {name: column[order] for name, column in columns.items()}


def _batch_size(model: PromptedModel, clips: Chosen, runtime: Runtime) -> int:
    if isinstance(source := clips.clips, Inputs):
        return clips_per_batch(runtime.device, source.preprocessing.pixels)
    if isinstance(first := source[clips.indices[0]], Tensor):
        return clips_per_batch(runtime.device, first.numel() // 3)
    if model.host.widths:
        raise InputError(f"Each item must be one input of the model, not a {type(first).__name__}.")
    return 8


def _joined(parts: Sequence[_Columns]) -> _Columns:
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}


def _not_finite(columns: _Columns) -> Tensor:
    """The numbers of the rows that hold a NaN or an infinity."""
    finite = [column.isfinite().reshape(len(column), -1).all(1) for column in columns.values()]
    return (~torch.stack(finite).all(0)).nonzero()[:, 0]


def _why_not_finite(model: PromptedModel, clips: Chosen, position: int) -> str:
    source, index, weights = clips.clips, clips.indices[position], model.state_dict()
    if isinstance(item := source[index], Tensor) and not item.isfinite().all():
        cause = "the input itself holds NaN or infinity"
    elif name := next((n for n, p in model.named_parameters() if not p.isfinite().all()), None):
        cause = f"the weight {name} holds NaN or infinity"
    elif any(getattr(weight, "dtype", None) == torch.float16 for weight in weights.values()):
        cause = "its float16 weights overflow. Convert it with model.float()"
    else:
        cause = "it overflows or divides by zero, though its weights are finite"
    if isinstance(source, Inputs):
        return source.clips.rows[index].locate(f"the model's output is not finite: {cause}.")
    return f"The model's output for item {index} is not finite: {cause}."
