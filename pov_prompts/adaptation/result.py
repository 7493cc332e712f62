"""What adapting found, as data and in words."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from pov_prompts._utils.errors import listed
from pov_prompts.adaptation.check import Candidate, Check


@dataclass
class Adaptation:
    """What `adapt` did, and on what evidence. `str()` gives it in words.

    Attributes:
        clips: How many clips the camera gave; `paired` and `labelled` count among them.
        kept: `"start"` for no change, `"head"`, `"alignment"`, `"refined"` if the view's prompts
            were trained too, or the name of a published method.
        reason: Why nothing changed, if that is so.
        measure: `"agreement"` with the labels and teachers, or `"R²"` for a model with no classes.
        before: The measure for the view as it was. None with nothing to check against.
        after: The same with the new head, on clips that it had not fitted.
        checked: How many clips `before` and `after` are measured on.
        retrieval: How often a held-out clip picked out the teachers' clip of the same moment,
            before and after training the prompts.
        replaced: Whether an earlier head gave way to a new one.
        missing_classes: Those that no label or teacher named. Weak teachers leave this empty.
        wrongly_paired: Whether the teachers' outputs were unrelated to these clips.
        wrong_cameras: A sentence for each teacher whose footage does not look like its camera's.
        read: What the head reads.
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
    checked: int = 0
    retrieval: list[float] | None = None
    replaced: bool = False
    missing_classes: list[str] = field(default_factory=list)
    wrongly_paired: bool = False
    wrong_cameras: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)

    @property
    def applied(self) -> bool:
        """Whether the view changed."""
        return self.kept != "start"

    def note(
        self, check: Check, kept: Candidate | None, names: Sequence[str] | None, complete: bool
    ) -> None:
        """Record the check. `complete` says whether it saw all of the footage."""
        before, after = (
            check.scores(o) for o in (check.current, kept.held_out if kept else check.current)
        )
        self.measure, rows = "agreement" if check.classify else "R²", check.checkable
        if 2 * rows.sum() > len(rows):
            self.before, self.after = before[rows].mean().item(), after[rows].mean().item()
            self.checked = int(rows.sum())
        if check.classify and complete and (not check.evidence.taught.any() or after.mean() > 0.8):
            lacking = (check.targets.sum(0) < 0.5).nonzero()[:, 0].tolist()
            self.missing_classes = [
                names[k] if names else str(k) for k in lacking if k not in check.classes
            ]

    def note_retrieval(self, before: Tensor, after: Tensor, is_kept: bool) -> None:
        self.retrieval = [(ranks == 1).float().mean().item() for ranks in (before, after)]
        if is_kept:
            self.kept, self.reason = "refined", None

    def __str__(self) -> str:
        given = f"{self.view}: {self.clips:,} clips, {self.labelled:,} of them labelled"
        if self.teachers:
            given += f", and {self.paired:,} taught by {', '.join(self.teachers)}"
        lines = [f"{given}.", *self.wrong_cameras]
        if self.wrongly_paired:
            lines.append(
                "The teachers were not used, since their outputs fit these clips no better than "
                "chance. The clips may be wrongly paired or out of step, the teachers may be weak "
                "on this footage, or it may show too few different actions."
            )
        if self.missing_classes:
            lines.append(f"No label or teacher names the classes {listed(self.missing_classes)}.")
        if self.before is not None and self.after is not None:
            shown = "{:.0%}" if self.measure == "agreement" else "{:.2f}"
            lines.append(
                f"On {self.checked:,} held-out clips, {self.measure} is "
                f"{shown.format(self.before)} before and {shown.format(self.after)} after."
            )
        elif self.kept in ("head", "refined"):
            lines.append("No clips could be held out to measure the gain. Score it with evaluate.")
        if self.retrieval:
            lines.append(
                "A held-out clip picks out the teachers' clip of the same moment {:.0%} of the "
                "time, and {:.0%} with trained prompts.".format(*self.retrieval)
            )
        head = f"a head of its own, which reads {', '.join(self.read)}"
        outcomes = {
            "start": f"The view is left as it was: {self.reason}.",
            "alignment": "The view's features are now aligned with the teachers'.",
            "head": f"The view now has {head}.",
            "refined": "The view now has trained prompts, and is fitted to their features.",
        }
        return "\n".join([*lines, outcomes.get(self.kept, f"It was adapted by {self.kept!r}.")])
