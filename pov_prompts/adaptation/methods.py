"""The ways to adapt, by name. No torch is imported, so that the command line can list them."""

from dataclasses import dataclass

from pov_prompts.training.tuning import Budget


@dataclass(frozen=True)
class Published:
    """A method from the literature.

    Attributes:
        objective: The name of its class in `published.py`.
        title: Its name in `compare`.
        prompted: Whether it is compared with view prompts on.
    """

    objective: str
    title: str
    budget: Budget
    needs_labels: bool = False
    prompted: bool = False


PUBLISHED = {
    "tent": Published("Tent", "Tent", Budget(1e-3)),
    "shot": Published("Shot", "SHOT", Budget(3e-5)),
    "aad": Published("AaD", "AaD", Budget(3e-5)),
    "infomax": Published("InfoMax", "POV", Budget(1e-2), prompted=True),
    "finetune": Published(
        "FineTune",
        "POV (all weights)",
        Budget(1e-4, 2_000, 5, 30),
        needs_labels=True,
        prompted=True,
    ),
}
ONE_KIND = ("unlabelled", "pairs", "labels")
"""The default method, held to one kind of evidence."""

NAMES = ("auto", *ONE_KIND, "paper", *PUBLISHED)
