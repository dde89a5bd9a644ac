"""How SQuAD compares an answer with the right ones (Rajpurkar et al., 2016)."""

import re
import string
from collections import Counter

_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(answer: str) -> list[str]:
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _rivals(right: list[str]) -> list[list[str]]:
    """Where no answer has a word, only an empty one is right."""
    return [words for words in map(_words, right) if words] or [[]]


def exact_match(right: list[str], given: str) -> float:
    return float(_words(given) in _rivals(right))


def f1(right: list[str], given: str) -> float:
    said = Counter(_words(given))

    def against(wanted: Counter[str]) -> float:
        both = said.total() + wanted.total()
        return 2 * (said & wanted).total() / both if both else 1.0

    return max(against(Counter(words)) for words in _rivals(right))
