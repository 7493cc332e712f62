"""`watch`: labelling a camera as it films."""

import json
import os
import re
import signal
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from pov_prompts._utils.errors import InputError, printable
from pov_prompts.cli import options

Sources = Annotated[
    list[str],
    Argument(
        help="A video, - for standard input, a camera such as /dev/video0, or a stream's address. "
        "For several cameras, give each as NAME=SOURCE."
    ),
]
Window = Annotated[
    float | None,
    Option(
        help="The seconds that each label looks back.",
        show_default="the length of the run's training clips",
    ),
]
Out = Annotated[
    Path | None,
    Option(
        help="Also write the video, with the labels drawn on. Several cameras each get a file, "
        "such as out-front.mp4.",
        dir_okay=False,
    ),
]
Format = Annotated[
    str | None,
    Option(
        "--format",
        help="FFmpeg's name for a live input, such as avfoundation on a Mac or dshow on Windows.",
        show_default="guessed",
    ),
]


def _cameras(sources: list[str], view: str | None, kind: str | None) -> dict[str | None, str]:
    """Each source by its camera's name. The = in an address or a file's name names no camera."""
    named = [not os.path.lexists(s) and re.fullmatch(r"([^=/]+)=(.+)", s) for s in sources]
    # Windows calls its cameras "video=NAME".
    if len(sources) == 1 and (not named[0] or (kind == "dshow" and named[0][1] == "video")):
        return {view: sources[0]}
    if view:
        raise InputError("--view is for one source with no name. Name cameras as NAME=SOURCE.")
    cameras: dict[str | None, str] = {found[1]: found[2] for found in named if found}
    if len(cameras) < len(sources):
        raise InputError("Give each source as NAME=SOURCE, with a different name for each.")
    if list(cameras.values()).count("-") > 1:
        raise InputError("Only one camera can come from standard input.")
    return cameras


def watch(
    run: options.RunName,
    sources: Sources,
    view: options.View = None,
    rate: Annotated[float, Option(help="Labels a second, for each camera.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line for each label.")] = False,
    out: Out = None,
    overwrite: options.Overwrite = False,
    window: Window = None,
    idle: Annotated[
        bool, Option(help="Give no label while nothing moves, or to an unknown action.")
    ] = True,
    kind: Format = None,
    fps: Annotated[float | None, Option(help="The rate of frames that have no timestamps.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Label a camera as it films, until it ends or you press Ctrl-C.

    Example: pov-prompts watch run /dev/video0 --view wrist --out labelled.mp4

    The terminal gets a line whenever the label changes. A file is read whole. On a live source,
    frames are dropped if the model would otherwise fall behind.
    """
    from pov_prompts.data.video.live import Source
    from pov_prompts.report.captions import caption, captioned_video
    from pov_prompts.runs import watch as job
    from pov_prompts.runs.recordings import window_seconds
    from pov_prompts.training.live import Stream
    from pov_prompts.training.placing import place
    from pov_prompts.training.runtime import Runtime

    cameras = {
        name: Source(where, kind, fps) for name, where in _cameras(sources, view, kind).items()
    }
    several, runtime = len(cameras) > 1, Runtime(precision, device=device)
    loaded = options.load_run(run, revision, subfolder)
    model, window = place(loaded.model, runtime), window_seconds(loaded, window)
    streams = {
        name: Stream(model, name, rate, window=window, idle=idle, precision=runtime.precision)
        for name in cameras
    }
    shown: dict[str | None, str | None] = {}
    # `kill` and service managers stop it as Ctrl-C does. A reader such as `head` may leave early.
    with suppress(KeyboardInterrupt, BrokenPipeError), ExitStack() as stack:
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, usual)
        videos = {}
        for name in cameras if out else ():
            assert out is not None
            path = out.with_stem(f"{out.stem}-{name}") if several else out
            videos[name] = stack.enter_context(captioned_video(path, overwrite=overwrite))
        for name, frame, answer in stack.enter_context(closing(job.watch(streams, cameras))):
            if out:
                videos[name].add(frame, answer)
            if answer and as_json:
                line = {"time": round(answer.time, 3), "label": answer.label}
                line |= {"probability": round(answer.probability, 4), "view": streams[name].view}
                echo(json.dumps(line))
            elif answer and shown.get(name, "") != answer.label:
                shown[name] = answer.label
                echo(printable(f"{answer.time:8.1f} s  {f'{name}: ' * several}{caption(answer)}"))
