"""What a sentence-transformers model does to a text before its tokenizer sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from minbert_fast.data.long_texts import Text


@dataclass(frozen=True)
class Wording:
    prompt: str = ""
    lower_case: bool = False

    def __call__(self, texts: Sequence[Text]) -> Sequence[Text]:
        if self == Wording():
            return texts
        prompted = [f"{self.prompt}{text}" for text in texts]
        return [text.lower() for text in prompted] if self.lower_case else prompted

    def of_example(self, columns: Sequence[Sequence[Text]], separate: bool) -> list[Sequence[Text]]:
        """A pair that is read as one sequence has the prompt once."""
        later = self if separate else Wording(lower_case=self.lower_case)
        return [self(columns[0]), *map(later, columns[1:])]
