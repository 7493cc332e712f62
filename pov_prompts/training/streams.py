"""Threads that decode ahead of a model, and that run batches side by side on a CPU's cores.

With a batch for each core, cores never wait for one another. When they share one batch, they must
synchronise after every small operator.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

from pov_prompts.kernels import machine

MOST_STREAMS = 16  # Each thread holds a batch's tensors, and takes the GIL between operators.


def read_ahead[T](items: Iterable[T], most: int = 8) -> Generator[T]:
    """`items`, made in another thread while the caller works on earlier ones.

    Close the generator before anything that `items` reads from.
    """
    source, pool = iter(items), ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(list, islice(source, 1)) for _ in range(most))
        while made := coming.popleft().result():
            coming.append(pool.submit(list, islice(source, 1)))
            yield made[0]
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side[T, R](function: Callable[[T], R], batches: Iterable[T], most: int) -> Generator[R]:
    """`map(function, batches)`, in up to `most` threads that split PyTorch's thread count.

    `batches` is read in the calling thread. `function` must itself turn off gradients, and enter
    any other context that PyTorch keeps for each thread.
    """
    threads = torch.get_num_threads()
    most = min(most, MOST_STREAMS) if machine.ENABLED else 1
    streams = max((n for n in range(1, most + 1) if threads % n == 0), default=1)
    if streams == 1:
        yield from map(function, batches)
        return
    running: deque[Future[R]] = deque()
    # Calling `get_num_threads` makes a new thread adopt the count that is set below.
    pool = ThreadPoolExecutor(streams, initializer=torch.get_num_threads)
    torch.set_num_threads(threads // streams)
    try:
        for batch in batches:
            running.append(pool.submit(function, batch))
            if len(running) > 2 * streams:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
