"""Print the measurements of docs/recordings.md, on videos made by joining clips.

    python benchmarks/recordings sync CLIPS.csv [--count 50] [--hour]
    python benchmarks/recordings timeline CLIPS.csv --run RUN --people s05,s06
    python benchmarks/recordings unbroken ROWS.csv --run RUN
    python benchmarks/recordings adapt CLIPS.csv --run RUN --people s05,s06 \\
        --learners s04,s05,s06 --views cam3,cam4

The manifests hold each event from every camera. `timeline` and `adapt` need a `subject` column, and
people whom the run has not seen. `unbroken` joins nothing: it takes timed rows of uncut videos.
"""

import argparse
import tempfile
from pathlib import Path

import offsets

from pov_prompts.data.manifest import Manifest, read_manifest


def names(text: str) -> list[str]:
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=["sync", "timeline", "unbroken", "adapt"])
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=50, help="pairs of videos to synchronise")
    parser.add_argument("--hour", action="store_true", help="also still videos and a drifting hour")
    parser.add_argument("--run")
    parser.add_argument("--people", type=names, help="whom to score on")
    parser.add_argument("--learners", type=names, help="whose recordings to adapt from, in turn")
    parser.add_argument("--views", type=names, help="the cameras to add")
    parser.add_argument("--window", type=float, default=3.0)
    parser.add_argument("--refine", action="store_true", help="let adapt take gradient steps")
    options = parser.parse_args()
    rows = [row for path in options.manifests for row in read_manifest(path).rows]
    manifest = Manifest(options.manifests[0], rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.measurement == "sync":
            offsets.minutes(manifest, options.count, folder)
            if options.hour:
                offsets.still(manifest, folder)
                offsets.hour(manifest, folder)
        elif options.measurement == "unbroken" and options.run:
            import timelines

            timelines.unbroken(options.run, manifest)
        elif not (options.run and options.people):
            parser.error("give --run and --people")
        elif options.measurement == "timeline":
            import timelines

            timelines.measure(options.run, manifest, options.people, options.window, folder)
        elif not (options.learners and options.views):
            parser.error("give --learners and --views")
        else:
            import adapting

            adapting.measure(options, manifest, folder)


main()
