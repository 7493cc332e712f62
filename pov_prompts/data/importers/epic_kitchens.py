"""EPIC-KITCHENS-100 (Damen et al., 2022)."""

from functools import cache
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts.data.importers.common import companion, footage_from_start, look_up
from pov_prompts.data.manifest import Row
from pov_prompts.data.table import Table

VIEW = "head"


def read_epic_kitchens(annotations: Path, root: Path) -> list[Row]:
    """Read an official list. `root` holds `P01`.

    Times come from the timestamps, since the frame numbers do not count at each video's own rate.
    Verbs and nouns are the names of their classes, not the narrator's words.
    """
    table = Table(annotations, ["narration_id", "video_id", "start_timestamp", "stop_timestamp"])

    @cache
    def classes(kind: str) -> dict[int, str]:
        names = Table(companion(annotations, f"EPIC_100_{kind}_classes.csv"), ["id", "key"])
        return dict(names.parsed(lambda cells: (names.whole(cells["id"]), cells["key"])))

    @cache
    def rates() -> dict[str, float]:
        info = Table(companion(annotations, "EPIC_100_video_info.csv"), ["video_id", "fps"])
        return dict(info.parsed(lambda cells: (cells["video_id"], info.number(cells["fps"]))))

    @cache
    def footage(video: str) -> tuple[Path, float | None]:
        person = root / video.partition("_")[0]
        files = (
            f / f"{video}.{x}" for f in (person / "videos", person, root) for x in ("MP4", "mp4")
        )
        path = footage_from_start(*files, person / "rgb_frames" / video, person / video)
        if not path.is_dir():
            return path, None
        if video not in rates():
            raise InputError(f"{video} is not in EPIC_100_video_info.csv")
        return path, 50 if round(rates()[video]) == 50 else 60

    def name(cells: dict[str, str], kind: str) -> str | None:
        text = cells.get(f"{kind}_class")
        return look_up(classes(kind), table.whole(text), f"a {kind} class") if text else None

    def parse(cells: dict[str, str]) -> Row:
        video, fps = footage(cells["video_id"])
        start, end = table.seconds(cells["start_timestamp"]), table.seconds(cells["stop_timestamp"])
        if not 0 <= start < end:
            raise InputError(f"{start:g} s to {end:g} s is not a segment")
        return Row(
            video,
            VIEW,
            verb=name(cells, "verb"),
            noun=name(cells, "noun"),
            start=start,
            end=end,
            event=cells["narration_id"],
            recording=cells["video_id"],
            extra={"participant": cells["video_id"].partition("_")[0]},
            fps=fps,
        )

    return list(table.parsed(parse))
