"""Lets one stage of the pipeline work ahead of the next."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def one_ahead(
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """Each item with its result, while a thread goes on to the next. Closing it waits for that."""
    pool, waiting = ThreadPoolExecutor(1), []
    try:
        for item in items:
            waiting.append((item, pool.submit(work, item)))
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """The same items, each drawn by a thread while the one before is in use."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, iterator, None)
            yield item
