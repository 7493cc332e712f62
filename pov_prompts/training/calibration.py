"""Setting a view's threshold for "none of these" from held-out clips."""

from pov_prompts._utils.errors import InputError
from pov_prompts.method.familiarity import FEWEST_CLIPS, rejection_from
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.items import inputs_of
from pov_prompts.training.reading import Chosen, read, runtime_for
from pov_prompts.training.stages import modes_kept


def set_threshold(
    model: PromptedModel, clips: Items, view: str, *, precision: str = "float32"
) -> None:
    """Make `view` answer "none of these" for about 5% of clips like these, and for most others.

    `train_frozen`, and `adapt` with teachers or labels, do this by themselves.

    Args:
        clips: At least 19 of the camera's clips, which the model was not trained or adapted on.
            They need no labels, but must show its classes.
    """
    owner, clips = model.view_prompts[view], inputs_of(model, clips, precision=precision)
    if len(clips) < FEWEST_CLIPS:
        raise InputError(f"A threshold for {view!r} needs {FEWEST_CLIPS} clips, not {len(clips)}.")
    with modes_kept(model):
        found = read(model, Chosen(clips, range(len(clips))), view, runtime_for(model, precision))
    owner.rejection = rejection_from(found.outputs)
