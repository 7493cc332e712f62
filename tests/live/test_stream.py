"""A stream, and any windows that share their frames, give what the model gives for whole clips."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from pov_prompts import InputError, Stream, load_backbone, wrap_with_view_prompts
from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.overlapping import aligned_windows
from pov_prompts.method.bottlenecks import Bottleneck
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.mixture import MixedHeads
from pov_prompts.runs.features import features_of
from pov_prompts.runs.run import Run
from pov_prompts.runs.timeline import predict_timelines
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.runtime import Runtime
from tests.clips import write_video

CLASSES = ["take", "put", "open"]


def build(kind="framewise"):
    """Its clips have 4 frames and last 2 s. In an adapted one, the wrist has every part."""
    torch.manual_seed(0)
    options = {} if kind == "mvit" else {"pretrained": False, "framewise": True}
    name = "mvit-tiny" if kind == "mvit" else "timm/test_vit"
    backbone, shape = load_backbone(name, num_frames=4, size=32, num_classes=3, **options)
    shape = replace(shape, seconds=2.0)
    model = wrap_with_view_prompts(backbone, ["a", "wrist"], classes=CLASSES, preprocessing=shape)
    if kind == "adapted":
        model.host.set_classifier(mixed := MixedHeads(model.host.classifier.in_features, 3, 2))
        view = model.view_prompts["wrist"]
        view.bottleneck = Bottleneck(model.host.widths, 2)
        width = model.read(torch.zeros(1, 3, 4, 32, 32), describe=True).descriptors.shape[1]
        view.head = ViewHead(0.05 * torch.randn(3, width), torch.randn(3), 0.5)
        for tensor in (*view.bottleneck.up, mixed.other_weights, mixed.means):
            tensor.data.normal_(std=0.05)
    return model.eval()


def noise(count, size=(32, 32)):
    return np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)


def answers(stream, frames, fps, start=0.0):
    pushed = (stream.push(frame, start + n / fps) for n, frame in enumerate(frames))
    return [answer for answer in pushed if answer]


def count_encoded(model):
    counts = []
    model.host.blocks[0].register_forward_hook(lambda _, __, out: counts.append(len(out)))
    return counts


@pytest.mark.parametrize("kind", ["framewise", "adapted", "mvit"])
def test_a_window_gives_the_models_own_logits(kind):
    model, frames = build(kind), noise(40)
    found = answers(Stream(model, "wrist", rate=10), frames, 10, start=1.7e9)
    assert len(found) == 25
    for last, answer in enumerate(found, 15):
        clip = torch.from_numpy(frames[last - 15 : last + 1 : 5]).permute(0, 3, 1, 2)
        expected = model(model.preprocessing(clip[None]), view="wrist")[0]
        torch.testing.assert_close(answer.logits, expected, atol=1e-4, rtol=1e-4)
    first = found[0].logits.softmax(0)
    assert (found[0].label, found[0].probability) == (CLASSES[first.argmax()], first.max())


@pytest.mark.parametrize(("fps", "rate"), [(30, 5), (30, 0.7), (7, 3), (12, 100), (200, 5)])
def test_labels_come_at_the_rate_and_each_frame_is_encoded_once(fps, rate):
    model = build()
    encoded = count_encoded(model)
    found = answers(Stream(model, rate=rate), noise(8 * fps), fps)
    assert len(found) == pytest.approx(6.5 * min(rate, fps), abs=1)
    assert sum(encoded) == len({bytes(f.numpy()) for answer in found for f in answer.clip})
    assert sum(encoded) <= 8 * (rate + 2)


@pytest.mark.parametrize("crop", [False, True])
def test_frames_of_any_size_are_framed_as_in_training(tmp_path, crop):
    model = build()
    model.preprocessing = replace(model.preprocessing, crop=crop)
    frames = noise(4, (3, 5)).repeat(30, 1).repeat(30, 2)
    video = write_video(tmp_path / "v.mp4", frames, 2, codec="libx264rgb", pix_fmt="rgb24", qp=0)
    [answer] = answers(Stream(model), frames, 2)
    assert (answer.clip.float() - Run(model).clips([Row(video)])[0]["clip"]).abs().mean() < 3
    odd = [torch.from_numpy(noise(1, (7, 90))[0]), frames[0][..., ::-1], noise(1, (1, 1))[0]]
    assert len(answers(Stream(model), 2 * odd, 2)) == 3


def test_a_reused_buffer_is_copied_and_memory_does_not_grow():
    def tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    stream, buffer, counts = Stream(build()), np.empty((32, 32, 3), np.uint8), []
    for n, buffer[:] in enumerate(noise(600)):
        answer = stream.push(buffer, min(n, 400) / 20)  # In the end, the clock stands still.
        assert answer is None or not torch.equal(answer.clip[0], answer.clip[1])
        counts += [tensors()] if n in (199, 399, 599) else []
    assert max(counts) - counts[0] <= 3


@pytest.mark.parametrize("kind", ["framewise", "mvit"])
def test_a_still_or_black_picture_gets_no_label(kind):
    model, picture = build(kind), noise(1, (8, 8)).repeat(16, 1).repeat(16, 2) // 2
    grainy = picture + noise(12, (128, 128)) // 16
    for frames in (0 * grainy, picture.repeat(12, 0), grainy):
        assert {(a.label, a.probability) for a in answers(Stream(model), frames, 4)} == {(None, 0)}
    assert all(answer.label for answer in answers(Stream(model, idle=False), grainy, 4))
    for n, frame in enumerate(grainy):
        frame[60:68, 2 * n : 2 * n + 8] = 255
    assert all(answer.label for answer in answers(Stream(model), grainy, 4))


def test_probabilities_are_smoothed():
    first, second = answers(Stream(build("adapted"), "wrist", rate=4), noise(8), 4)
    shares = first.logits.softmax(0) / np.e + second.logits.softmax(0) * (1 - 1 / np.e)
    assert second.probability == pytest.approx(float(shares.max()), abs=1e-5)


def test_bad_input():
    model, frame = build(), noise(1)[0]
    for options in ({"view": "top"}, {"rate": 0}, {"rate": np.inf}, {"window": -1}):
        with pytest.raises(InputError, match=r"'wrist'|above 0"):
            Stream(model, **options)
    stream = Stream(model)
    for wrong in (frame / 255, frame[..., 0], frame.T, frame[:0], None):
        with pytest.raises(InputError, match=r"uint8 \[H, W, 3\]"):
            stream.push(wrong, 0)
    stream.push(frame, 5)
    for seconds in (4, np.nan):
        with pytest.raises(InputError, match="reset"):
            stream.push(frame, seconds)
    stream.reset()
    assert len(answers(stream, noise(4), 2)) == 1


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "v.mp4", noise(20 * 30), 30)


def test_overlapping_rows_share_frames_within_each_view(video):
    run = Run(build("adapted"))
    clips = run.inputs([Row(video, start=n / 2, end=n / 2 + 2) for n in range(20)] * 2)
    views, encoded = ["wrist"] * 20 + [None] * 20, count_encoded(run.model)
    found = read(run.model, Chosen(clips, range(40)), views, Runtime("float32"), describe=True)
    assert sum(encoded) == 2 * 23
    expected = run.model.read(torch.stack([clips[n] for n in range(40)]), views, describe=True)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_timelines_and_features_share_frames(video):
    run = Run(build())
    encoded = count_encoded(run.model)
    assert len(features_of(run, video, precision="float32").values) == 73
    assert sum(encoded) == 73 + 6
    encoded.clear()
    predict_timelines(run, [Row(video)], Runtime("float32"))
    assert sum(encoded) < 110  # Its 137 windows have 548 frames.


@pytest.mark.parametrize("span", [(3, 3.5), (3, 5.01), (0, 4.6), (1.234, 31)])
def test_aligned_windows_cover_their_span_and_stay_inside(span):
    for lengths in ([2], [4 / 3, 2, 3, 4.5]):
        shown, covered = np.array(aligned_windows(span, lengths, 8, 1 / 4)).transpose(1, 0, 2)
        assert shown.min() > span[0] - 1e-6 and shown.max() < span[1] + 1e-6
        assert (covered.min(), covered.max()) == span
        assert (covered[1:, 0] < np.maximum.accumulate(covered[:-1, 1])).all()
        expected = {round(min(length, span[1] - span[0]), 6) for length in lengths}
        assert set(np.diff(shown).round(6).ravel()) == expected
