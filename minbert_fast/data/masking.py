"""BERT's masked-language-model corruption."""

from dataclasses import dataclass, replace

import numpy as np

from minbert_fast.data.tokens import Sequences


@dataclass(frozen=True)
class Masker:
    rate: float
    mask_id: int
    vocabulary: int

    def counts(self, lengths: np.ndarray) -> np.ndarray:
        """Tokens to predict in each text. Not random, so any rank can count a whole batch's."""
        words = lengths - 2
        return np.minimum(words, np.maximum(1, np.rint(self.rate * words))).astype(np.int64)

    def __call__(self, texts: Sequences, seeds: list[list[int]]) -> tuple[Sequences, np.ndarray]:
        """The corrupted texts, and the tokens to predict. Each text has its own seed, so that its
        corruption does not depend on the rank that it falls to."""
        ids, chosen = texts.ids.copy(), [np.empty(0, dtype=np.int64)]
        for start, length, count, seed in zip(
            texts.starts, texts.lengths, self.counts(texts.lengths), seeds, strict=True
        ):
            rng = np.random.default_rng(seed)
            tokens = start + 1 + rng.permutation(length - 2)[:count]  # Never [CLS] or [SEP].
            fate = rng.random(count)
            random_words = rng.integers(self.vocabulary, size=count)
            ids[tokens] = np.select(
                [fate < 0.8, fate < 0.9], [self.mask_id, random_words], ids[tokens]
            )
            chosen.append(tokens)
        return replace(texts, ids=ids), np.concatenate(chosen)
