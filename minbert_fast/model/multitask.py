"""One encoder with a head for each task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from minbert_fast import families
from minbert_fast.data.tokens import Sequences, join
from minbert_fast.encoder import frozen, graphs, grouped, packed
from minbert_fast.encoder.packed import PackedTokens
from minbert_fast.errors import InputError
from minbert_fast.families.family import Family
from minbert_fast.families.views import HOLDERS, INT8, AnyEncoder, Opaque
from minbert_fast.model.packing import pack
from minbert_fast.model.pooling import POOLINGS, SENTENCE, FirstToken, Pooling
from minbert_fast.model.sentence import SentenceModules
from minbert_fast.ops._linear import linear

ENCODER = "encoder"
_CPU = torch.device("cpu")


def module_of(parameter: str) -> str:
    """The part of the model that a step uses, or leaves idle, as a whole."""
    first, second, *_ = parameter.split(".")
    if first == "heads" or second == "pooler":
        return f"{first}.{second}"
    return ENCODER if first == "bert" else first


def is_built_in(part: Any) -> bool:
    """Of a head's or a loss's class, or of a method."""
    return part.__module__.startswith("minbert_fast.")


class HeadRecipe(Protocol):
    """What the model and its files need of a kind's `HeadSpec`."""

    @property
    def vector_pooling(self) -> str: ...

    def build_head(self, width: int, dropout: float, config: Any) -> nn.Module: ...

    def unknown_part(self) -> str | None: ...

    def stored(self) -> dict[str, Any]: ...


class WordPredictor(nn.Module):
    """BERT's masked-language-model head. Its output matrix is the encoder's word table."""

    def __init__(self, transform: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.transform, self.bias = transform, nn.Parameter(bias)

    def forward(self, states: Tensor, word_table: Tensor) -> Tensor:
        return linear(self.transform(states), [word_table], [self.bias]).float()


class MultitaskModel[Spec: HeadRecipe](nn.Module):
    _frozen: frozen.FrozenEncoder | None = None

    def __init__(
        self,
        bert: Any,
        specs: Mapping[str, Spec],
        dropout: float = 0.0,
        sentence: SentenceModules | None = None,
    ) -> None:
        super().__init__()
        self.bert, self.specs, self.sentence = bert, dict(specs), sentence
        self.heads = nn.ModuleDict()
        for task, spec in specs.items():
            width = self.width(spec.vector_pooling)
            self.heads[task] = spec.build_head(width, dropout, bert.config)
        self.mlm: WordPredictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights suit one processor, so a copy packs its own."""
        return super().__getstate__() | {"_frozen": self._frozen and self._frozen.precision}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_frozen": None})
        self.sentence = getattr(self, "sentence", None)  # An earlier release's pickle has none.
        if precision := state.get("_frozen"):
            self.freeze(precision)

    @property
    def device(self) -> torch.device:
        return _CPU if self._frozen else self.bert.device

    @property
    def is_frozen(self) -> bool:
        return self._frozen is not None

    @property
    def family(self) -> Family:
        return families.of_config(self.bert.config)

    @property
    def stock_reason(self) -> str | None:
        """Why the encoder's own `forward` computes it, and not the packed path."""
        return self.family.unsupported(self.bert.config)

    @property
    def encoder(self) -> AnyEncoder:
        if self._frozen:
            return self._frozen.encoder
        if self.stock_reason is None:
            return families.view(self.bert)
        return Opaque(self.bert)

    @property
    def is_shared_out(self) -> bool:
        """Whether the ranks share the weights out, so that each must make as many calls."""
        return any(hasattr(self.bert, mark) for mark in (HOLDERS, grouped.IN_ONE_CALL))

    def width(self, pooling: str) -> int:
        """Of the vectors that it gives."""
        if pooling == SENTENCE and self.sentence:
            return self.sentence.width
        return self.bert.config.hidden_size

    def pooling(self, name: str, prompt: str | None = None) -> Pooling:
        if name == SENTENCE and self.sentence:
            return self.sentence.pooling(prompt)
        return POOLINGS[name]

    def use_int8(self, is_used: bool = True) -> None:
        """For the encoder's linear layers."""
        if is_used and (reason := self.stock_reason):
            raise InputError(f"this model cannot run in int8, because {reason}; use fp32 or bf16")
        setattr(self.bert, INT8, is_used)

    def freeze(self, precision: torch.dtype) -> str | None:
        """Packs the encoder's weights for prediction, or says why it cannot. Until `thaw`, they
        must not change, and the model must not move or train."""
        self.thaw()
        if isinstance(encoder := self.encoder, Opaque):
            return self.stock_reason
        if not (obstacle := frozen.obstacle(encoder, precision)):
            self._frozen = frozen.FrozenEncoder(encoder, precision)
        return obstacle

    def thaw(self) -> None:
        self._frozen = None

    @contextmanager
    def while_frozen(self, precision: torch.dtype) -> Iterator[None]:
        self.freeze(precision)
        try:
            yield
        finally:
            self.thaw()

    def unfrozen_twin(self) -> "MultitaskModel[Spec]":
        """With the same modules, which may be swapped in it alone."""
        twin: MultitaskModel[Spec] = MultitaskModel(self.bert, {}, sentence=self.sentence)
        twin.specs, twin.heads = self.specs, self.heads
        return twin.train(self.training)

    def send(self, values: np.ndarray) -> Tensor:
        """To the model's device. A blocking copy would wait for all the work before it."""
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def forward(self, computation: Callable[["MultitaskModel"], Tensor]) -> Tensor:
        """Runs `computation` inside the module call, where ZeRO's hooks can see it."""
        return computation(self)

    def pool(self, groups: Sequence[tuple[Sequences, str | Pooling]]) -> list[Tensor]:
        """Encodes groups of sequences in one call, and pools each group as it names."""
        encoder, tokens = self.encoder, self._pack(join([sequences for sequences, _ in groups]))
        poolings = [self.pooling(x) if isinstance(x, str) else x for _, x in groups]
        offsets = tokens.packing.offsets
        of_firsts = [pooling for pooling in poolings if isinstance(pooling, FirstToken)]
        if len(of_firsts) == len(poolings):
            firsts = self._encode(encoder, tokens, rows=offsets[:-1])
            parts = firsts.split([len(sequences) for sequences, _ in groups])
            return [
                x.of_first_tokens(encoder, part) for x, part in zip(of_firsts, parts, strict=True)
            ]
        states = self._encode(encoder, tokens)
        if len(poolings) == 1:
            return [poolings[0](encoder, states, offsets)]
        parts = states.split([len(sequences.ids) for sequences, _ in groups])
        ends = accumulate(len(sequences) for sequences, _ in groups)
        vectors, start = [], 0
        for pooling, part, end in zip(poolings, parts, ends, strict=True):
            vectors.append(pooling(encoder, part, offsets[start : end + 1] - offsets[start]))
            start = end
        return vectors

    def states(self, texts: Sequences, tokens: np.ndarray | None = None) -> Tensor:
        """[tokens, hidden], for a head on tokens: of all in `texts`, or of those chosen."""
        return self._encode(
            self.encoder, self._pack(texts), None if tokens is None else self.send(tokens)
        )

    def word_logits(self, texts: Sequences, tokens: np.ndarray) -> Tensor:
        assert self.mlm is not None
        return self.mlm(self.states(texts, tokens), self.encoder.words.weight)

    def _encode(
        self, encoder: AnyEncoder, tokens: PackedTokens, rows: Tensor | None = None
    ) -> Tensor:
        if self._frozen:
            return self._frozen.encode(tokens, rows)
        if isinstance(encoder, Opaque):
            return grouped.encode(encoder.module, tokens, rows)
        # Evaluation's batches are large, so a graph would cost more to record than it saves.
        return (graphs.encode if self.training else packed.encode)(encoder, tokens, rows)

    def _pack(self, texts: Sequences) -> PackedTokens:
        tokens = pack(texts, self.bert.config)
        return tokens if self._frozen else tokens.to(self.device)
