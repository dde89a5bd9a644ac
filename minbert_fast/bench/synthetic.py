"""A model folder and texts that need no download."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def write_model(folder: Path, config: Any, lengths: np.ndarray) -> list[str]:
    """Random weights and a tokenizer. Returns sentences that it reads as `lengths` tokens."""
    transformers.logging.disable_progress_bar()
    rng = np.random.default_rng(0)
    words = np.array([f"w{index}" for index in range(config.vocab_size - len(_SPECIAL_TOKENS))])
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL_TOKENS, *words.tolist()])}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    transformers.BertModel(config).save_pretrained(folder)
    return [" ".join(rng.choice(words, length - 2)) for length in lengths.flat]
