"""Two logits for each token: that the answer starts there, and that it ends there.

A window without the whole answer points at its first token, as in BERT's paper.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.windows import Frame, as_sequences, pieces_of
from minbert_fast.data.wording import Wording
from minbert_fast.kinds.answering.files import Span
from minbert_fast.kinds.answering.kind import Answering
from minbert_fast.kinds.bundles import Bundles, beside, bundled, sums
from minbert_fast.kinds.head import Encoded
from minbert_fast.kinds.keeping import Kept
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.padded import Padded, running
from minbert_fast.kinds.structured import objects
from minbert_fast.kinds.token_head import OnTokens
from minbert_fast.model.multitask import MultitaskModel

_QUESTIONS_SHARE = 2  # A question takes up to half of a window.
_NEVER = -1e4  # A padded position's logit. fp16 can hold it.
_EXAMPLE = 'question, context = "What is fine?", "It is a fine film."\n'


class _Window(NamedTuple):
    first: int  # Where its part of the context starts.
    offsets: np.ndarray  # Of that part's tokens.
    answer: tuple[int, int]  # Its first and its last token.


class _Guess(NamedTuple):
    logit: float
    start: int | None
    end: int | None
    probability: float


@dataclass(frozen=True)
class AnsweringHead(OnTokens):
    job, pipeline = "ForQuestionAnswering", "question-answering"
    highest_rate = 5e-5

    @property
    def kind(self) -> Answering:
        assert isinstance(self.task.kind, Answering)
        return self.task.kind

    @property
    def output_names(self) -> Sequence[str]:
        return "start", "end"

    @classmethod
    def of_stock(cls, architecture: str, config: Any, task: Task) -> Self:
        cls.check_stock(architecture, config)
        return cls(replace(task, kind=Answering("answers")))

    def kept_for(self, task: Task, loss: str | None, is_stock: bool, may_widen: bool) -> Kept:
        assert isinstance(task.kind, Answering)
        may_abstain = self.kind.may_abstain or task.kind.may_abstain
        return Kept(self, replace(task.kind, may_abstain=may_abstain))

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Bundles:
        frame, framed, parts, counts, cut = Frame.of(tokeniser, 2), [], [], [], []
        questions = pieces_of(tokeniser.tokenizer, [str(each).strip() for each in texts[0]])
        pairs = zip(questions, pieces_of(tokeniser.tokenizer, texts[1]), strict=True)
        for row, (question, context) in enumerate(pairs):
            asked = question.ids[: frame.room // _QUESTIONS_SHARE]
            answer = _tokens_of([] if targets is None else targets[row], context.offsets)
            ranges = frame.windows(len(context.ids), len(asked))
            for window in ranges:
                framed.append(frame.around(asked, context.ids[window.start : window.stop]))
                shift = framed[-1].first - window.start
                is_inside = answer and answer[0] in window and answer[-1] in window
                places = (answer[0] + shift, answer[-1] + shift) if is_inside else (0, 0)
                offsets = context.offsets[window.start : window.stop]
                parts.append(_Window(framed[-1].first, offsets, places))
            counts.append(len(ranges))
            cut += [len(asked) < len(question.ids)] * len(ranges)
        inputs, contexts = [as_sequences(framed, cut)], objects(texts[1])
        return Bundles(inputs, targets, contexts, counts=np.array(counts), parts=objects(parts))

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """[tokens, 2]"""
        head = model.heads[self.task.name]
        return bundled(batch).each_sequence(model, lambda each, _: head(model.states(each)))

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        own, sequences = bundled(batch), bundled(batch).sequences
        places = np.arange(sequences.lengths.max(initial=1))
        # Past a window's end, this takes a last row that no softmax gives any weight.
        grid = np.where(places < sequences.lengths[:, None], sequences.starts[:, None] + places, -1)
        logits = F.pad(outputs, (0, 0, 0, 1), value=-torch.inf)[beside(grid, outputs)]
        answers = np.array([part.answer for part in own.parts], np.int64).reshape(-1, 2)
        each = F.cross_entropy(logits, beside(answers, outputs), reduction="none")
        return sums(each.mean(1), own.counts)

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        own = bundled(batch)
        assert own.layout is not None
        logits = outputs.split(own.sequences.lengths.tolist())
        return objects(
            self._answer(str(context), [(logits[x], own.parts[x]) for x in each])
            for context, each in zip(own.layout, own.ranges(), strict=True)
        )

    def program(self, name: str) -> str:
        return (
            "from transformers import AutoModelForQuestionAnswering, AutoTokenizer\n\n"
            f"model = AutoModelForQuestionAnswering.from_pretrained({name})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({name})\n"
            f"{_EXAMPLE}"
            'inputs = tokenizer(question, context, truncation="only_second", return_tensors="pt")\n'
            "outputs = model(**inputs)\n"
            "starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()\n"
            f"{self._span_program()}"
        )

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        ((states, is_real),) = inputs
        logits = model.heads[self.task.name](states).masked_fill(~is_real[:, :, None], _NEVER)
        return {"start_logits": logits[:, :, 0], "end_logits": logits[:, :, 1]}

    def onnx_program(self, wording: Wording | None) -> str:
        return (
            f"{_EXAMPLE}{running(['question', 'context'], 'start_logits, end_logits')}"
            f"starts, ends = start_logits[0], end_logits[0]\n{self._span_program()}"
        )

    def _span_program(self) -> str:
        return (
            "tokens = [x for x, text in enumerate(inputs.sequence_ids()) if text == 1]\n"
            "spans = [(x, y) for x in tokens for y in tokens "
            f"if 0 <= y - x < {self.kind.longest_answer}]\n"
            f"first, last = max(spans{' + [(0, 0)]' * self.kind.may_abstain}, "
            "key=lambda span: starts[span[0]] + ends[span[1]])\n"
            "offsets = inputs.encodings[0].offsets\n"
            "prediction = context[offsets[first][0] : offsets[last][1]].strip()"
        )

    def _answer(self, context: str, seen: list[tuple[Tensor, _Window]]) -> dict[str, Any]:
        guesses = [self._best_span(*each) for each in seen if len(each[1].offsets)]
        if self.kind.may_abstain or not guesses:
            # Only if no window holds an answer is there none.
            guesses.append(min(_guess(logits, 0, 0, None, None) for logits, _ in seen))
        _, start, end, probability = max(guesses, key=lambda guess: guess.logit)
        text = "" if start is None else context[start:end].strip()
        if start is not None:
            start = context.index(text, start)
            end = start + len(text)
        return {"text": text, "start": start, "end": end, "score": probability}

    def _best_span(self, logits: Tensor, window: _Window) -> _Guess:
        starts, ends = logits[window.first : window.first + len(window.offsets)].T
        longest = self.kind.longest_answer
        later_ends = F.pad(ends, (0, longest - 1), value=-torch.inf).unfold(0, longest, 1)
        first, more = divmod(int((starts[:, None] + later_ends).argmax()), longest)
        last = min(first + more, len(ends) - 1)  # Further only where the logits are not finite.
        bounds = int(window.offsets[first, 0]), int(window.offsets[last, 1])
        return _guess(logits, window.first + first, window.first + last, *bounds)


def _guess(logits: Tensor, first: int, last: int, start: int | None, end: int | None) -> _Guess:
    logit = logits[first, 0] + logits[last, 1]
    return _Guess(float(logit), start, end, float((logit - logits.logsumexp(0).sum()).exp()))


def _tokens_of(answers: list[Span], offsets: np.ndarray) -> range:
    """Of the first answer, which is the one that is learnt."""
    if not answers:
        return range(0)
    first = np.searchsorted(offsets[:, 1], answers[0]["start"], "right")
    return range(first, np.searchsorted(offsets[:, 0], answers[0]["end"]))
