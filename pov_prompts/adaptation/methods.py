"""The ways to adapt, by name. No torch is imported, so that the command line can list them."""

PUBLISHED = ("tent", "shot", "aad", "infomax", "finetune")
"""Each is a file in `published/`, whose class `Objective` is a `PublishedMethod`."""

NAMES = ("auto", "unlabelled", "pairs", "labels", "paper", *PUBLISHED)
