"""Open-set rejection: telling whether a clip shows any of the classes that a model knows."""

from torch import Tensor

from pov_prompts.method.corrections import Rejection

REFUSED = 0.05
"""The share of known actions that a view's threshold is set to refuse."""

FEWEST_CLIPS = round(1 / REFUSED) - 1


def familiarity(logits: Tensor) -> Tensor:
    """`[N, K] -> [N]`, from 0 to 1: how close the centred logits are to a one-hot vector.

    An unknown action tends to resemble several classes at once, which the top probability hides.
    The 1 under the root makes small logits score low too, which is all that two classes can show.
    """
    centred = logits.float() - logits.float().mean(1, keepdim=True)
    return centred.amax(1) / (centred.square().sum(1) + 1).sqrt()


def rejection_from(held_out_logits: Tensor) -> Rejection | None:
    """The threshold that refuses `REFUSED` of clips like these, or None if they are too few.

    It is the split-conformal quantile, so a small sample errs towards refusing less.
    """
    rank = int(REFUSED * (len(held_out_logits) + 1))
    return Rejection(familiarity(held_out_logits).kthvalue(rank).values) if rank else None
