"""Choosing a new camera's teachers: known cameras that filmed the same events.

Their predictions serve as its pseudo-labels. The user is told about any camera that cannot teach.
"""

import re
from collections import Counter

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.progress import say
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.runs.recordings import VIDEO_LIST


def teachers_of(model: PromptedModel, manifest: Manifest, view: str) -> list[Row]:
    """The known cameras' rows that share an event with `view`.

    A manifest may hold other new cameras, which are passed over with a notice. An unknown name is
    refused if it looks like a known one misspelt, or was given as NAME=VIDEO.
    """
    moments = {row.moment for row in manifest.rows if row.view == view} - {None}
    others = [row for row in manifest.rows if row.view != view and row.moment in moments]
    paired = dict.fromkeys(row.view for row in others)
    cameras = [name for name in manifest.views if name != view]
    unknown = [name for name in cameras if name not in model.views]
    apart = [name for name in cameras if name not in unknown and name not in paired]
    known = f"The run's views are {listed(model.views)}"
    if manifest.path == VIDEO_LIST and (unknown or apart):
        cause = "is not a view of the run" if unknown else f"shares no window with {view!r}"
        raise InputError(f"{(unknown or apart)[0]!r} {cause}, so it cannot teach. {known}.")
    filmed = {(row.moment, row.view) for row in manifest.rows}
    meant = {name: [v for v in model.views if _one_slip_apart(name, v)] for name in unknown}
    for row in others:
        for name in meant.get(row.view, ()):
            if (row.moment, name) not in filmed:
                advice = f"If it is {name!r}, correct it. If not, leave its rows out"
                raise InputError(row.locate(f"the run has no view {row.view!r}. {advice}."))
    if strangers := [name for name in paired if name in unknown]:
        say(f"{manifest.path}: the rows of {listed(strangers)} cannot teach. {known}.")
    if apart:
        say(f"{manifest.path}: the rows of {listed(apart)} share no event with {view!r}.")
    # Prefer the views that the run was trained on. Views added later are less accurate.
    sources = [row for row in others if row.view in model.view_prompts.sources]
    return sources or [row for row in others if row.view in model.views]


def _one_slip_apart(first: str, second: str) -> bool:
    """Whether names differ by punctuation, or by one letter that is added, changed or moved.

    Digits and single letters must match exactly, since they tell a rig's cameras apart: `cam3` and
    `cam4`, or `wrist_L` and `wrist_R`, are not typos of each other.
    """
    marks, letters = [], []
    for name in (first, second):
        found = re.findall(r"\d+|(?<![A-Za-z])[A-Za-z](?![A-Za-z])|(?<=[a-z])[A-Z]$", name)
        marks.append([mark.lstrip("0").lower() for mark in found])
        letters.append(Counter(filter(str.isalpha, name.lower())))
    ours, theirs = letters
    return marks[0] == marks[1] and max((ours - theirs).total(), (theirs - ours).total()) <= 1
