"""MPNet (Song et al., 2020): RoBERTa, whose attention also has a bias for each distance."""

from typing import Any

from torch import Tensor

from minbert_fast.families.family import Leaf, Stack
from minbert_fast.families.roberta import Roberta
from minbert_fast.families.views import (
    Attention,
    Branch,
    Embeddings,
    Encoder,
    Layer,
    RelativeBias,
    activation_of,
    rate_of,
)

_ORIGIN = 1  # transformers counts from this id, whatever the config's pad_token_id is.


class MPNet(Roberta):
    title, model_type, prefix = "MPNet", "mpnet", "MPNet"
    inputs = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")
    output_class = "BaseModelOutputWithPooling"
    head_dropout_key = "hidden_dropout_prob"
    heads_pass_keywords = False

    def __init__(self) -> None:
        super().__init__()
        del self.tree["MPNetEmbeddings"]["token_type_embeddings"], self.tree["MPNetSelfOutput"]
        self.tree["MPNetEncoder"] = {
            "layer": Stack("MPNetLayer"),
            "relative_attention_bias": Leaf.TABLE,
        }
        self.tree["MPNetAttention"] = {
            "attn": "MPNetSelfAttention",
            "LayerNorm": Leaf.NORM,
            "dropout": Leaf.DROPOUT,
        }
        self.tree["MPNetSelfAttention"] = {
            **dict.fromkeys("qkvo", Leaf.LINEAR),
            "dropout": Leaf.DROPOUT,
        }
        self.helpers = {"MPNetEncoder": "compute_position_bias"}

    def view(self, model: Any) -> Encoder:
        own, encoder = model.embeddings, model.encoder
        tables = own.word_embeddings, own.position_embeddings, None

        def buckets(distances: Tensor) -> Tensor:
            return encoder.relative_position_bucket(-distances)

        return Encoder(
            model,
            Embeddings(*tables, own.LayerNorm, own.dropout),
            tuple(map(self.view_layer, encoder.layer)),
            pooler=model.pooler,
            relative_bias=RelativeBias(encoder.relative_attention_bias, buckets),
        )

    def view_layer(self, layer: Any) -> Layer:
        attention, first, second = layer.attention.attn, layer.attention, layer.output
        return Layer(
            module=layer,
            attention=Attention(
                attention, attention.attention_head_size, rate_of(attention.dropout)
            ),
            query_key_value=(attention.q, attention.k, attention.v),
            attention_branch=Branch(attention.o, first.dropout, first.LayerNorm),
            expansion=layer.intermediate.dense,
            activation=activation_of(layer.intermediate.intermediate_act_fn),
            feed_forward_branch=Branch(second.dense, second.dropout, second.LayerNorm),
        )

    def position_origin(self, config: Any) -> int:
        return _ORIGIN

    def default_positions(self, model: Any, given: Tensor) -> Tensor:
        if given.dim() == 3:
            return super().default_positions(model, given)
        origin = model.embeddings.padding_idx
        return origin + (given != origin).cumsum(1) * (given != origin)
