"""Cuts a stream of examples into chunks, and prepares each while the one before is computed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

_CHUNK = 512


def chunks[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    rest = iter(items)
    while chunk := list(islice(rest, _CHUNK)):
        yield chunk


def prepared[Item, Prepared](
    parts: Iterable[list[Item]], prepare: Callable[[list[Item]], Prepared]
) -> Iterator[tuple[list[Item], Prepared]]:
    """Only `prepare` runs on another thread, as a user's iterator may belong to its own."""
    rest = iter(parts)
    if (part := next(rest, None)) is None:
        return
    current = part, prepare(part)
    if (second := next(rest, None)) is not None:
        with ThreadPoolExecutor(1) as pool:
            for part in chain([second], rest):
                upcoming = pool.submit(prepare, part)
                yield current
                current = part, upcoming.result()
    yield current
