"""A view that a step did not use ends its backward pass with no gradient, so no optimiser moves it.

Every view's parameters take part in every pass: DDP requires that, and it lets one compiled graph
serve any ids. The unused ones get a gradient of zeros, which weight decay and momentum would still
act on. So zeros become None, after DDP has averaged them and all processes agree.
"""

from torch import Tensor, nn
from torch.autograd import Variable


def _after_backward(parameter: Tensor) -> None:
    def drop_zeros() -> None:
        if parameter.grad is not None and not parameter.grad.any():
            parameter.grad = None

    queue = Variable._execution_engine.queue_callback
    queue(lambda: queue(drop_zeros))  # Twice, to come after the callback in which DDP averages.


def drop_zero_gradients(module: nn.Module, *_: object) -> None:
    """Apply this rule to the parameters that `module` has now. A copy does not inherit it."""
    for parameter in module.parameters():
        if _after_backward not in (parameter._post_accumulate_grad_hooks or {}).values():
            trains = parameter.requires_grad
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(_after_backward)
            parameter.requires_grad_(trains)
