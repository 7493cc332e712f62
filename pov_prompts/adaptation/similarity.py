"""How alike a classifier's classes are. Axes: `N` clips, `K` classes.

Actions that look alike to one camera mostly look alike to another, even where none of their
features do. That lets a class be recognised by the classes that it resembles.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.method import motion
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.ridge import cosines

MOST_CLASSES = 1024
"""The time to estimate similarities grows as the cube of the number of classes."""


def class_similarities(model: PromptedModel, deviation: Tensor, count: int) -> Tensor | None:
    """`[2, K, K]`: two estimates of the cosines between the classes' mean features.

    A least-squares classifier maps each class's mean to that class alone, so its weights are the
    dual basis of those means, and their Gram matrices are each other's inverses. The weights of one
    trained by gradient descent are more like the means themselves. None if it is not linear.

    Args:
        deviation: The standard deviation of each of the classifier's input features.
    """
    classifier = model.host.classifier
    if not isinstance(classifier, nn.Linear) or classifier.weight.shape != (count, len(deviation)):
        return None
    if count > MOST_CLASSES or classifier.weight.is_meta:  # Its weights are then offloaded.
        return None
    scale = deviation / motion.emphasis(len(deviation), model.host.classifies_motion).sqrt()
    weight = classifier.weight.detach().cpu().double() * scale
    gram = (weight := weight - weight.mean(0)) @ weight.T
    return cosines(torch.stack([torch.linalg.pinv(gram, rtol=1e-5, hermitian=True), gram])).float()


def _agreement(estimates: Tensor, gram: Tensor, p: Tensor) -> Tensor:
    """Each estimate's correlation with the cosines between the classes of these clips."""
    pairs, p = torch.outer(p.sum(0), p.sum(0)).fill_diagonal_(0).sqrt(), p - p.mean(0)
    with_itself = p.T @ (gram.diagonal()[:, None] * p)
    seen = cosines(p.T @ gram @ p - with_itself.fill_diagonal_(0))
    tables = torch.cat([seen[None], estimates]) * pairs  # Frequent classes count for more.
    means = (tables * pairs).sum((1, 2), keepdim=True) / pairs.square().sum().clamp_min(1e-30)
    tables = F.normalize((tables - means * pairs).flatten(1))
    return tables[1:] @ tables[0]


def resemblance(estimates: Tensor | None, gram: Tensor, p: Tensor) -> tuple[Tensor, float]:
    """The estimate `[K, K]` that a camera's clips agree with more, and a weight for it, 0 to 1.

    `gram` holds the clips' dot products, and `p` their class probabilities. The diagonal is 0.
    """
    if estimates is None:
        return p.new_zeros(p.shape[1], p.shape[1]), 0.0
    agreement, best = _agreement(estimates, gram, p).max(0)
    return estimates[best].clone().fill_diagonal_(0), (3 * agreement).clamp(0, 1).item()


def z_scores(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Standardise each column of `[N, K]` over its `counted` rows. The other rows get 0."""
    counted = torch.ones_like(values) if counted is None else counted.float()
    count = counted.sum(0).clamp_min(1)
    deviations = (values - (values * counted).sum(0) / count) * counted
    return F.normalize(deviations, dim=0, eps=1e-6) * count.sqrt()
