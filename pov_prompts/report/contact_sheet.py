"""Frames with their boxes, side by side in one picture."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pov_prompts._utils.files import new_file
from pov_prompts.data.boxes import ROLES, read_boxes
from pov_prompts.data.video.opening import open_row
from pov_prompts.runs.detect import Search

MOST_FRAMES = 30
COLORS = ("#ff5fa2", "#35d0ff", "#ffe135")
"""Of `ROLES`."""

_COLUMNS, _WIDTH, _HEIGHT, _LINE = 5, 320, 240, 22


def write_contact_sheet(path: Path, searches: Sequence[Search], *, overwrite: bool = False) -> None:
    """Draw frames evenly spaced among those searched, whether or not anything was found in them."""
    ends = np.cumsum([len(search.frames) for search in searches])
    picks = np.linspace(0, ends[-1] - 1, min(ends[-1], MOST_FRAMES)).round().astype(int)
    lines = math.ceil(len(picks) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * _WIDTH, _LINE + lines * (_HEIGHT + _LINE)))
    for place, (role, color) in enumerate(zip(ROLES, COLORS, strict=True)):
        ImageDraw.Draw(sheet).text((4 + 110 * place, 2), role, color, font_size=16)
    for place, pick in enumerate(picks):
        owner = ends.searchsorted(pick, side="right")
        line, column = divmod(place, _COLUMNS)
        tile = _tile(searches[owner], pick - ends[owner])  # Counted from the search's end.
        sheet.paste(tile, (column * _WIDTH, _LINE + line * tile.height))
    with new_file(path, overwrite=overwrite) as staged:
        sheet.save(staged)


def _tile(search: Search, index: int) -> Image.Image:
    row, time = search.row, search.times[index]
    with open_row(row) as video:
        scale = min(_HEIGHT / video.size[0], (_WIDTH - 4) / video.size[1])
        height, width = (max(1, round(side * scale)) for side in video.size)
        picture = Image.fromarray(video.read([time], (height, width))[0])
    for corners, color in zip(read_boxes(search.file).corners[index], COLORS, strict=True):
        if not np.isnan(corners).any():
            box = (corners * np.tile([width, height], 2)).tolist()
            ImageDraw.Draw(picture).rectangle(box, outline=color, width=2)
    tile = Image.new("RGB", (_WIDTH, _HEIGHT + _LINE))
    tile.paste(picture, (0, _LINE))
    caption = f"row {row.line}, {time:.2f} s, {row.video.name}"
    ImageDraw.Draw(tile).text((2, 4), caption, "white", font_size=14)
    return tile
