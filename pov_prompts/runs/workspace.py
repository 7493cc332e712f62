"""A long job's output folder, with the checkpoints from which the same command goes on."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import refuse_existing
from pov_prompts._utils.identity import job_hash
from pov_prompts.data.manifest import Row
from pov_prompts.runs.run import RUN_FILES, Run
from pov_prompts.training.runtime import Runtime

UNFINISHED = ".unfinished"


def identity(recipe: object, rows: Sequence[Row]) -> str:
    """A name that changes with the recipe, the rows or their files' sizes, but not their folder."""

    def described(row: Row) -> tuple[Row, list[int]]:
        sizes = [file.stat().st_size for file in (row.video, row.boxes) if file]
        return replace(row, video=Path(row.video.name), boxes=None), sizes

    return job_hash(recipe, [job_hash(described(row)) for row in rows])


@dataclass
class Job:
    out: Path
    overwrite: bool
    runtime: Runtime

    def checkpoints(self, recipe: object, rows: Sequence[Row]) -> Path:
        """The folder for this job's state, which no job with another recipe or rows may pick up."""
        folder = self.out / UNFINISHED / identity(recipe, rows)
        others = {file.parent for file in folder.parent.glob("*/*.safetensors")} - {folder}
        if others and not self.overwrite:
            raise InputError(
                f"{self.out} holds an unfinished job with other settings or data. Repeat that "
                "command to finish it, choose another place, or discard it with --overwrite."
            )
        if any(folder.glob("*.safetensors")):
            self.runtime.say(f"Going on with the unfinished job in {self.out}.")
        return folder

    def save(self, run: Run) -> None:
        """Write the finished run, and only then drop the checkpoints."""
        self.runtime.accelerator.wait_for_everyone()
        if self.runtime.rank == 0:
            run.save(self.out, overwrite=self.overwrite)
            with suppress(FileNotFoundError):  # There is none if nothing trained.
                shutil.rmtree(self.out / UNFINISHED)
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
    """Refuse a folder that holds a result before any work is done, and run a tracker meanwhile."""
    refuse_existing(*(out / name for name in reversed(RUN_FILES)), overwrite=overwrite)
    runtime = Runtime(precision, workers, device=device)
    with runtime.tracking(tracker, out):
        yield Job(out, overwrite, runtime)
