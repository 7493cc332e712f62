"""The usual scores for long videos. Arguments have one entry per video; results are percentages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pov_prompts._utils.extras import naming_extras
from pov_prompts.temporal.segments import Segment, runs, spans, tiou, without

Labels = Sequence[ArrayLike]
Segments = Sequence[Sequence[Segment]]


@naming_extras()
def step_scores(truth: Labels, clusters: Labels, *, drop_absent: bool = True) -> dict[str, float]:
    """EgoProceL's F1 and IoU: clusters are matched one to one with true steps, video by video.

    Background counts as a step, and unmatched steps are left out of the means. Without
    `drop_absent`, a step that a video lacks may take up a cluster, as in the reference script.
    """
    from scipy.optimize import linear_sum_assignment

    num_steps = max(int(np.asarray(steps).max()) for steps in truth) + 1
    scores = []
    for steps, found in zip(truth, clusters, strict=True):
        overlap = np.zeros((num_steps, int(np.asarray(found).max()) + 1))
        np.add.at(overlap, (np.asarray(steps), np.asarray(found)), 1)
        if drop_absent:
            overlap = overlap[overlap.any(1)]
        rows, columns = linear_sum_assignment(overlap, maximize=True)
        pairs = np.stack([overlap[rows, columns], overlap.sum(1)[rows], overlap.sum(0)[columns]])
        shared, true, predicted = pairs[:, pairs[1] > 0]
        totals = np.stack([predicted.clip(min=1), true, true + predicted - shared])
        scores.append((shared / totals).mean(1))
    precision, recall, iou = 100 * np.mean(scores, axis=0)
    return {"F1": float(2 * precision * recall / (precision + recall)), "IoU": float(iou)}


def levenshtein(first: Sequence[int], second: Sequence[int]) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    other, index = np.asarray(second), np.arange(len(second) + 1)
    row = index
    for item in first:
        row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (other != item))]
        row = np.minimum.accumulate(row - index) + index
    return int(row[-1])


def segmentation_scores(truth: Labels, predicted: Labels, background: int = 0) -> dict[str, float]:
    """Frame accuracy, edit score and segmental F1 at three overlaps, as MS-TCN defines them."""
    thresholds = (0.10, 0.25, 0.50)
    edits, hits, total = [], np.zeros(len(thresholds)), 0
    for video in zip(truth, predicted, strict=True):
        true, found = (without(runs(labels), background) for labels in video)
        names, guesses = [s.label for s in true], [s.label for s in found]
        edits.append(1 - levenshtein(names, guesses) / max(len(true), len(found), 1))
        total += len(true) + len(found)
        best = _best_overlaps(true, found)
        hits += [np.count_nonzero(best >= k) for k in thresholds]
    f1 = 200 * hits / total if total else hits + 100
    return {
        "accuracy": 100 * float(np.mean(np.concatenate(truth) == np.concatenate(predicted))),
        "edit": 100 * float(np.mean(edits)),
    } | {f"F1@{k:.2f}": float(score) for k, score in zip(thresholds, f1, strict=True)}


def _best_overlaps(true: Sequence[Segment], found: Sequence[Segment]) -> np.ndarray:
    """For each true run, the highest tIoU among the found runs of its label that match it best."""
    times, labels = spans(true), np.array([segment.label for segment in true])
    starts, ends = times.T.copy()
    best = np.zeros(len(true))
    for run in found:
        first, stop = ends.searchsorted(run.start, "right"), starts.searchsorted(run.end)
        if first < stop:
            overlap = tiou(spans([run]), times[first:stop])[0] * (labels[first:stop] == run.label)
            match = first + overlap.argmax()
            best[match] = max(best[match], overlap.max())
    return best


def mean_average_precision(
    truth: Segments, detections: Segments, thresholds: Sequence[float] = (0.1, 0.2, 0.3, 0.4, 0.5)
) -> float:
    """Interpolated average precision, averaged over the true classes and the tIoU thresholds."""
    precisions = []
    for label in {segment.label for video in truth for segment in video}:
        scores, hits, num_true = [], [], 0
        for video in zip(truth, detections, strict=True):
            true, found = ([s for s in segments if s.label == label] for segments in video)
            found.sort(key=lambda segment: -segment.score)
            overlap = tiou(spans(found), spans(true))
            hits.append(np.stack([_claims(overlap, threshold) for threshold in thresholds]))
            scores += [segment.score for segment in found]
            num_true += len(true)
        ranked = np.hstack(hits)[:, np.argsort(np.negative(scores), kind="stable")]
        precision = ranked.cumsum(1) / np.arange(1, len(scores) + 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        precisions.append((envelope * ranked).sum(1) / num_true)
    return 100 * float(np.mean(precisions))


def _claims(overlap: np.ndarray, threshold: float) -> np.ndarray:
    """Which detections are true positives. Taken in order, each may match one unmatched truth."""
    hits, free = np.zeros(len(overlap), dtype=bool), np.ones(overlap.shape[1], dtype=bool)
    for row in np.flatnonzero((overlap >= threshold).any(1)):
        best = (overlap[row] * free).argmax()
        if free[best] and overlap[row, best] >= threshold:
            hits[row], free[best] = True, False
    return hits


def grounding_recall(truth: Segments, ranked: Segments, top: int, threshold: float) -> float:
    """The share of queries whose `top` intervals overlap any true one by more than `threshold`."""
    pairs = zip(truth, ranked, strict=True)
    found = [(tiou(spans(best[:top]), spans(true)) > threshold).any() for true, best in pairs]
    return 100 * float(np.mean(found))


def anticipation_distance(
    truth: Sequence[Sequence[int]], candidates: Sequence[Sequence[Sequence[int]]]
) -> float:
    """The edit distance per future action of each sample's best candidate. Lower is better."""
    pairs = zip(truth, candidates, strict=True)
    best = [min(levenshtein(true, guess) for guess in some) / len(true) for true, some in pairs]
    return 100 * float(np.mean(best))
