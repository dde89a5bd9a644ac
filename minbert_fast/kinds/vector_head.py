"""What the heads on pooled vectors share: classes, scores, several labels and reranking."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from minbert_fast.data.long_texts import Text
from minbert_fast.data.tokenising import Tokeniser
from minbert_fast.data.tokens import join
from minbert_fast.data.wording import Wording
from minbert_fast.families import of_config
from minbert_fast.families.family import Classifier
from minbert_fast.kinds.head import Choices, Encoded, HeadSpec
from minbert_fast.kinds.keeping import ANOTHER_KIND, Unsuited
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.padded import Padded, example, running
from minbert_fast.model.fixed import Fixed, pooled
from minbert_fast.model.heads import HEADS
from minbert_fast.model.multitask import MultitaskModel, is_built_in
from minbert_fast.model.pooling import SENTENCE

CLASSIFIER = "ForSequenceClassification"
STOCK_WEIGHTS = ("hidden.0.weight", "hidden.0.bias", "output.weight", "output.bias")


class ByExample(Protocol):
    """A loss."""

    @property
    def outputs(self) -> int: ...

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor: ...


class OnVectors(HeadSpec):
    head: str
    pooling: str
    hidden: Sequence[int]
    activation: str

    @abstractmethod
    def build_loss(self) -> ByExample: ...

    @classmethod
    def automatic(cls, task: Task, choices: Choices, examples: int) -> dict[str, Any]:
        stock, is_single = choices.classifier, head_of(task, choices) in ("linear", "cross-encoder")
        if not is_single or choices.pooling not in (None, "cls", stock.pooling):
            return {}
        if choices.has_sentence_modules and not choices.pooling and not task.is_pair:
            return {"pooling": SENTENCE}
        # The layers of transformers' classifiers.
        layers = (
            {} if choices.hidden else {"hidden_layers": 1, "hidden_activation": stock.activation}
        )
        return layers if stock.pooling == "cls" else layers | {"pooling": stock.pooling}

    @property
    def shape_settings(self) -> dict[str, Any]:
        own = {"head": self.head, "pooling": self.pooling, "hidden_layers": len(self.hidden)}
        if self.hidden:
            own |= {"hidden_size": self.hidden[0], "hidden_activation": self.activation}
        return own

    def stock_state(self, name: str, model: MultitaskModel) -> dict[str, Tensor]:
        from minbert_fast.model.stock_loading import load_with_head

        weights = model.family.classifier_weights(load_with_head(name, CLASSIFIER, model.bert))
        return dict(zip(STOCK_WEIGHTS, (each.detach() for each in weights), strict=True))

    def texts_problem(self) -> str | None:
        head, texts = HEADS[self.head], len(self.task.text_columns)
        if head.texts != texts:
            return f"the {self.head} head takes {head.texts} text(s), not {texts}"
        return None

    @property
    def separate(self) -> bool:
        return HEADS[self.head].separate

    @property
    def vector_pooling(self) -> str:
        return self.pooling

    def encode(
        self, tokeniser: Tokeniser, texts: Sequence[Sequence[Text]], targets: np.ndarray | None
    ) -> Encoded:
        if self.pooling == SENTENCE:
            texts = tokeniser.wording.of_example(texts, self.separate)
        return super().encode(tokeniser, texts, targets)

    def outputs(self, model: MultitaskModel, batch: Encoded) -> Tensor:
        """Logits or a score, [examples, the loss's outputs]."""
        vectors = model.pool([(each, self.pooling) for each in batch.inputs])
        return model.heads[self.task.name](*vectors)

    def losses(self, outputs: Tensor, batch: Encoded) -> Tensor:
        targets = torch.from_numpy(batch.targets).to(outputs.device, non_blocking=True)
        return self.build_loss()(outputs, targets.float())

    def fixed_losses(self, model: MultitaskModel, batch: Encoded) -> Fixed | None:
        head, loss = model.heads[self.task.name], self.build_loss()
        # A user's own may hold a state, or branch on a value.
        if not (is_built_in(type(head)) and is_built_in(type(loss))):
            return None
        if model.stock_reason:
            return None
        vectors = pooled(model.bert, join(batch.inputs), model.pooling(self.pooling))
        sides = len(batch.inputs)

        def compute(numbers: Tensor, targets: Tensor) -> Tensor:
            return loss(head(*vectors.compute(numbers).chunk(sides)), targets)

        inputs = *vectors.inputs, torch.from_numpy(batch.targets).float()
        return vectors._replace(inputs=inputs, compute=compute)

    @property
    def padded_inputs(self) -> int:
        return 2 if self.separate else 1

    def of_padded(self, model: MultitaskModel, inputs: Sequence[Padded]) -> Tensor:
        """As `outputs`."""
        pooling, encoder = model.pooling(self.pooling), model.encoder
        return model.heads[self.task.name](*(pooling.padded(encoder, *each) for each in inputs))

    def onnx_run(self, wording: Wording | None, outputs: str) -> str:
        texts = example(
            self.task.is_pair, wording if self.pooling == SENTENCE else None, self.separate
        )
        return running(texts, outputs, self.separate)

    def unknown_part(self) -> str | None:
        return None if self.head in HEADS else f"the head {self.head}"


def head_of(task: Task, choices: Choices) -> str:
    return choices.head or ("cross-encoder" if task.is_pair else "linear")


def pooling_of(task: Task, choices: Choices) -> str:
    apart = SENTENCE if choices.has_sentence_modules else "mean"
    return choices.pooling or (apart if HEADS[head_of(task, choices)].separate else "cls")


def stock_classifier(architecture: str, config: Any) -> Classifier:
    if not architecture.endswith(CLASSIFIER):
        raise Unsuited(ANOTHER_KIND)
    if (stock := of_config(config).classifier(config)) is None:
        raise Unsuited("its layers have a form that no head of ours has")
    return stock


def stock_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label[key]) for key in sorted(config.id2label))
