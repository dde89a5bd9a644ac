"""Batches of sequence lengths that are distributed as real data's are, so no data set is needed."""

from dataclasses import dataclass

import numpy as np

LONG = "1,000 to 4,000 tokens"
# Of each training set, in bert-base-uncased's tokens. A Quora example is both of its questions.
_PERCENTS = (0, 1, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 99.5, 99.8, 99.95)
_PERCENTILES = {
    "SST": (4, 5, 9, 11, 15, 18, 21, 24, 27, 30, 35, 41, 46, 52, 55, 58, 61, 66),
    "Quora": (6, 14, 17, 19, 21, 23, 25, 27, 30, 33, 38, 45, 52, 61, 69, 77, 90, 112),
    "CFIMDB": (
        *(21, 58, 84, 113, 151, 169, 186, 205, 231),
        *(261, 305, 361, 399, 445, 467, 484, 503, 508),
    ),
    LONG: tuple(1000 + 30 * percent for percent in _PERCENTS),  # Evenly spread.
}
_BATCHES_SORTED_TOGETHER = 50  # As in transformers' LengthGroupedSampler.
_CANDIDATES = 2000


@dataclass(frozen=True)
class Workload:
    source: str | int  # A data set, or the one length of every sequence.
    batch_size: int
    grouped: bool = False

    def __str__(self) -> str:
        source = self.source if isinstance(self.source, str) else f"length {self.source}"
        name = f"{source}, batch {self.batch_size}"
        return f"{name}, grouped" if self.grouped else name

    def batches(self, count: int) -> np.ndarray:
        """[count, batch size]. A few random batches could be lucky, so this takes, of many such
        draws, the one whose real and padded token counts are nearest to the average."""
        if isinstance(self.source, int):
            return np.full((count, self.batch_size), self.source)
        rng = np.random.default_rng(0)
        percents = rng.uniform(0, 100, _CANDIDATES * count * self.batch_size)
        lengths = np.interp(percents, _PERCENTS, _PERCENTILES[self.source]).round().astype(int)
        if self.grouped:
            lengths = np.sort(lengths.reshape(-1, _BATCHES_SORTED_TOGETHER * self.batch_size))
        draws = rng.permutation(lengths.reshape(-1, self.batch_size))
        draws = draws.reshape(_CANDIDATES, count, self.batch_size)
        totals = np.stack([draws.sum((1, 2)), draws.max(2).sum(1)], axis=1)
        return draws[np.abs(totals / totals.mean(0) - 1).max(1).argmin()]


SST = Workload("SST", 32)
CFIMDB = Workload("CFIMDB", 8)
