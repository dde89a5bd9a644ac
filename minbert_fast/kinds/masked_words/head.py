"""The family's own masked-word head, whose output matrix is the encoder's word table."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.long_texts import Text
from minbert_fast.data.masking import Masker
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.tokens import Sequences
from minbert_fast.data.windows import Frame, as_sequences, pieces_of
from minbert_fast.data.wording import Wording
from minbert_fast.errors import InputError
from minbert_fast.kinds.bundles import Bundles, chosen_tokens, sums
from minbert_fast.kinds.head import Choices, Encoded, Exporter, HeadSpec
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.padded import Padded, running
from minbert_fast.kinds.structured import objects
from minbert_fast.model.multitask import MultitaskModel, WordPredictor

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

JOB = "ForMaskedLM"
_RATE, _GUESSES = 0.15, 5
_ANY_MASK = "[MASK]"  # A user may type this, whatever the tokenizer's own is.
_EXAMPLE = 'f"A fine {tokenizer.mask_token}."'


class _Hidden(NamedTuple):
    """Of a window."""

    ids: np.ndarray  # As the model sees them.
    places: np.ndarray
    words: np.ndarray  # Those that stood there.


@dataclass(frozen=True, kw_only=True)
class _Texts(Bundles):
    """Its parts are each window's checksum, which seeds its masks. So dev's never change."""

    tokenizer: Any
    has_own_masks: bool  # Then the user has placed them.
    seed: tuple[int, ...] = ()

    @cached_property
    def hidden(self) -> np.ndarray:
        mask = self.tokenizer.mask_token_id
        masker = Masker(_RATE, mask, len(self.tokenizer))

        def hide(row: int) -> _Hidden:
            window = self.sequences.take(np.array([row]))
            if self.has_own_masks:
                seen, places = window, np.flatnonzero(window.ids == mask)
            else:
                seen, places = masker(window, [[int(self.parts[row]), *self.seed]])
            return _Hidden(seen.ids, places, window.ids[places])

        return objects(map(hide, range(len(self.parts))))

    @property
    def mask_counts(self) -> np.ndarray:
        return self.by_example(np.array([len(each.places) for each in self.hidden]))


@dataclass(frozen=True)
class MaskedWordsHead(HeadSpec):
    pipeline, highest_rate = "fill-mask", 1e-4

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        return cls(task)

    def build_head(self, width: int, dropout: float, config: Any) -> WordPredictor:
        from minbert_fast.model.word_head import new_word_head

        return new_word_head(config)

    def start(self, name: str, model: MultitaskModel, notes: list[str]) -> None:
        from minbert_fast.model.word_head import load_word_head

        stock = load_word_head(name, model.family, notes)
        model.heads[self.task.name].load_state_dict(stock.state_dict())

    @property
    def starts_trained(self) -> bool:
        return True

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Encoded:
        tokenizer, frame, column = tokeniser.tokenizer, Frame.of(tokeniser, 1), texts[0]
        if tokenizer.mask_token is None:
            raise InputError(f"the tokenizer of {tokenizer.name_or_path} has no mask token")
        if targets is None:
            column = [str(text).replace(_ANY_MASK, tokenizer.mask_token) for text in column]
        framed, counts = [], []
        for pieces in pieces_of(tokenizer, column):
            ranges = frame.windows(len(pieces.ids), overlaps=False)
            framed += [frame.around(pieces.ids[each.start : each.stop]) for each in ranges]
            counts.append(len(ranges))
        return _Texts(
            [as_sequences(framed)],
            targets,
            counts=np.array(counts),
            parts=np.array([zlib.crc32(each.ids.tobytes()) for each in framed]),
            tokenizer=tokenizer,
            has_own_masks=targets is None,
        )

    def for_training(self, encoded: Encoded) -> Encoded:
        return _texts(encoded).apart()

    def varied(self, batch: Encoded, seed: Sequence[int]) -> Encoded:
        return replace(_texts(batch), seed=tuple(seed))

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """For each mask its loss, and outside training the likeliest words' ids and probabilities.
        All logits of a long text would not fit in memory."""

        def read(sequences: Sequences, hidden: np.ndarray) -> Tensor:
            ids, words = (_joined(getattr(x, part) for x in hidden) for part in ("ids", "words"))
            tokens = chosen_tokens(sequences, [each.places for each in hidden])
            states = model.states(replace(sequences, ids=ids), tokens)
            logits = model.heads[self.task.name](states, model.encoder.words.weight)
            losses = F.cross_entropy(logits, model.send(words).long(), reduction="none")[:, None]
            if model.training:
                return losses
            # The table may have rows that no token uses.
            best = logits.softmax(1)[:, : len(own.tokenizer)].topk(_GUESSES)
            return torch.cat([losses, best.indices.float(), best.values], 1)

        own = _texts(batch)
        return replace(own, parts=own.hidden).each_sequence(model, read)

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        return sums(outputs[:, 0], _texts(batch).mask_counts)

    def terms(self, encoded: Encoded, rows: np.ndarray) -> int:
        return int(Masker(_RATE, 0, 0).counts(_texts(encoded).sequences.lengths[rows]).sum())

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        own = _texts(batch)

        def word(token: float) -> str:
            return own.tokenizer.decode([int(token)]).strip()

        def mask(row: list[float], hidden: int) -> Any:
            loss, ids, probabilities = row[0], row[1 : 1 + _GUESSES], row[1 + _GUESSES :]
            if not own.has_own_masks:
                return {"hidden": word(hidden), "word": word(ids[0]), "loss": loss}
            pairs = zip(ids, probabilities, strict=True)
            return [{"word": word(token), "probability": share} for token, share in pairs]

        masks = map(mask, outputs.tolist(), _joined(each.words for each in own.hidden))
        return objects([next(masks) for _ in range(count)] for count in own.mask_counts)

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        head: Any = model.heads[self.task.name]
        table = model.encoder.words.weight
        return {"logits": F.linear(head.transform(inputs[0].states), table, head.bias)}

    def onnx_program(self, wording: Wording | None) -> str:
        return (
            f"{running([_EXAMPLE], 'logits')}"
            'mask = inputs["input_ids"][0].tolist().index(tokenizer.mask_token_id)\n'
            f"best = logits[0, mask, : len(tokenizer)].argsort()[::-1][:{_GUESSES}]\n"
            "prediction = [tokenizer.decode([token]).strip() for token in best]"
        )

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.model.saving import save_stock
        from minbert_fast.model.stock import with_our_encoder

        def write(folder: Path, name: str) -> str:
            head: Any = saved.model.heads[self.task.name]
            stock = with_our_encoder(saved, copy.deepcopy(saved.model.bert.config), JOB)
            transform, bias = saved.model.family.word_predictor(stock)
            transform.load_state_dict(head.transform.state_dict())
            bias.copy_(head.bias.data)
            save_stock(stock, folder)
            return (
                "from transformers import pipeline\n\n"
                f'fill = pipeline("fill-mask", {name})\n'
                'guesses = fill(f"A fine {fill.tokenizer.mask_token}.")\n'
                'prediction = [guess["token_str"].strip() for guess in guesses]'
            )

        return write


def _texts(encoded: Encoded) -> _Texts:
    assert isinstance(encoded, _Texts)
    return encoded


def _joined(parts: Any) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int32), *parts])
