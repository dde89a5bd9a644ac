"""A task's labelled examples, in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from minbert_fast.data.documents import Documents
from minbert_fast.data.long_texts import Text
from minbert_fast.data.rows import Tally
from minbert_fast.data.sampling import in_proportion
from minbert_fast.data.sources.memory import Source
from minbert_fast.errors import InputError, option


@dataclass
class Examples:
    path: Source
    texts: list[list[Text]]  # One list for each text column.
    labels: np.ndarray  # As targets.
    lines: np.ndarray
    notes: list[str] = field(default_factory=list)
    documents: Documents | None = None  # Those that a query is to find its own among.

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self) -> Iterator[tuple[Text, ...]]:
        return zip(*self.texts, strict=True)

    def first(self, count: int | None) -> "Examples":
        texts = [column[:count] for column in self.texts]
        return replace(self, texts=texts, labels=self.labels[:count], lines=self.lines[:count])

    def take(self, rows: np.ndarray) -> "Examples":
        places = rows.tolist()
        texts = [[column[row] for row in places] for column in self.texts]
        return replace(self, texts=texts, labels=self.labels[rows], lines=self.lines[rows])

    def followed_by(self, other: "Examples") -> "Examples":
        texts = [own + more for own, more in zip(self.texts, other.texts, strict=True)]
        labels, lines = np.concatenate([self.labels, other.labels]), np.r_[self.lines, other.lines]
        return replace(self, texts=texts, labels=labels, lines=lines)

    def split(
        self,
        fraction: float,
        seed: int,
        strata: np.ndarray | None = None,
        keys: Iterable[Text] | None = None,
    ) -> tuple["Examples", "Examples"]:
        """The rest, and `fraction` of the examples. Rows with the same texts stay together, or
        those with the same of the `keys`.

        With a stratum for each row, each gives its share, and none is set aside whole.
        """
        hashes = np.fromiter(map(hash, keys or self.rows()), np.int64)
        _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
        if len(firsts) < 2:
            raise InputError(f"{self.path}: one example is too few to set any aside as dev")
        # Numbered in the file's order, as hashes differ from one process to the next.
        groups = np.searchsorted(np.sort(firsts), firsts[groups])
        count = min(max(1, round(fraction * len(firsts))), len(firsts) - 1)
        lots = np.random.default_rng(seed).permutation(len(firsts))
        if strata is None:
            is_aside = lots[groups] < count
        else:
            is_aside = in_proportion(strata[np.sort(firsts)], lots, count)[groups]
            # A text may have several labels, and take a stratum's last row with it.
            is_lost = ~np.isin(strata, strata[~is_aside])
            is_aside &= ~np.isin(groups, groups[is_lost])
        if not is_aside.any():
            raise InputError(
                f"{self.path}: no class has an example to spare for dev; add more, or give "
                f"{option('dev')}"
            )
        return self.take(np.flatnonzero(~is_aside)), self.take(np.flatnonzero(is_aside))

    def lines_also_in(self, other: "Examples") -> Tally:
        own = set(self.rows())
        shared = {row for row in other.rows() if row in own}
        return Tally.of(n for n, row in zip(self.lines, self.rows(), strict=True) if row in shared)


def spread(values: np.ndarray) -> dict[str, float]:
    quantiles = np.quantile(values, [0, 0.5, 0.95, 1]).tolist()
    return dict(zip(("min", "median", "95%", "max"), quantiles, strict=True))
