"""Timing two steps side by side, and profiling one."""

import cProfile
import pstats
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Step = Callable[[], object]
Shares = Mapping[str, float]
Measured = tuple[float, Callable[[], Shares]]
"""A ratio, and a way to learn where our side's time or memory goes."""

SECONDS_FOR_ROUNDS, MOST_ROUNDS = 18, 7


@dataclass
class Result:
    text: str
    met: bool
    profile: Callable[[], Shares] = dict


@dataclass
class Row:
    name: str
    work: str
    baseline: str
    target: str
    measure: Callable[[], Result]


def ratio_row(
    name: str, work: str, baseline: str, target: float, measure: Callable[[], Measured]
) -> Row:
    def result() -> Result:
        ratio, profile = measure()
        return Result(f"{ratio:.2f}x", round(ratio, 2) >= target, profile)

    return Row(name, work, baseline, f"{target:.3g}x", result)


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter() - start


def speed_up(baseline: Step, ours: Step) -> float:
    """The median ratio of alternating runs, after one that warms up. Slow work gets fewer."""
    first = seconds(baseline) + seconds(ours)
    rounds = min(MOST_ROUNDS, max(1, round(SECONDS_FOR_ROUNDS / first)))
    return statistics.median(seconds(baseline) / seconds(ours) for _ in range(rounds))


def _short(name: str) -> str:
    return "reading clips" if "DataLoader" in name else re.sub(r".*::|<method '|' of .*", "", name)


def by_operator(step: Step) -> Shares:
    """Microseconds in each of PyTorch's operators, on the GPU if one is in use, and outside."""
    with torch.profiler.profile() as profile:
        total = 1e6 * seconds(step)
    kind = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    on_host = (e for e in profile.key_averages() if e.device_type.name == "CPU")
    times = Counter({_short(event.key): getattr(event, kind) for event in on_host})
    return times + Counter({"outside operators": total - times.total()})


def by_function(step: Step) -> Shares:
    """Seconds in each Python or built-in function."""
    with cProfile.Profile() as profile:
        step()
    functions = pstats.Stats(profile).get_stats_profile().func_profiles
    return {_short(name): function.tottime for name, function in functions.items()}
