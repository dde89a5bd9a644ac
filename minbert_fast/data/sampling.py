"""Which task each step trains, on which rows, and how the ranks share them.

Everything follows from a seed, so all ranks agree without talking, and a resumed run needs only its
step number.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

# (examples in each task, batches in one pass over each, sampling weights, steps, random numbers)
Sampler = Callable[[np.ndarray, np.ndarray, np.ndarray, int, Generator], np.ndarray]


def round_robin(
    sizes: np.ndarray, batches: np.ndarray, weights: np.ndarray, steps: int, rng: Generator
) -> np.ndarray:
    """The tasks take turns. A task of weight 2 gets two, evenly spaced."""
    turns, order = np.zeros(len(sizes)), np.empty(steps, dtype=np.int64)
    for step in range(steps):
        order[step] = np.argmin((turns + 0.5) / weights)
        turns[order[step]] += 1
    return order


def proportional(
    sizes: np.ndarray, batches: np.ndarray, weights: np.ndarray, steps: int, rng: Generator
) -> np.ndarray:
    """All tasks' batches, shuffled together: an epoch is exactly one pass over each task."""
    epoch = np.repeat(np.arange(len(sizes)), np.ceil(batches * weights).astype(np.int64))
    return np.concatenate([rng.permutation(epoch) for _ in range(steps // len(epoch) + 1)])[:steps]


def annealed(
    sizes: np.ndarray, batches: np.ndarray, weights: np.ndarray, steps: int, rng: Generator
) -> np.ndarray:
    """Draws a task in proportion to size ^ (1 - 0.8 progress), so small tasks gain share late."""
    exponents = 1 - 0.8 * np.linspace(0, 1, steps)
    shares = np.cumsum(weights * sizes ** exponents[:, None], axis=1)
    return (rng.random((steps, 1)) * shares[:, -1:] >= shares).sum(axis=1)


SAMPLERS: dict[str, Sampler] = {
    "round-robin": round_robin,
    "proportional": proportional,
    "annealed": annealed,
}


def shuffled_batches(
    rows: np.ndarray, batch_size: int, rng: Generator, classes: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Endless passes over `rows`; the last batch of a pass may be short.

    With each row's class, a pass keeps its length but takes equally from every class.
    """
    while True:
        order = rng.permutation(rows if classes is None else _balanced(rows, classes, rng))
        yield from (order[start : start + batch_size] for start in range(0, len(rows), batch_size))


def in_alternate_orders(batches: Iterator[np.ndarray], pairs: int) -> Iterator[np.ndarray]:
    """Every other use of a pair takes the row `pairs` further on, which holds it reversed."""
    uses = np.arange(pairs) % 2  # Half start reversed, so that each batch has both orders.
    for rows in batches:
        yield rows + pairs * (uses[rows] % 2)
        uses[rows] += 1


def _balanced(rows: np.ndarray, classes: np.ndarray, rng: Generator) -> np.ndarray:
    present = rng.permutation(np.unique(classes))
    quotas = map(len, np.array_split(rows, len(present)))
    # np.resize cycles, so every row of a rare class appears before any appears twice.
    return np.concatenate(
        [
            np.resize(rng.permutation(rows[classes == label]), quota)
            for label, quota in zip(present, quotas, strict=True)
        ]
    )


def places_within(strata: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Each row's place, from 0, among the rows of its stratum in the order of their lots."""
    order, places = np.lexsort([lots, strata]), np.empty(len(strata), np.int64)
    places[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return places


def in_proportion(strata: np.ndarray, lots: np.ndarray, count: int) -> np.ndarray:
    """Marks up to `count` rows. Each stratum gives its share, but never its last row. As far as
    `count` allows, each that can gives one."""
    places, sizes = places_within(strata, lots), np.bincount(strata)[strata]
    urgency = np.where(places == 0, -sizes, (places + 0.5) / sizes)
    spare = np.flatnonzero(places < sizes - 1)
    is_marked = np.zeros(len(strata), bool)
    is_marked[spare[np.lexsort([lots[spare], urgency[spare]])[:count]]] = True
    return is_marked


def share_out(rows: np.ndarray, lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Deals rows into parts of equal size and near-equal token counts. A part may be empty."""
    if parts == 1:
        return [rows]
    longest_first = rows[np.argsort(-lengths[rows], kind="stable")]
    turn = np.arange(len(rows)) % (2 * parts)
    owner = np.minimum(turn, 2 * parts - 1 - turn)  # 0, 1, 1, 0, 0, 1, ...
    return [longest_first[owner == part] for part in range(parts)]


# For inference, by device. On a CPU, larger batches fall out of the cache.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
FROZEN_BATCH_TOKENS = 4096  # Frozen layers cut their own blocks, and wait less with more of them.
# On some GPUs attention pads its batch, and one long text among short ones must not fill the card.
_PADDED_SHARE = 4


def by_token_budget(rows: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Cuts rows, in order, into batches of about `budget` tokens."""
    batch_numbers = np.cumsum(lengths[rows]) // budget
    batches = np.split(rows, np.flatnonzero(np.diff(batch_numbers)) + 1)
    return [part for batch in batches for part in _within(batch, lengths, _PADDED_SHARE * budget)]


def _within(rows: np.ndarray, lengths: np.ndarray, padded_tokens: int) -> list[np.ndarray]:
    if len(rows) < 2 or len(rows) * lengths[rows].max() <= padded_tokens:
        return [rows]
    return [x for half in np.array_split(rows, 2) for x in _within(half, lengths, padded_tokens)]
