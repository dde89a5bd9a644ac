"""One encoder for queries and documents, whose vectors are compared by their cosine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minbert_fast.data.documents import Documents
from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import Tokeniser, tokenise
from minbert_fast.data.tokens import Sequences
from minbert_fast.data.wording import Wording
from minbert_fast.kinds.head import Choices, Encoded, Exporter, HeadSpec
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.metrics import Outcome
from minbert_fast.kinds.padded import Padded, running, worded
from minbert_fast.kinds.retrieval.kind import DEPTH, preview
from minbert_fast.kinds.structured import objects
from minbert_fast.model.multitask import MultitaskModel
from minbert_fast.model.neighbours import Neighbours, nearest_among
from minbert_fast.model.pooling import SENTENCE, Pooling

if TYPE_CHECKING:
    from minbert_fast.model.saving import Saved

_DOCUMENTS_AT_ONCE = 4096
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # As sentence-transformers looks for them.
_DEV_SCALE = 20.0
_MOST_QUERIES_MINED = 50_000  # Unasked. The search costs queries times documents.

# Gives the `outputs` of any number of examples, on the host.
Sweep = Callable[[Encoded], Tensor]


@dataclass(frozen=True)
class Prompted(Encoded):
    prompt: str = ""
    are_documents: bool = False


@dataclass(frozen=True)
class RetrievalHead(HeadSpec):
    pooling: str
    query_prompt: str = ""
    document_prompt: str = ""

    settings = ("pooling", "query_prompt", "document_prompt", "mined_negatives")
    pipeline, highest_rate = "sentence-similarity", 5e-5

    @classmethod
    def chosen(cls, task: Task, choices: Choices) -> Self:
        def prompt(given: str | None, *names: str) -> str:
            own = (choices.model_prompts[x] for x in names if x in choices.model_prompts)
            return next(own, "") if given is None else given

        pooling = choices.pooling or (SENTENCE if choices.has_sentence_modules else "mean")
        query = prompt(choices.query_prompt, "query")
        return cls(task, pooling, query, prompt(choices.document_prompt, *_DOCUMENT_PROMPTS))

    @classmethod
    def automatic(cls, task: Task, choices: Choices, examples: int) -> dict[str, Any]:
        """A model that can already search finds a batch's other documents too easy."""
        mines = choices.has_sentence_modules and examples <= _MOST_QUERIES_MINED
        return {"mined_negatives": 1} if mines else {}

    def build_head(self, width: int, dropout: float, config: Any) -> nn.Module:
        return nn.Identity()

    @property
    def shape_settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("pooling", "query_prompt", "document_prompt")}

    @property
    def separate(self) -> bool:
        return True

    @property
    def compares_vectors(self) -> bool:
        return True

    @property
    def vector_pooling(self) -> str:
        return self.pooling

    @property
    def prompts(self) -> dict[str, str]:
        return {"query": self.query_prompt, "document": self.document_prompt}

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Prompted:
        """Queries."""
        worded = self._wording(tokeniser, self.query_prompt)(texts[0])
        return Prompted([tokeniser([worded])], targets, prompt=self.query_prompt)

    def encode_documents(self, tokeniser: Tokeniser, texts: Sequence[Text]) -> Prompted:
        """Not through a run's cache, which would come to hold the whole corpus."""
        worded = self._wording(tokeniser, self.document_prompt)(texts)
        sequences = tokenise(tokeniser.tokenizer, [worded], tokeniser.max_length)
        return Prompted([sequences], prompt=self.document_prompt, are_documents=True)

    def vectors(self, model: MultitaskModel, sides: Sequence[Prompted]) -> Tensor:
        """Of length 1, for each side's texts in turn."""
        groups: list[tuple[Sequences, str | Pooling]] = [
            (side.inputs[0], model.pooling(self.pooling, side.prompt)) for side in sides
        ]
        return F.normalize(torch.cat(model.pool(groups)).float())

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        assert isinstance(batch, Prompted)
        return self.vectors(model, [batch])

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        raise NotImplementedError("a query's loss depends on documents; see `searched`")

    def predictions(self, outputs: Tensor, batch: Encoded) -> np.ndarray:
        raise NotImplementedError("a query's prediction depends on documents; see `search`")

    def search(
        self, queries: Encoded, documents: Documents, tokeniser: Tokeniser, sweep: Sweep, top: int
    ) -> Neighbours:
        """Only one block of the documents' vectors is in memory at a time."""

        def blocks() -> Iterator[Tensor]:
            for texts in documents.blocks(_DOCUMENTS_AT_ONCE):
                yield sweep(self.encode_documents(tokeniser, texts))

        return nearest_among(sweep(queries), blocks(), top)

    def searched(
        self, queries: Encoded, documents: Documents, tokeniser: Tokeniser, sweep: Sweep
    ) -> Outcome:
        assert queries.targets is not None
        found = self.search(queries, documents, tokeniser, sweep, DEPTH)
        return self.scored(queries.targets, found, documents)

    def scored(self, labels: np.ndarray, nearest: Neighbours, documents: Documents) -> Outcome:
        predictions, losses = [], []
        for label, places, scores in zip(labels, *nearest, strict=True):
            found = hits(documents, places, scores)
            if found:
                found[0]["text"] = preview(documents, places[0])
            relevant = {each["document"] for each in label if each["grade"]}
            losses.append(_loss(scores, [each["document"] in relevant for each in found]))
            predictions.append(found)
        return Outcome(self.task.metric, labels, objects(predictions), np.array(losses))

    def padded_outputs(self, model: MultitaskModel, inputs: Sequence[Padded]) -> dict[str, Tensor]:
        """A model that leaves its prompts out of its pooling pools the two sides differently."""
        poolings = {x: model.pooling(self.pooling, prompt) for x, prompt in self.prompts.items()}
        return {
            f"{side}_vectors": F.normalize(pooling.padded(model.encoder, *inputs[0]))
            for side, pooling in poolings.items()
        }

    def onnx_program(self, wording: Wording | None) -> str:
        lower_case = self.pooling == SENTENCE and bool(wording and wording.lower_case)
        query = worded('"How do I swim?"', Wording(self.query_prompt, lower_case))
        document = worded("text", Wording(self.document_prompt, lower_case))
        return (
            f"{running([query], 'query_vectors')}"
            'texts = ["Kick, and breathe.", "A fine film."]\n'
            f"{running([f'{document} for text in texts'], 'document_vectors')}"
            "prediction = (document_vectors @ query_vectors[0]).tolist()"
        )

    def exporter(self, saved: "Saved") -> Exporter:
        from minbert_fast.kinds.stock_forms import loading
        from minbert_fast.model.stock import write_sentence_model

        def write(folder: Path, name: str) -> str:
            own = saved.model.sentence.layout.prompts if saved.model.sentence else {}
            settings = {"similarity_fn_name": "cosine", "prompts": own | self.prompts}
            write_sentence_model(saved, self.pooling, folder, [], settings)
            return (
                f"{loading('SentenceTransformer', name)}"
                'query = model.encode_query("How do I swim?")\n'
                'documents = model.encode_document(["Kick, and breathe.", "A fine film."])\n'
                "prediction = model.similarity(query, documents)[0].tolist()"
            )

        return write

    def _wording(self, tokeniser: Tokeniser, prompt: str) -> Wording:
        return Wording(prompt, self.pooling == SENTENCE and tokeniser.wording.lower_case)


def hits(documents: Documents, places: np.ndarray, cosines: np.ndarray) -> list[dict[str, Any]]:
    pairs = zip(places, cosines.tolist(), strict=True)
    return [{"document": documents.names[place], "score": cosine} for place, cosine in pairs]


def _loss(cosines: np.ndarray, is_relevant: list[bool]) -> float:
    """Of the best relevant document among those found. One that was missed counts as the last."""
    if not len(cosines):  # The documents' vectors are not finite.
        return np.nan
    logits = _DEV_SCALE * cosines.astype(float)
    return float(np.logaddexp.reduce(logits) - logits[is_relevant].max(initial=logits[-1]))
