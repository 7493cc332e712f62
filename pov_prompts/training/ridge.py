"""Ridge regression in its dual form, where cross-validation has a closed form.

Axes: `N` rows, `F` features, `K` outputs.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

PENALTY = 0.2
"""The default ridge penalty, as a share of a row's mean squared norm."""

MOST_ROWS = 4096
"""More rows are solved in random parts, whose solutions are averaged. That bounds the memory."""

_INTERCEPT = 1e3  # A large constant feature acts as an unpenalised intercept.


def random_parts(count: int, seed: int, cost: float = 1.0) -> list[Tensor]:
    """The indices below `count`, in the fewest parts that can be solved. Each makes `cost` rows."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")
    return [part.sort().values for part in order.tensor_split(int(-(-count * cost // MOST_ROWS)))]


def balancing_weights(shares: Tensor) -> Tensor:
    """For class shares `[N, K]`, weights `[N]` of mean 1 under which the classes count alike."""
    weights = shares @ shares.sum(0).clamp_min(1).reciprocal()
    return weights / weights.mean()


def best_scale(logits: Tensor, targets: Tensor) -> float:
    """Temperature scaling: the factor on `logits` with the least cross-entropy to `targets`."""
    spread = (logits.amax(1) - logits.mean(1)).mean().clamp_min(1e-9)
    scales = F.pad(torch.logspace(-1, 1.2, 23), (1, 0)) / spread
    losses = torch.stack([F.cross_entropy(scale * logits, targets) for scale in scales])
    return scales[losses.argmin()].item()


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean `[F]`, and the standard deviation plus a floor that makes it safe to divide by."""
    mean = features.mean(0)
    deviation = (features - mean).square_().mean(0).sqrt()
    return mean, deviation + 0.01 * deviation.mean() + 1e-6 * mean.abs().mean() + 1e-12


def cosines(products: Tensor, floor: float = 1e-30) -> Tensor:
    """Dot products `[..., N, N]` to cosines. Squared lengths are raised to at least `floor`."""
    lengths = products.diagonal(0, -2, -1).clamp_min(floor).sqrt()
    return products / lengths[..., None, :] / lengths[..., None]


class Standardised:
    """Features `[N, F]`, scaled so that each has mean 0 and a row's mean squared length is 1.

    Args:
        emphasis: `[F]`, each feature's share of that length. By default they are equal.
    """

    def __init__(self, features: Tensor, emphasis: Tensor | None = None) -> None:
        self.mean, self.deviation = moments(features)
        self.scale = self.deviation / (1 / len(self.mean) if emphasis is None else emphasis) ** 0.5
        self.rows = (features - self.mean).div_(self.scale)

    @cached_property
    def gram(self) -> Tensor:
        """`[N, N]`, the rows' dot products."""
        return self.rows @ self.rows.T

    def linear(self, coefficients: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Turn dual coefficients into the weight `[K, F]` and bias `[K]` for raw features."""
        weight = coefficients.T @ (self.rows if rows is None else rows) / self.scale
        return weight, -weight @ self.mean

    def similarities(self) -> Tensor:
        """`[N, N]` cosines."""
        return cosines(self.gram, 1e-12)


class Ridge:
    """The fit of `targets: [N, K]`: `gram @ coefficients + intercept`."""

    def __init__(
        self, gram: Tensor, targets: Tensor, weights: Tensor | None = None, penalty: float = PENALTY
    ) -> None:
        system = gram.double() + _INTERCEPT
        system.diagonal().add_(penalty if weights is None else penalty / weights)
        self._factor, self._targets = torch.linalg.cholesky(system), targets
        self._solution = torch.cholesky_solve(targets.double(), self._factor)
        self.coefficients = self._solution.float()
        self.intercept = (_INTERCEPT * self._solution.sum(0)).float()

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.cholesky_inverse(self._factor)

    def held_out(self, groups: Tensor | None = None) -> Tensor:
        """Each row's prediction by the fit that leaves out its group, or by default itself."""
        errors = self._solution / self._inverse.diagonal()[:, None]
        for group in () if groups is None else (groups.bincount() > 1).nonzero()[:, 0]:
            rows = (groups == group).nonzero()[:, 0]
            errors[rows] = torch.linalg.solve(
                self._inverse[rows[:, None], rows], self._solution[rows]
            )
        return self._targets - errors.float()
