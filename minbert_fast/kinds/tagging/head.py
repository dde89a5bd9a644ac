"""A logit for each tag, at the first token of each word."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.examples import Examples
from minbert_fast.data.long_texts import Text
from minbert_fast.data.spellings import quoted
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.tokens import Sequences
from minbert_fast.data.windows import Frame, as_sequences, pieces_of
from minbert_fast.data.wording import Wording
from minbert_fast.kinds.bundles import Bundles, beside, bundled, chosen_tokens, sums
from minbert_fast.kinds.head import Encoded
from minbert_fast.kinds.keeping import Kept, Unsuited, listed
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.padded import Padded, example, running
from minbert_fast.kinds.structured import objects
from minbert_fast.kinds.tagging import schemes
from minbert_fast.kinds.tagging.entities import Entity, Words, as_runs, of_runs
from minbert_fast.kinds.tagging.kind import Tagging
from minbert_fast.kinds.tagging.schemes import BIOES, EACH_WORD, IOB2, OUTSIDE, Run
from minbert_fast.kinds.tagging.units import units_of
from minbert_fast.kinds.token_head import OnTokens
from minbert_fast.kinds.vector_head import stock_names
from minbert_fast.model.multitask import MultitaskModel

_IGNORED = -100  # A type that only dev has.
# The letters that may stand in, where a stock head has no tag with the first.
_LETTERS = {"B": "BI", "I": "IB", "E": "EIB", "S": "SBI"}


class _Window(NamedTuple):
    """The units that it tags. Where windows overlap, each has the half that it sees more around."""

    tokens: np.ndarray
    tags: np.ndarray


class _Layout(NamedTuple):
    text: str
    bounds: np.ndarray  # Of its units.


@dataclass(frozen=True)
class TaggingHead(OnTokens):
    job, pipeline = "ForTokenClassification", "token-classification"
    doubles_the_rate, passes = True, 2

    @property
    def kind(self) -> Tagging:
        assert isinstance(self.task.kind, Tagging)
        return self.task.kind

    @property
    def output_names(self) -> Sequence[str]:
        return self.kind.tags

    @classmethod
    def of_stock(cls, architecture: str, config: Any, task: Task) -> Self:
        cls.check_stock(architecture, config)
        tags = stock_names(config)
        return cls(replace(task, kind=Tagging("tags", tags, schemes.scheme_of(tags), tags)))

    def kept_for(self, task: Task, loss: str | None, is_stock: bool, may_widen: bool) -> Kept:
        before, kind = self.kind, task.kind
        assert isinstance(kind, Tagging)
        if {*before.types}.isdisjoint(kind.types) or OUTSIDE not in before.tags:
            raise Unsuited(f"its types are {listed(list(map(quoted, before.types)))}")
        widened = replace(kind, tags=before.tags).with_types(kind.types)
        new = [quoted(name) for name in kind.types if name not in before.types]
        sources = (*range(len(before.tags)), *[None] * (2 * len(new)))
        return Kept(self, widened, sources, (f"it gains {listed(new)}",) if new else ())

    @torch.no_grad()
    def start_at_frequencies(self, head: Any, examples: Examples) -> None:
        """Most words are outside. A head that had to learn that would bend the encoder to say so,
        and find no entity for many steps."""
        tags = Counter({OUTSIDE: sum(len(str(text).split()) for text in examples.texts[0])})
        for entity in chain.from_iterable(examples.labels):
            words = len(entity["text"].split())
            tags.update({f"B-{entity['label']}": 1, f"I-{entity['label']}": words - 1})
            tags[OUTSIDE] -= words
        counts = torch.ones(len(self.kind.tags))
        for tag, count in (+tags).items():
            counts[self._places[tag]] += count
        head.output.bias.copy_(counts.log() - counts.log().mean())

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Bundles:
        frame, framed, parts, counts, layouts = Frame.of(tokeniser, 1), [], [], [], []
        for row, pieces in enumerate(pieces_of(tokeniser.tokenizer, texts[0])):
            text = texts[0][row]
            assert isinstance(text, str)
            tokens, bounds = units_of(text, pieces)
            tags = self._tags([] if targets is None else targets[row], bounds)
            ranges = frame.windows(len(pieces.ids))
            middles = [(earlier.stop + later.start) // 2 for earlier, later in pairwise(ranges)]
            borders = pairwise(np.searchsorted(tokens, [0, *middles, len(pieces.ids)]))
            for window, (first, stop) in zip(ranges, borders, strict=True):
                framed.append(frame.around(pieces.ids[window.start : window.stop]))
                places = tokens[first:stop] - window.start + framed[-1].first
                parts.append(_Window(places, tags[first:stop]))
            counts.append(len(ranges))
            layouts.append(_Layout(text, bounds))
        inputs = [as_sequences(framed)]
        return Bundles(
            inputs, targets, objects(layouts), counts=np.array(counts), parts=objects(parts)
        )

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """[units, tags]"""

        def logits(sequences: Sequences, parts: np.ndarray) -> Tensor:
            tokens = chosen_tokens(sequences, [part.tokens for part in parts])
            return model.heads[self.task.name](model.states(sequences, tokens))

        return bundled(batch).each_sequence(model, logits)

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        tags = np.concatenate([np.empty(0, np.int64), *(x.tags for x in bundled(batch).parts)])
        each = F.cross_entropy(
            outputs, beside(tags, outputs), ignore_index=_IGNORED, reduction="none"
        )
        return sums(each, _unit_counts(batch))

    def terms(self, encoded: Encoded, rows: np.ndarray) -> int:
        return sum(len(part.tokens) for part in bundled(encoded).parts[rows])

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        assert batch.layout is not None
        by_text = outputs.argmax(1).split(_unit_counts(batch).tolist())
        return objects(
            self._entities(x.text, x.bounds, y.numpy())
            for x, y in zip(batch.layout, by_text, strict=True)
        )

    def program(self, name: str) -> str:
        return (
            "from transformers import pipeline\n\n"
            f'tag = pipeline("token-classification", {name}, aggregation_strategy="first")\n'
            'text = "A fine film."\n'
            "prediction = [\n"
            '    {"start": x["start"], "end": x["end"], "label": x["entity_group"], '
            '"text": text[x["start"] : x["end"]]}\n'
            "    for x in tag(text)\n"
            "]"
        )

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        return {"logits": model.heads[self.task.name](inputs[0].states)}

    def onnx_program(self, wording: Wording | None) -> str:
        return (
            f"{running(example(False, None), 'logits')}tags = {list(self.kind.tags)!r}\n"
            "words = inputs.word_ids()\n"
            "firsts = [words.index(word) for word in dict.fromkeys(words) if word is not None]\n"
            "prediction = [tags[logits[0, token].argmax()] for token in firsts]"
        )

    def _tags(self, entities: list[Entity], bounds: np.ndarray) -> np.ndarray:
        spelt = schemes.spelt(as_runs(entities, bounds), len(bounds), BIOES)
        return np.array([self._places.get(tag, _IGNORED) for tag in spelt], np.int64)

    @cached_property
    def _places(self) -> dict[str, int]:
        """The output that each tag of BIOES is learnt as."""
        own = {schemes.parts(tag): place for place, tag in enumerate(self.kind.tags)}
        places = {OUTSIDE: own.get((OUTSIDE, ""), _IGNORED)}
        for name in self.kind.types:
            for letter, others in _LETTERS.items():
                present = [own[other, name] for other in others if (other, name) in own]
                places[f"{letter}-{name}"] = present[0] if present else _IGNORED
        return places

    def _entities(self, text: str, bounds: np.ndarray, places: np.ndarray) -> list[Entity]:
        if isinstance(text, Words):
            # A word has its first unit's tag. One that the tokenizer drops has none, so it lies
            # inside an entity only if the words on both sides of it do.
            firsts = np.searchsorted(bounds[:, 0], text.bounds[:, 0])
            has_one = firsts < np.searchsorted(bounds[:, 0], text.bounds[:, 1])
            bounds, places = text.bounds[has_one], places[firsts[has_one]]
        tags = [self.kind.tags[place] for place in places]
        found = schemes.runs(tags)
        has_runs = schemes.scheme_of(self.kind.tags) in (IOB2, BIOES) and not isinstance(
            text, Words
        )
        if self.kind.scheme == EACH_WORD and not has_runs:
            found = [
                Run(x, x, label) for first, last, label in found for x in range(first, last + 1)
            ]
        return of_runs(text, bounds, found)


def _unit_counts(batch: Encoded) -> np.ndarray:
    return bundled(batch).by_example(np.array([len(x.tokens) for x in bundled(batch).parts]))
