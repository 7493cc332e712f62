"""Scoring each task of a temporal model, with simple baselines beside it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.graph import smooth
from pov_prompts.temporal.models import answers, grounding
from pov_prompts.temporal.models.model import TemporalModel
from pov_prompts.temporal.segments import Segment, labels_at, runs, without
from pov_prompts.temporal.tasks import metrics
from pov_prompts.temporal.tasks.classification import WINDOW, pauses
from pov_prompts.temporal.tasks.samples import Sample, Video
from pov_prompts.temporal.tasks.scripts import DRAWS, representatives

Scores = dict[str, dict[str, float]]  # by method, and then by metric
SMOOTHING_SECONDS = 0.5
CANDIDATES = 5


@cpu_by_default()
def evaluate(model: TemporalModel, videos: Sequence[Video], *, seed: int = 0) -> dict[str, Scores]:
    """Scores by task, method and metric. Tasks for which `videos` have no labels are left out."""
    for video in videos:
        model.check(video.features)
    scores = {}
    for name in model.config.tasks:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            cut = [(v, _samples(model, name, v)) for v in videos]
            if usable := [(video, samples) for video, samples in cut if samples]:
                scores[name] = _SCORERS[name](model, usable)
    return scores


Cut = Sequence[tuple[Video, list[Sample]]]


def _samples(model: TemporalModel, name: str, video: Video) -> list[Sample]:
    if not video.actions and name in ("action", "narration"):
        return []
    if name == "next" and not pauses(video, model.config.node_seconds):
        return []
    return model.task(name).samples(model.nodes(video.features), video)


def _outputs(model: TemporalModel, name: str, cut: Cut) -> list[tuple[Sample, Tensor]]:
    return [
        pair
        for _, samples in cut
        for pair in zip(samples, answers.outputs(model, name, samples), strict=True)
    ]


def _smoothed_probe(model: TemporalModel, features: Features) -> Tensor:
    return smooth(model.baselines.probe(features), SMOOTHING_SECONDS / features.spacing)


def _probe_moments(model: TemporalModel, features: Features) -> list[Segment]:
    confidence, labels = _smoothed_probe(model, features).max(1)
    edges, moments = features.edges, []
    for run in without(runs(labels), 0):
        first, stop = int(run.start), int(run.end)
        score = confidence[first:stop].mean().item()
        moments.append(Segment(edges[first], edges[stop], run.label, score))
    return moments


def _percent(hits: Tensor) -> float:
    return 100 * hits.float().mean().item()


def _set_names(model: TemporalModel, metric: str) -> list[str]:
    return [metric] if len(model.config.label_sets) == 1 else [f"verb {metric}", f"noun {metric}"]


def _classes(model: TemporalModel, name: str) -> Tensor:
    """The class in each label set of each action, `[actions, sets]`."""
    return model.task(name).targets([Segment(0, 0, action) for action in model.config.actions])


def _segmentation(model: TemporalModel, cut: Cut) -> Scores:
    truth = [labels_at(model.config.numbered(v.actions), v.features.times) for v, _ in cut]
    methods: dict[str, Callable[[Features], np.ndarray]] = {
        "model": lambda features: answers.segment(model, features),
        "per-frame probe": lambda features: model.baselines.probe(features).argmax(1).numpy(),
        "smoothed probe": lambda features: _smoothed_probe(model, features).argmax(1).numpy(),
    }
    return {
        name: metrics.segmentation_scores(truth, [method(video.features) for video, _ in cut])
        for name, method in methods.items()
    }


def _moments(model: TemporalModel, cut: Cut) -> Scores:
    truth = [model.config.numbered(video.actions) for video, _ in cut]
    methods = {"model": answers.detect, "smoothed probe": _probe_moments}
    return {
        name: {"mAP": metrics.mean_average_precision(truth, [f(model, v.features) for v, _ in cut])}
        for name, f in methods.items()
    }


def _action(model: TemporalModel, cut: Cut) -> Scores:
    samples, logits = zip(*_outputs(model, "action", cut), strict=True)
    truth, classes = torch.cat([s["targets"] for s in samples]), _classes(model, "action")
    by_set = torch.cat(logits).split(model.task("action").sizes, 1)
    clips = [v.features.between(a.start, a.end) for v, _ in cut for a in v.actions]
    probed = torch.stack([model.baselines.probe(clip).mean(0)[1:].argmax() for clip in clips])
    guesses = {
        "model": torch.stack([part.argmax(1) for part in by_set], 1),
        "probe": classes[probed],
        "commonest": classes[model.baselines.follows.cpu().sum(0)[1:].argmax()],
    }
    return {
        name: dict(
            zip(_set_names(model, "accuracy"), map(_percent, (guess == truth).T), strict=True)
        )
        for name, guess in guesses.items()
    }


def _accuracies(model: TemporalModel, name: str, cut: Cut, rival: str, guess: Tensor) -> Scores:
    pairs = _outputs(model, name, cut)
    truth, own = torch.tensor([(s["targets"].item(), out.argmax()) for s, out in pairs]).T
    return {
        "model": {"accuracy": _percent(own == truth)},
        rival: {"accuracy": _percent(guess == truth)},
    }


def _activity(model: TemporalModel, cut: Cut) -> Scores:
    guess = torch.tensor([model.baselines.activity(video.features) for video, _ in cut])
    return _accuracies(model, "activity", cut, "nearest mean", guess)


def _order(model: TemporalModel, cut: Cut) -> Scores:
    return _accuracies(model, "order", cut, "as shown", torch.tensor(1))


def _boundary(model: TemporalModel, cut: Cut) -> Scores:
    errors = defaultdict(list)
    for sample, logits in _outputs(model, "boundary", cut):
        length = len(sample["x"])
        for name, node in (("model", int(logits[:length].argmax())), ("middle", (length - 1) / 2)):
            errors[name].append(abs(node * model.config.node_seconds - sample["time"].item()))
    return {name: {"error (s)": float(np.mean(values))} for name, values in errors.items()}


def _next(model: TemporalModel, cut: Cut) -> Scores:
    """Edit distance of the best of five predicted sequences, at the start of each action."""
    config, task = model.config, model.task("next")
    classes, follows = _classes(model, "next"), model.baselines.follows.cpu()[:, 1:]
    overall = follows.sum(0, keepdim=True)
    follows = torch.cat([follows, 0 * overall]) + 0.01 * overall / overall.sum()
    rng = np.random.default_rng(int(torch.randint(2**31, ())))

    def chain(last: int) -> np.ndarray:
        drawn = [torch.full((DRAWS,), last)]
        for _ in range(config.future):
            drawn.append(follows[drawn[-1]].multinomial(1)[:, 0] + 1)
        return torch.stack(drawn[1:], 1).numpy()

    truth, guesses = [], defaultdict(list)
    for video, _ in cut:
        x, targets = model.nodes(video.features), task.targets(video.actions)
        ids = [action.label for action in config.numbered(video.actions)]
        for index, seen in pauses(video, config.node_seconds):
            truth.append(targets[index : index + config.future])
            futures = {}
            if config.scripts:
                futures["model"], last = answers.foresee(model, x[:seen], rng)
                futures["Markov chain, from the model's last action"] = chain(last)
            else:
                logits = answers.outputs(model, "next", [{"x": x[:seen][-WINDOW:]}])[0]
                by_set = [part.softmax(1) for part in logits.split(task.sizes, 1)]
                drawn = [part.multinomial(CANDIDATES, replacement=True).T for part in by_set]
                guesses["model"].append(torch.stack(drawn, 2))
            futures["Markov chain, told the last action"] = chain(ids[index - 1])
            for name, many in futures.items():
                guesses[name].append(
                    classes[torch.from_numpy(representatives(many, CANDIDATES) - 1)]
                )
    return {
        name: {
            metric: metrics.anticipation_distance(
                [true[:, index].tolist() for true in truth],
                [g[:, : len(true), index].tolist() for g, true in zip(some, truth, strict=True)],
            )
            for index, metric in enumerate(_set_names(model, "edit distance"))
        }
        for name, some in guesses.items()
    }


def _narration(model: TemporalModel, cut: Cut) -> Scores:
    """Each distinct sentence of a video is a query. Finding any one of its occurrences is a hit."""
    narrations_by_video = [samples[0]["narrations"] for _, samples in cut]
    sentences, ids = torch.cat(narrations_by_video).unique(dim=0, return_inverse=True)
    truth, queries, chosen = [], [], []
    ranked, located = defaultdict(list), defaultdict(list)
    for (video, _), own in zip(
        cut, ids.split([len(rows) for rows in narrations_by_video]), strict=True
    ):
        truth.append(
            [a._replace(label=i) for a, i in zip(video.actions, own.tolist(), strict=True)]
        )
        found = grounding.candidates(model, video.features)
        for index in own.unique().tolist():
            queries.append([action for action in truth[-1] if action.label == index])
            ranked["model"].append(grounding.ground(model, found, sentences[index]))
            ranked["random"].append(
                [found.segments[i] for i in torch.randperm(len(found.segments))]
            )
        located["model"].append(grounding.localise(model, found, sentences))
        labels = torch.randint(len(sentences), (len(found.segments),)).tolist()
        located["random"].append(
            [s._replace(label=i) for s, i in zip(found.segments, labels, strict=True)]
        )
        clips = [video.features.between(action.start, action.end) for action in video.actions]
        chosen += _choices(grounding.match_clips(model, clips, sentences[own]), own)
    return {
        name: {
            f"R@{top} at {overlap}": metrics.grounding_recall(queries, ranked[name], top, overlap)
            for top in (1, 5)
            for overlap in (0.3, 0.5)
        }
        | {"localisation mAP": metrics.mean_average_precision(truth, located[name])}
        | {"clip choice": 100 * float(np.mean(chosen, axis=0)[column])}
        for column, name in enumerate(("model", "random"))
    }


def _choices(cosines: Tensor, sentences: Tensor) -> list[tuple[float, float]]:
    """For each sentence: whether its clip beats up to four others, and the chance level."""
    results = []
    for index, row in enumerate(cosines):
        others = row[sentences != sentences[index]]
        others = others[torch.randperm(len(others))[: CANDIDATES - 1]]
        results.append((float((row[index] > others).all()), 1 / (len(others) + 1)))
    return results


_SCORERS: dict[str, Callable[[TemporalModel, Cut], Scores]] = {
    "segmentation": _segmentation,
    "action": _action,
    "boundary": _boundary,
    "activity": _activity,
    "next": _next,
    "order": _order,
    "moments": _moments,
    "narration": _narration,
}
