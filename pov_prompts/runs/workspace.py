"""A long job's output folder, and the checkpoints that let the same command resume."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import refuse_existing
from pov_prompts._utils.identity import file_digests, job_hash
from pov_prompts._utils.versions import versions
from pov_prompts.data.manifest import Row
from pov_prompts.runs.run import RUN_FILES, Run
from pov_prompts.training.runtime import Runtime

UNFINISHED = ".unfinished"

Source = str | Path | nn.Module
"""What a job starts from: a model, its folder, or the name of a backbone."""


def identity(
    recipe: object, rows: Sequence[Row], runtime: Runtime | None = None, *sources: Source
) -> str:
    """A hash of all that a result depends on. Moving the files elsewhere does not change it."""
    digests = file_digests(file for row in rows for file in (row.video, row.boxes) if file)

    rest = attrgetter(*(f.name for f in fields(Row) if f.repr and f.name not in ("video", "boxes")))

    def described(row: Row) -> str:
        held = [digests[file] for file in (row.video, row.boxes) if file]
        return job_hash(row.video.name, held, rest(row))

    precision = runtime and runtime.precision
    return job_hash(recipe, [*map(described, rows)], precision, [*map(_weights, sources)])


def _weights(source: Source) -> str:
    if isinstance(source, nn.Module):
        digest = hashlib.sha256()
        for name, tensor in source.state_dict().items():
            if isinstance(tensor, Tensor):
                digest.update(name.encode())
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
    path = Path(source)
    return file_digests([path])[path] if path.exists() else str(source)


@dataclass
class Job:
    out: Path
    overwrite: bool
    runtime: Runtime

    def checkpoints(self, recipe: object, rows: Sequence[Row], *sources: Source) -> Path:
        """The folder for this job's state, which no job with another `identity` may pick up."""
        # Every process must look for the folder that the first one writes.
        mine = [identity(recipe, rows, self.runtime, *sources)] if self.runtime.rank == 0 else []
        folder = self.out / UNFINISHED / self.runtime.gather(mine)[0]
        others = {file.parent for file in folder.parent.glob("*/*.safetensors")} - {folder}
        if others and not self.overwrite:
            raise InputError(
                f"{self.out} holds an unfinished job with other settings, data, weights or "
                "precision. Repeat that command to finish it, choose another place, or discard "
                "it with --overwrite."
            )
        if any(folder.glob("*.safetensors")):
            self.runtime.say(f"Going on with the unfinished job in {self.out}.")
        return folder

    def made_with(self, manifests: Sequence[Path], **options: object) -> dict[str, Any]:
        """What a run records, beside its settings, so that it can be made again."""
        return {
            "manifests": [
                {"name": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
                for path in manifests
            ],
            **{name: value for name, value in options.items() if value is not None},
            "precision": self.runtime.precision,
            "device": self.runtime.device.type,
            "processes": self.runtime.world,
            "versions": versions(),
        }

    def finish(self, write: Callable[[], object]) -> None:
        """Have one process write the result, and only then drop the checkpoints."""
        self.runtime.wait()
        if self.runtime.rank == 0:
            write()
            with suppress(FileNotFoundError):  # There is none if nothing trained.
                shutil.rmtree(self.out / UNFINISHED)

    def save(self, run: Run) -> None:
        self.finish(partial(run.save, self.out, overwrite=self.overwrite))
        self.runtime.say(f"Saved the run in {self.out}.")


@contextmanager
def job_in(
    out: Path,
    overwrite: bool,
    precision: str,
    workers: int | None,
    tracker: str | None,
    device: str,
) -> Iterator[Job]:
    """Refuse a folder that is unwritable or holds a result, and run a tracker meanwhile."""
    refuse_existing(*(out / name for name in reversed(RUN_FILES)), overwrite=overwrite)
    runtime = Runtime(precision, workers, device=device)
    with runtime.tracking(tracker, out):
        yield Job(out, overwrite, runtime)
