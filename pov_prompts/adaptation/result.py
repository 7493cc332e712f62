"""What adapting found, as data and in words."""

from dataclasses import dataclass, field

from pov_prompts._utils.errors import listed


@dataclass
class Adaptation:
    """What `adapt` did, and on what evidence. `str()` gives it in words.

    Attributes:
        clips: How many clips the camera gave; `paired` and `labelled` count among them.
        kept: `"start"`, `"head"`, `"refined"`, or the name of a published method.
        reason: Why the start was kept, if it was.
        measure: `"agreement"` with the labels and teachers, or `"R²"` for a model with no classes.
        before: The measure at the start. None with nothing to check against.
        after: The same for what was kept, on clips that it had not fitted.
        replaced: Whether an earlier head was set aside, so `before` is of the view with none.
        checked: How many clips `before` and `after` are measured on.
        missing_classes: Those that no label or teacher named.
        wrongly_paired: Whether the teachers matched these clips no better than shuffled ones.
    """

    view: str
    clips: int
    paired: int = 0
    labelled: int = 0
    teachers: list[str] = field(default_factory=list)
    kept: str = "start"
    reason: str | None = None
    measure: str = "agreement"
    before: float | None = None
    after: float | None = None
    replaced: bool = False
    checked: int = 0
    missing_classes: list[str] = field(default_factory=list)
    wrongly_paired: bool = False

    @property
    def applied(self) -> bool:
        """Whether the view changed."""
        return self.kept != "start"

    def __str__(self) -> str:
        given = f"{self.view}: {self.clips:,} clips, {self.labelled:,} of them labelled"
        if self.teachers:
            given += f", and {self.paired:,} taught by {', '.join(self.teachers)}"
        lines = [f"{given}."]
        if self.wrongly_paired:
            lines.append(
                "The cameras seem wrongly paired: their clips match no better than shuffled ones. "
                "Check the events and offsets, or record more actions. The teachers were not used."
            )
        if self.missing_classes:
            lines.append(f"The footage seems to lack the classes {listed(self.missing_classes)}.")
        if self.before is not None and self.after is not None:
            shown = "{:.0%}" if self.measure == "agreement" else "{:.2f}"
            first, second = (
                ("with no head", "with a new one") if self.replaced else ("before", "after")
            )
            lines.append(
                f"On {self.checked:,} held-out clips, {self.measure} is "
                f"{shown.format(self.before)} {first} and {shown.format(self.after)} {second}."
            )
        outcomes = {
            "start": f"The view is left as it was: {self.reason}.",
            "head": "The view now has a head of its own.",
            "refined": "The view now has a refined bottleneck adapter and a head of its own.",
        }
        return "\n".join([*lines, outcomes.get(self.kept, f"It was adapted by {self.kept!r}.")])
