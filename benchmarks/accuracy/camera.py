"""Adapting to one new camera and scoring it, through the library's public calls."""

import random
from dataclasses import dataclass

from sets import of

from pov_prompts import adapt, evaluate
from pov_prompts.runs.run import Run

START, NEW = "no footage", "new"


def hits_of(run, rows, view=None):
    labels = [row.label for row in rows]
    return evaluate(run.model, run.inputs(rows), labels, view, precision="auto").hits.tolist()


def half_of(classes):
    return set(random.Random(0).sample(classes, len(classes) // 2))


@dataclass
class Camera:
    """A new camera's footage in one fold. `teachers` has the sources' rows of the same moments."""

    run: Run
    rows: list
    teachers: dict
    test: list

    @classmethod
    def of(cls, run, fold, view):
        teachers = {source: of(fold.adapt, source) for source in fold.sources}
        return cls(run, of(fold.adapt, view), teachers, of(fold.test, view))

    @property
    def every(self):
        return range(len(self.rows))

    @property
    def half(self):
        """The footage of half of the classes."""
        filmed = half_of(self.run.classes)
        return [i for i, row in enumerate(self.rows) if row.label in filmed]

    def adapt(self, kept, paired=(), labelled=(), grouped=True, **options):
        """`kept` and `paired` index the footage; `labelled` indexes `kept`."""
        run, rows = self.run, [self.rows[i] for i in kept]
        if NEW in run.model.views:
            run.model.drop_view(NEW)
        teachers = {
            view: run.inputs([theirs[i] for i in paired])
            for view, theirs in self.teachers.items()
            if paired
        }
        return adapt(
            run.model,
            NEW,
            run.inputs(rows),
            teachers=teachers,
            labels={i: rows[i].label for i in labelled},
            groups=[row.recording or row.event for row in rows] if grouped else None,
            precision="auto",
            **{"refine": False} | options,
        )

    def hits(self):
        return hits_of(self.run, self.test, NEW)
