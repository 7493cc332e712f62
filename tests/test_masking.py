import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pov_prompts import InputError, MaskPrompts, load_view_prompts, view_tuning_loss
from tests.hosts import HOSTS, assert_differs, assert_equal, build, wrapped

NAN = [math.nan] * 4


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(1, 9),
    st.lists(st.tuples(st.integers(-6, 15), st.integers(-6, 12)), min_size=3, max_size=3),
)
def test_patches_add_up_and_are_cut_at_the_border(size, corners):
    masks, frame = MaskPrompts(size), torch.randn(3, 8, 11)
    boxes = torch.tensor([[x - 1, y - 2, x + size + 1, y + size + 2] for x, y in corners])
    canvas = torch.zeros(3, 60, 60)
    for patch, (x, y) in zip(masks.patches, corners, strict=True):
        canvas[:, 20 + y : 20 + y + size, 20 + x : 20 + x + size] += patch
    assert_equal(masks(frame, boxes), frame + canvas[:, 20:28, 20:31])


def test_no_box_no_mask():
    everything = [[2, 2, 6, 6], [12, 2, 16, 6], [6, 12, 10, 16]]
    boxes = torch.tensor([everything, [NAN, everything[1], [0, 0, 0, 0]], [NAN] * 3])
    masked = MaskPrompts(2)(torch.zeros(3, 3, 20, 20), boxes)
    assert masked.any(1).sum((1, 2)).tolist() == [3 * 4, 4, 0]
    assert masked.isfinite().all() and not masked[..., 0, 0].any()


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_masks_apply_in_training_only_and_are_saved(name, kind, tmp_path):
    model, clips = wrapped(name, masks=MaskPrompts(5, kind))
    boxes = torch.tensor([8.0, 4, 20, 12]).expand(3, *[4] * (clips.ndim == 5), 3, 4)
    assert_equal(model(clips, boxes=boxes), model(clips))
    assert_differs(model.train()(clips, boxes=boxes), model(clips))
    changed = (model.apply_masks(clips, boxes) != clips).flatten(0, -3)
    assert changed[:, 6:11, 12:17].all() and changed.sum() == 25 * len(changed)
    view_tuning_loss(model, clips, torch.tensor([0, 1, 2]), "top", boxes=boxes).backward()
    assert (model.masks.patches.grad is not None) == (kind == "soft")
    model.save_pretrained(tmp_path)
    loaded = load_view_prompts(build(name)[0], tmp_path).train()
    assert_equal(loaded(clips, boxes=boxes), model(clips, boxes=boxes))


def test_boxes_of_the_wrong_shape_or_with_no_masks_are_refused():
    model, clips = wrapped(masks=MaskPrompts())
    with pytest.raises(InputError, match=r"\(3, 4, 3, 4\)"):
        model.train()(clips, boxes=torch.zeros(3, 3, 4))
    with pytest.raises(InputError, match="masks="):
        wrapped()[0](clips, boxes=torch.zeros(3, 4, 3, 4))


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_a_model_with_masks_moves_to_channels_last(kind):
    model, clips = wrapped(masks=MaskPrompts(4, kind))
    boxes = torch.tensor([2.0, 2, 9, 9]).expand(3, clips.shape[2], 3, 4)
    expected = model.train()(clips, boxes=boxes)
    assert_equal(model.to(memory_format=torch.channels_last_3d)(clips, boxes=boxes), expected, 1e-4)
