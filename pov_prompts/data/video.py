"""Opening a video, whichever way it is stored."""

from pathlib import Path

from pov_prompts.data.footage import Footage, stamp
from pov_prompts.data.frame_folder import FrameFolder
from pov_prompts.data.video_file import VideoFile
from pov_prompts.errors import InputError
from pov_prompts.files import PathLike


def open_video(path: PathLike, fps: float | None = None) -> Footage:
    """Open a video file, or a folder of frames whose numbers count at `fps`, for a `with` block."""
    path = Path(path)
    stamp(path)
    if path.is_dir():
        return FrameFolder(path, fps)
    if not path.stat().st_size:
        raise InputError(f"{path} is empty (0 bytes).")
    return VideoFile(path)
