"""Decoding on threads, ahead of the model. Pillow and PyAV release the GIL while they decode."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8  # Each holds one image at its full size.


def prefetch_batches(
    load: Callable[[Item], Result], items: Iterable[Item], batch_size: int, num_threads: int = 0
) -> Iterator[list[Result]]:
    """Yields the results of `load` in order and in batches. The next batch loads while the caller uses this one.

    Args:
        num_threads: 0 means PyTorch's thread count, up to `MAX_THREADS`.
    """
    items = iter(items)
    with ThreadPoolExecutor(num_threads or min(MAX_THREADS, torch.get_num_threads())) as pool:
        futures = deque(pool.submit(load, item) for item in islice(items, batch_size))
        while num_pending := len(futures):
            futures.extend(pool.submit(load, item) for item in islice(items, batch_size))
            yield [futures.popleft().result() for _ in range(num_pending)]
