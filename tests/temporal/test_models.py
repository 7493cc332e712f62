import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, normalize, pad
from torch.testing import assert_close

from pov_prompts import temporal
from pov_prompts._utils.errors import InputError
from pov_prompts.temporal import Features, Segment
from pov_prompts.temporal.models.backpack import MaxInteraction, MeanInteraction
from pov_prompts.temporal.models.folder import CONFIG, WEIGHTS
from pov_prompts.temporal.models.model import TASKS
from pov_prompts.training.temporal import evaluate, new_model
from tests.temporal import kitchen
from tests.temporal.kitchen import CHANNELS, RECIPE, SENTENCES, SMALL, TEST, TRAIN, trained

NAMES = [" ".join(action) for action in RECIPE]
CLASSIFYING = ["segmentation", "action", "boundary", "activity", "next", "order"]
MANY = TRAIN + [kitchen.video(seed) for seed in range(20, 32)]  # Six overfit the boundaries.
SHAPES = [
    {"system": "egopack"},
    {"system": "egopack", "scripts": []},
    {"system": "hier-egopack", "levels": 3},
    {
        "system": "hier-egopack",
        "levels": 2,
        "pooling": "max",
        "top_down": False,
        "fusion": "logits",
    },
    {"system": "hiero"},
]


@pytest.fixture(scope="module", params=["egopack", "hier-egopack"])
def model(request):
    return trained(CLASSIFYING, 70, videos=MANY, system=request.param, levels=2, scripts=[])


@pytest.fixture(scope="module")
def hiero():
    return trained(["narration"], 20, levels=3, depth=1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("backpack", [False, True])
@torch.no_grad()
def test_a_videos_output_is_the_same_alone_and_in_a_padded_batch(shape, backpack):
    source = new_model(TRAIN, list(TASKS), **SMALL | shape).eval()
    source.pack(TRAIN)
    for name in TASKS:
        model = source.for_new_task(name).eval() if backpack else source
        samples = [model.task(name).samples(model.nodes(v.features), v)[0] for v in TEST[:3]]
        samples.append(samples[0] | {"x": samples[0]["x"][:1]})
        batch = model.batch(samples)
        batch["x"][~batch["mask"]] = torch.nan
        together, levels = model(name, batch)
        for row, sample in enumerate(samples):
            alone, found = model(name, model.batch([sample]))[0][0], together[row]
            if name == "moments":
                found = found[torch.cat([level.mask[row] for level in levels])]
            assert_close(found[: len(alone)], alone, atol=1e-5, rtol=1e-5)


def test_all_tasks_learn_together_and_beat_guessing(model):
    scores = evaluate(model, TEST)
    assert scores["segmentation"]["model"]["F1@0.50"] > 90
    assert scores["action"]["model"] == {"verb accuracy": 100, "noun accuracy": 100}
    assert scores["action"]["probe"] == scores["action"]["model"]
    assert scores["action"]["commonest"] == {"verb accuracy": 25, "noun accuracy": 50}
    assert scores["activity"] == {"model": {"accuracy": 100}, "nearest mean": {"accuracy": 100}}
    assert scores["boundary"]["model"]["error (s)"] < scores["boundary"]["middle"]["error (s)"] / 2
    assert max(row["verb edit distance"] for row in scores["next"].values()) < 10
    assert scores["order"]["model"]["accuracy"] > 85


def test_predictions_have_names_and_times(model):
    video = TEST[1]
    first, second = video.actions[1:3]
    answers = temporal.predict(model, video.features, [first[:2], second[:2], first[:2]])
    assert [row["label"] for row in answers["segmentation"]] == NAMES
    starts = [row["start"] for row in answers["segmentation"]]
    assert starts == pytest.approx([action.start for action in video.actions], abs=0.5)
    assert [row["label"] for row in answers["action"]] == [NAMES[1], NAMES[2], NAMES[1]]
    assert [row["before_next"] > 0.5 for row in answers["order"]] == [True, False]
    assert answers["activity"][0]["label"] == video.activity
    so_far = video.features.between(0, first.end)
    answers = temporal.predict(model, so_far, [(first.start - 2, first.start + 2)])
    assert [row["label"] for row in answers["next"][:2]] == NAMES[2:]
    if model.config.system != "egopack":  # GraphSAGE cannot tell before from after.
        assert answers["boundary"][0]["time"] == first.start
    errors = []
    for video in TEST:
        starts = [action.start for action in video.actions[1:]]
        found = temporal.predict(model, video.features, [(s - 2, s + 2) for s in starts])
        errors += [abs(row["time"] - s) for row, s in zip(found["boundary"], starts, strict=True)]
    assert errors.count(0) >= 0.75 * len(errors), errors


def test_features_at_another_rate_give_the_same_segments(model):
    features = TEST[0].features
    faster = Features.of(features.values.repeat(3, axis=0), rate=12)
    assert [row["label"] for row in temporal.predict(model, faster)["segmentation"]] == NAMES
    with pytest.raises(InputError, match="3 channels, and the model takes 12"):
        temporal.predict(model, Features.of(features.values[:, :3], rate=4))


def test_unknown_actions_count_as_mistakes(model):
    video = replace(TEST[0], actions=[a._replace(label=("fry", "egg")) for a in TEST[0].actions])
    scores = evaluate(model, [video])
    assert (
        scores["segmentation"]["model"]["F1@0.10"]
        == scores["action"]["model"]["verb accuracy"]
        == 0
    )


def test_anticipation_never_sees_what_it_foresees(model):
    video = TEST[0]
    values = video.features.values.copy()
    values[video.features.times > video.actions[0].end] = 99
    changed = replace(video, features=Features.of(values, rate=4))
    before, after = (
        model.task("next").samples(model.nodes(v.features), v) for v in (video, changed)
    )
    assert_close(before[0], after[0])
    assert not torch.equal(before[1]["x"], after[1]["x"])


def test_every_future_step_has_its_own_output():
    model = new_model(TRAIN, ["next"], future=20, scripts=[], **SMALL).eval()
    output = model("next", model.batch([{"x": model.nodes(TEST[0].features)}]))[0][0]
    assert torch.pdist(output).min() > 1e-2


def test_moments_are_found():
    model = trained(["moments"], 40, levels=3)
    assert evaluate(model, TEST)["moments"]["model"]["mAP"] > 90
    best = temporal.predict(model, TEST[0].features)["moments"][0]
    true = TEST[0].actions[NAMES.index(best["label"])]
    assert (best["start"], best["end"]) == pytest.approx(true[:2], abs=1)


@pytest.mark.parametrize("system", ["egopack", "hier-egopack", "hiero"])
def test_videos_with_no_actions_train_and_runs_repeat(system, monkeypatch):
    monkeypatch.setattr("pov_prompts.temporal.models.chunks.CHUNK_NODES", 20)
    monkeypatch.setattr(
        "tests.temporal.kitchen.TRAIN",
        [TRAIN[0], *[replace(TRAIN[1], actions=[], narrations=SENTENCES[:0])] * 3],
    )
    first, again, other = (
        trained(list(TASKS), 1, True, system=system, levels=2, seed=s) for s in (0, 0, 1)
    )
    assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.prototypes, other.prototypes)


def test_chunks_share_out_rows_and_actions():
    video = replace(TEST[0], features=Features.of(torch.eye(10), rate=1), narrations=SENTENCES[:2])
    first, second = replace(video, actions=[Segment(1, 2, "a"), Segment(4, 7, "b")]).chunks(6)
    assert (first.actions, second.actions) == (
        [Segment(1, 2, "a"), Segment(4, 5, "b")],
        [Segment(0, 2, "b")],
    )
    assert second.features.values.argmax(1).tolist() == [5, 6, 7, 8, 9]
    assert_close(second.narrations, SENTENCES[1:2])


@torch.no_grad()
def test_a_prototype_is_the_mean_neck_output_of_its_action(model):
    rows = []
    for video in MANY[::2]:  # the first action of the first activity
        nodes, (start, end, *_) = (
            model.encode(model.batch([{"x": model.nodes(video.features)}]))[0],
            video.actions[0],
        )
        rows.append(
            model.task("action")
            .neck(nodes.x[(start <= nodes.times) & (nodes.times <= end)])
            .mean(0)
        )
    assert model.prototypes.shape == (len(CLASSIFYING), 2 * len(RECIPE), SMALL["width"])
    assert_close(model.prototypes[1, 0], torch.stack(rows).mean(0))


@torch.no_grad()
def test_interactions_follow_their_formulas():
    torch.manual_seed(0)
    query, prototypes = torch.randn(6), torch.randn(30, 6)

    def closest(q, count):
        return prototypes[torch.cosine_similarity(q, prototypes).argsort()[-count:]]

    flat, q = MaxInteraction(6), query
    for layer in flat.layers:
        q = q + layer(torch.cat([q, closest(q, 4).amax(0)]))
    assert_close(flat(query, prototypes), q)
    deep, near, lrelu = MeanInteraction(6), closest(query, 8), torch.nn.LeakyReLU(0.2)
    u = lrelu(deep.root1(query) + deep.mix1(near.mean(0)))
    expected = deep.out(deep.root2(u) + deep.mix2(lrelu(deep.root1(near)).mean(0)))
    assert_close(deep(query, prototypes), expected)


@pytest.mark.parametrize("task", ["action", "next"])
def test_a_new_task_trains_what_it_should(model, task, tmp_path):
    new, flat = trained([task], 2, source=model, scripts=[]), model.config.system == "egopack"

    def same(one, other):
        return all(map(torch.equal, one.parameters(), other.parameters(), strict=False))

    assert torch.equal(new.backpack.prototypes, model.prototypes)
    assert same(new.backpack.necks[0], model.task("segmentation").neck) == flat
    assert same(new.backbone, model.backbone) == (flat and task == "next")
    temporal.save(new, tmp_path)
    loaded, question = temporal.load(tmp_path), (TEST[0].features, [(1, 3)])
    assert temporal.predict(loaded, *question) == temporal.predict(new, *question)


@pytest.mark.parametrize("task", ["action", "next"])
@pytest.mark.parametrize("system", ["egopack", "hier-egopack"])
@torch.no_grad()
def test_a_new_task_reads_the_prototypes(system, task):
    source = new_model(TRAIN, ["segmentation"], system=system, **SMALL)
    source.pack(TRAIN)
    new = new_model(TRAIN, [task], source=source, scripts=[]).eval()
    batch = new.batch(new.task(task).samples(new.nodes(TEST[0].features), TEST[0]))
    outputs = []
    for value in (1, -1):
        new.backpack.prototypes.fill_(value)
        outputs.append(new(task, batch)[0])
    assert (outputs[0] - outputs[1]).abs().amax(2).min() > 1e-3


@pytest.mark.parametrize("kind", [MaxInteraction, MeanInteraction])
def test_prototypes_carry_what_a_new_tasks_labels_leave_out(kind):
    """Only the prototypes know each action's group, and half of the actions have no new label."""
    torch.manual_seed(0)
    looks, groups = 4 * normalize(torch.randn(120, 12)), torch.arange(120) % 2
    queries = pad(looks, (0, 4))
    prototypes = torch.cat([looks, (2 * groups[:, None] - 1).expand(-1, 4)], 1).repeat(8, 1)
    interaction, head = kind(16), torch.nn.Linear(16, 2)
    optimizer = torch.optim.Adam([*interaction.parameters(), *head.parameters()], 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        cross_entropy(head(interaction(queries[:60], prototypes)), groups[:60]).backward()
        optimizer.step()

    def accuracy(prototypes):
        return (head(interaction(queries[60:], prototypes)).argmax(1) == groups[60:]).float().mean()

    assert accuracy(prototypes) > 0.8
    prototypes[:, 12:] = 0
    assert accuracy(prototypes) < 0.7


def test_the_backbone_learns_through_the_new_neck_only(model):
    new = model.for_new_task("segmentation")
    new.task("segmentation").neck.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    new("segmentation", new.batch([{"x": new.nodes(TEST[0].features)}]))[0].sum().backward()
    assert all(p.grad is None for p in new.backbone.parameters())
    assert all(p.grad is not None for p in new.backpack.interactions.parameters())


def test_hiero_grounds_localises_and_chooses_clips(hiero):
    scores = evaluate(hiero, TEST)["narration"]
    assert scores["model"]["clip choice"] == 100
    assert scores["random"]["clip choice"] == 25
    for metric in ("R@1 at 0.3", "localisation mAP"):
        assert scores["model"][metric] > scores["random"][metric] + 25
    steps = temporal.learn_procedure(hiero, TEST[0].features, 4)
    assert {step.label for step in steps} == {0, 1, 2, 3}
    assert (steps[0].start, steps[-1].end) == (0, TEST[0].features.end)


def test_grounding_copes_with_no_long_run(hiero):
    brief = Features.of(torch.eye(CHANNELS)[:4], rate=2)
    found = temporal.candidates(hiero.train(), brief)
    assert [segment[:2] for segment in found.segments] == [(0, 0.5), (0.5, 1), (1, 1.5), (1.5, 2)]
    with pytest.raises(InputError, match="5 channels, and the model takes 6"):
        temporal.ground(hiero, found, torch.ones(5))


def test_a_load_applies_everything_or_raises(hiero, tmp_path):
    temporal.save(hiero, tmp_path)
    with pytest.raises(InputError, match="already exists"):
        temporal.save(hiero, tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    tensors["middle"] = tensors.pop("centre")
    save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match="'centre', 'middle'"):
        temporal.load(tmp_path)
    document = json.loads((tmp_path / CONFIG).read_text())
    huge = document | {"model": document["model"] | {"depth": 10**9}}
    for content, cause in [
        (document | {"format_version": 3}, "format, 3"),
        (huge, "depth"),
        ([], "sound"),
    ]:
        (tmp_path / CONFIG).write_text(json.dumps(content))
        with pytest.raises(InputError, match=cause):
            temporal.load(tmp_path)
