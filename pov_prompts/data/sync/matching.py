"""Aligning two traces by cross-correlation, and judging whether the alignment can be trusted."""

import math
from typing import NamedTuple

import numpy as np

from pov_prompts.data.sync.traces import RATE, fast_length

MAX_DRIFT = 0.045
"""By how much two clocks' speeds may differ. 24 frames a second taken for 25 is 0.042."""

FINE_DRIFT = 0.0025
"""The drifts that one search of two whole traces covers. 29.97 taken for 30 is 0.001."""

MAX_SLIP = 10.0
"""The most seconds that such a drift may add up to."""

RIVALS, MARGINS = (2.6, 4.7), (1.9, 4.0)
"""How far the best offset's score must exceed the runner-up's (the rival's).

The margin rises through `MARGINS` as the rival's score rises through `RIVALS`, whose first value is
the chance level. All are in standard deviations. A rival above chance means that the footage
matches at several offsets, as unrelated episodes of one length do, so a win is more likely luck.
"""

LEAD = 1.3
"""The best score must also be this multiple of the rival's, which rejects repetitive footage."""

_CLEAR = 3.0
"""The standard deviations of evidence that it takes to believe in a drift."""

_BREAK = 4.0
"""The log odds at which part of a trace is believed to lie at another offset."""

_PEAK_SECONDS = 0.4
_EXCERPT_SECONDS, _MOST_EXCERPTS = 80, 4
_PIECE_SECONDS, _MOST_PIECES = 2, 32


class Match(NamedTuple):
    """Time t of the second trace is `offset + (1 + drift) * t` of the first.

    Attributes:
        score: How far this offset stands out, in standard deviations.
        rival: The score of the best other offset.
        steady: False if some part of the traces clearly matches at another offset.
    """

    offset: float
    drift: float
    score: float
    rival: float
    steady: bool = True

    @property
    def sure(self) -> bool:
        bar = max(self.rival, RIVALS[0])
        leads = self.score >= max(bar + np.interp(bar, RIVALS, MARGINS), LEAD * bar)
        # A drift at the edge of those searched may be a far greater one.
        return bool(leads and self.steady and abs(self.drift) <= MAX_DRIFT)


def match(first: np.ndarray, second: np.ndarray) -> Match:
    """The best alignment of two `[C, T]` traces, among all offsets and likely drifts."""
    if not (first.any() and second.any()):
        return Match(0.0, 0.0, 0.0, 0.0)
    if second.shape[1] > first.shape[1]:
        found = match(second, first)
        speed = 1 + found.drift
        return found._replace(offset=-found.offset / speed, drift=1 / speed - 1)
    found = _search(first, second, FINE_DRIFT)
    if abs(rough := _rough_drift(first, second)) > FINE_DRIFT / 2:
        other = _search(first, _stretched(second, rough), FINE_DRIFT)
        # This search tried many more candidates, so discount its score for multiple comparisons.
        if (score := math.sqrt(max(other.score**2 - _CLEAR**2, 0))) > found.score:
            found = other._replace(drift=(1 + rough) * (1 + other.drift) - 1, score=score)
    if not found.sure:
        return found
    found = _refined(first, second, found)
    return found._replace(steady=_steady(first, _stretched(second, found.drift), found.offset))


def _stretched(trace: np.ndarray, drift: float) -> np.ndarray:
    """The trace on a clock that runs `1 + drift` times as fast."""
    ticks = np.arange(trace.shape[1])
    places = np.arange(0, ticks[-1] + 1e-6, 1 / (1 + drift))
    return np.array([np.interp(places, ticks, channel) for channel in trace], np.float32)


def _rough_drift(first: np.ndarray, second: np.ndarray) -> float:
    """The likeliest of all drifts, by a few excerpts. Whole traces would take too long."""
    length, tried = min(second.shape[1], _EXCERPT_SECONDS * RATE), []
    count = min(_MOST_EXCERPTS, math.ceil(second.shape[1] / length))
    for start in np.linspace(0, second.shape[1] - length, count).astype(int):
        tried.append(_search(first, second[:, start : start + length], 1.2 * MAX_DRIFT))
        if tried[-1].sure:
            break
    return max(tried, key=lambda found: found.score).drift


def _search(first: np.ndarray, second: np.ndarray, most_drift: float) -> Match:
    """Score every offset, with every drift up to `most_drift`, to the nearest sample."""
    length, lags = second.shape[1], first.shape[1] + second.shape[1]
    slip = int(min(most_drift * length, MAX_SLIP * RATE))
    # Correlate each piece of the trace once. A drift then only shifts each piece's correlation by
    # its own amount, so every drift is scored without another FFT.
    count = min(_MOST_PIECES, slip + 1)
    sums = _piece_sums(first, second, count, slip)
    middles = (np.arange(count) + 0.5) / count - 0.5
    best, slips, spread = np.full(lags, -np.inf, np.float32), np.zeros(lags), 1.0
    for tried in sorted(range(-slip, slip + 1), key=abs):
        total = np.zeros((2, lags), np.float32)
        for piece, shift in zip(sums, slip + np.rint(tried * middles).astype(int), strict=True):
            total += piece[:, shift : shift + lags]
        scores = _scores(total)
        if not tried:
            spread = float(scores.std()) or 1.0
        slips[scores > best] = tried
        np.maximum(best, scores, out=best)
    lag = int(best.argmax())
    others = np.abs(np.arange(lags) - lag) > _PEAK_SECONDS * RATE + slip
    score, rival = float(best[lag] / spread), float(best[others].max() / spread)
    return Match((lag - length - slips[lag] / 2) / RATE, slips[lag] / length, score, rival)


def _piece_sums(first: np.ndarray, second: np.ndarray, count: int, pad: int = 0) -> np.ndarray:
    """`[count, 2, lags]`: for equal pieces of `second`, the sums of products and of their squares.

    Index `pad + i` means that the second trace starts `i - T` samples after the first.
    """
    length = second.shape[1]
    edges = np.linspace(0, length, count + 1).astype(int)
    size = fast_length(first.shape[1] + length // count + 1)
    spectra = [np.fft.rfft(first, size), np.fft.rfft(first**2, size)]
    sums = np.zeros((count, 2, first.shape[1] + length + 2 * pad), np.float32)
    for piece, start, end in zip(sums, edges[:-1], edges[1:], strict=True):
        backwards, valid = second[:, start:end][:, ::-1], first.shape[1] + end - start - 1
        place = pad + length - end + 1
        for power, spectrum in enumerate(spectra):
            product = (spectrum * np.fft.rfft(backwards ** (power + 1), size)).sum(0)
            piece[power, place : place + valid] = np.fft.irfft(product, size)[:valid]
    return sums


def _scores(sums: np.ndarray) -> np.ndarray:
    """The sum of the traces' products over the root of the sum of their squares.

    So long and short overlaps compare fairly, and it takes many coincidences, not one large one, to
    score highly.
    """
    return sums[0] / np.sqrt(np.abs(sums[1]) + 1)


def _steady(first: np.ndarray, second: np.ndarray, offset: float) -> bool:
    """Whether all of `second` matches at `offset`. A pause or lost frames would shift a part."""
    count = min(_MOST_PIECES, math.ceil(second.shape[1] / (_PIECE_SECONDS * RATE)))
    starts = _piece_sums(first, second, count).cumsum(0)
    away = np.abs(np.arange(starts.shape[2]) - round(offset * RATE) - second.shape[1])
    for part in (*starts[:-1], *(starts[-1] - starts[:-1])):
        if (heard := part[1] > 0.01).any():
            scores = _scores(part)
            # Log odds of each offset. Distant offsets get a lower prior, since there are so many of
            # them.
            odds = (scores.clip(min=0) / (scores[heard].std() or 1)) ** 2 / 2
            if (odds - np.log1p(away))[away > 2].max() - odds[away <= 1].max() > _BREAK:
                return False
    return True


def _refined(first: np.ndarray, second: np.ndarray, found: Match) -> Match:
    """Refine the offset to a fraction of a sample. Drift is kept only if it is significant."""
    ticks = np.arange(second.shape[1])
    places = found.offset * RATE + (1 + found.drift) * ticks
    shared = (places >= 0) & (places < first.shape[1])
    ticks, places, second = ticks[shared], places[shared], second[:, shared]
    centred = ticks - ticks.mean()
    terms = np.array([np.ones(len(ticks)), centred / centred[-1]])
    places, error = _climb(first, second, places, terms)
    slip = (places[-1] - places[0] - np.ptp(ticks)) / 2
    if abs(slip) < _CLEAR * error:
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
    for _ in range(8):
        warped = np.array([np.interp(places, known, channel) for channel in first])
        behind, ahead = (np.roll(warped, step, 1) for step in (1, -1))
        slopes = terms * ((ahead - behind) * second).sum(0) / 2
        bends = (terms * ((2 * warped - ahead - behind) * second).sum(0)) @ terms.T
        inverse = np.linalg.pinv(bends)
        places = places + (inverse @ slopes.sum(1)).clip(-0.5, 0.5) @ terms
    by_second = np.add.reduceat(inverse[-1] @ slopes, np.arange(0, len(places), RATE))
    return places, float(np.linalg.norm(by_second))
