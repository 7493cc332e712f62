"""Finding where one trace lies in another, or that there is no telling."""

from typing import NamedTuple

import numpy as np

from pov_prompts.data.sync.traces import RATE, fast_length

MAX_DRIFT = 0.0025
"""By how much two clocks' speeds may differ. 29.97 frames a second taken for 30 is 0.001."""

MAX_SLIP = 10.0
"""The most seconds that drift may add up to."""

MARGIN = 2.0
"""By how many standard deviations a match must beat every other offset."""

LEAD = 1.3
"""By what factor it must, too. Footage that repeats itself scores highly at several offsets."""

_CHANCE = 2.5
_PEAK_SECONDS = 0.4
_PIECE_SECONDS = 20
_MOST_PIECES = 32


class Match(NamedTuple):
    """Time t of the second trace is `offset + (1 + drift) * t` of the first.

    Attributes:
        score: How far this offset stands out, in standard deviations.
        rival: The score of the best other offset.
    """

    offset: float
    drift: float
    score: float
    rival: float

    @property
    def sure(self) -> bool:
        return self.score >= max(max(self.rival, _CHANCE) + MARGIN, self.rival * LEAD)


def match(first: np.ndarray, second: np.ndarray) -> Match:
    """The best alignment of two `[C, T]` traces, among all offsets and likely drifts."""
    if not (first.any() and second.any()):
        return Match(0.0, 0.0, 0.0, 0.0)
    if second.shape[1] > first.shape[1]:
        offset, drift, score, rival = match(second, first)
        return Match(-offset / (1 + drift), -drift / (1 + drift), score, rival)
    length = second.shape[1]
    slip = int(min(MAX_DRIFT * length, MAX_SLIP * RATE))
    scores, slips, spread = _scores(first, second, slip)
    best = int(scores.argmax())
    others = np.abs(np.arange(len(scores)) - best) > _PEAK_SECONDS * RATE + slip
    score, rival = float(scores[best] / spread), float(scores[others].max() / spread)
    found = Match((best - length - slips[best] / 2) / RATE, slips[best] / length, score, rival)
    return _refined(first, second, found) if found.sure else found


def _scores(
    first: np.ndarray, second: np.ndarray, slip: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each lag's best score over slips of up to `slip` samples, that slip, and the scores' spread.

    Index i means that the second trace's middle lies `i - T` samples later in the first. A score is
    the sum of the traces' products over the root of the sum of their squares. So long and short
    overlaps compare fairly, and it takes many coincidences, not one large one, to score highly.
    """
    length, lags = second.shape[1], first.shape[1] + second.shape[1]
    count = min(_MOST_PIECES, -(-length // (_PIECE_SECONDS * RATE)))
    edges = np.linspace(0, length, count + 1).astype(int)
    size = fast_length(first.shape[1] + length // count + 1)
    spectra = [np.fft.rfft(first, size), np.fft.rfft(first**2, size)]
    # Each piece is correlated alone. A drift then only shifts the pieces' results, each its way.
    sums = np.zeros((count, 2, lags + 2 * slip), np.float32)
    for piece, start, end in zip(sums, edges[:-1], edges[1:], strict=True):
        backwards, valid = second[:, start:end][:, ::-1], first.shape[1] + end - start - 1
        place = slip + length - end + 1
        for power, spectrum in enumerate(spectra):
            product = (spectrum * np.fft.rfft(backwards ** (power + 1), size)).sum(0)
            piece[power, place : place + valid] = np.fft.irfft(product, size)[:valid]
    middles = (edges[:-1] + edges[1:]) / 2 / length - 0.5
    best, slips, spread = np.full(lags, -np.inf, np.float32), np.zeros(lags), 1.0
    for tried in sorted(range(-slip, slip + 1), key=abs):
        total = np.zeros((2, lags), np.float32)
        for piece, shift in zip(sums, slip + np.rint(tried * middles).astype(int), strict=True):
            total += piece[:, shift : shift + lags]
        scores = total[0] / np.sqrt(np.abs(total[1]) + 1)
        if not tried:
            spread = float(scores.std())
        slips[scores > best] = tried
        np.maximum(best, scores, out=best)
    return best, slips, spread


def _refined(first: np.ndarray, second: np.ndarray, found: Match) -> Match:
    """Climb to the top of the correlation, between samples. Drift is kept only if it is clear."""
    ticks = np.arange(second.shape[1])
    places = found.offset * RATE + (1 + found.drift) * ticks
    shared = (places >= 0) & (places < first.shape[1])
    ticks, places, second = ticks[shared], places[shared], second[:, shared]
    centred = ticks - ticks.mean()
    terms = np.array([np.ones(len(ticks)), centred / centred[-1]])
    places, error = _climb(first, second, places, terms)
    slip = (places[-1] - places[0] - np.ptp(ticks)) / 2
    if abs(slip) < 4 * error:
        places, _ = _climb(first, second, places.mean() + centred, terms[:1])
        return found._replace(offset=float(places[0] - ticks[0]) / RATE, drift=0.0)
    drift = float(slip / centred[-1])
    return found._replace(offset=float(places[0] - (1 + drift) * ticks[0]) / RATE, drift=drift)


def _climb(
    first: np.ndarray, second: np.ndarray, places: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, float]:
    """Newton's method: move `places: [T]` by multiples of `terms: [N, T]` to fit best.

    Also gives the standard error of the last term's multiple.
    """
    known = np.arange(first.shape[1])
    for _ in range(4):
        warped = np.array([np.interp(places, known, channel) for channel in first])
        behind, ahead = (np.roll(warped, step, 1) for step in (1, -1))
        slopes = terms * ((ahead - behind) * second).sum(0) / 2
        bends = (terms * ((2 * warped - ahead - behind) * second).sum(0)) @ terms.T
        inverse = np.linalg.pinv(bends)
        places = places + (inverse @ slopes.sum(1)).clip(-0.5, 0.5) @ terms
    by_second = np.add.reduceat(inverse[-1] @ slopes, np.arange(0, len(places), RATE))
    return places, float(np.linalg.norm(by_second))
