"""`adapt`: adding a camera to a run."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts._utils.errors import InputError
from pov_prompts.cli import options
from pov_prompts.cli.options import with_settings
from pov_prompts.runs.settings import AdaptSettings


@with_settings(AdaptSettings)
def adapt(
    run: options.RunName,
    manifest: options.ManifestPath,
    view: Annotated[str, typer.Option(help="The new camera, as the manifest names it.")],
    out: options.OutFolder,
    settings: AdaptSettings,
    overwrite: options.Overwrite = False,
    tracker: options.Tracker = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Add a camera to a copy of a run. Its labels are read only with --shots."""
    from pov_prompts.backbones.weights.snapshot import Snapshot
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.runs.adapt import adapt, plan_adaptation
    from pov_prompts.runs.workspace import job_in

    if out.resolve() == Path(run, subfolder or "").resolve():
        raise InputError(f"{run} is never changed by adapting. Choose another --out.")
    with job_in(out, overwrite, precision, workers, tracker, device) as job:
        loaded = options.load_run(run, revision, subfolder)
        plan = plan_adaptation(loaded, read_manifest(manifest), view, settings)
        recipe = (settings.job(), Snapshot.of(loaded.model.state_dict()).fingerprint())
        checkpoints = job.checkpoints(recipe, plan.rows + plan.teachers)
        adapt(loaded, plan, settings, job.runtime, checkpoints)
        job.save(loaded)
