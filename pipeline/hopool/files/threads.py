"""Overlap storage latency with threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

MAX_THREADS = 16


def map_in_threads[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Return `list(map(function, items))`, with up to `MAX_THREADS` calls running concurrently."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(len(items), MAX_THREADS)) as pool:
        return list(pool.map(function, items))


def map_with_prefetch[T](function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Yield `map(function, items)`, computing the next result in a thread while the caller uses the current one."""
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for item in items:
            current, pending = pending, pool.submit(function, item)
            if current:
                yield current.result()
        if pending:
            yield pending.result()
