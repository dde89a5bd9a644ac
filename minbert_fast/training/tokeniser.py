"""Tokenises a run's data through the cache, with notes on what is lost."""

from collections.abc import Sequence
from dataclasses import dataclass

from minbert_fast.data.cache import cached_tokenise
from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.rows import Tally
from minbert_fast.data.sources.memory import unit_of
from minbert_fast.data.tokenising import Tokeniser, unknown_token_notes
from minbert_fast.data.tokens import Sequences
from minbert_fast.kinds.head import Encoded, HeadSpec


@dataclass
class RunTokeniser(Tokeniser):
    notes: list[str]

    def __call__(self, columns: Sequence[Sequence[Text]]) -> Sequences:
        return cached_tokenise(self.tokenizer, columns, self.max_length, self._say)

    def for_head(self, spec: HeadSpec, examples: Examples) -> Encoded:
        encoded = spec.encode(self, examples.texts, examples.labels)
        self._note_losses(examples, encoded)
        return encoded

    def apart(self, examples: Examples) -> list[Sequences]:
        """A sequence for each text of an example."""
        inputs = [self([column]) for column in examples.texts]
        self._note_losses(examples, Encoded(inputs))
        return inputs

    def passages(self, texts: list[Text]) -> Sequences:
        sequences = self([texts])
        if count := sequences.cut.sum():
            self._say(f"mlm: cut {count} of {len(texts)} passages to {self.max_length} tokens")
        return sequences

    def note_cut_documents(self, source: object, documents: Encoded) -> None:
        if count := len(documents.cut_rows):
            total, limit = len(documents.lengths), self.max_length
            self._say(f"{source}: cut {count:,} of {total:,} training documents to {limit} tokens")

    def _note_losses(self, examples: Examples, encoded: Encoded) -> None:
        cut = Tally.of(examples.lines[encoded.cut_rows])
        limit, unit = f"to {self.max_length} tokens", unit_of(examples.path)
        for note in cut.notes(f"{examples.path}: cut", limit, unit):
            self._say(note)
        for note in unknown_token_notes(self.tokenizer, encoded.inputs):
            self._say(f"{examples.path}: {note}")

    def _say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
