"""BERT (Devlin et al., 2019), and the models that keep its classes, such as MiniLM."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from minbert_fast.families.family import Family, Leaf, Part, Stack, stored_positions
from minbert_fast.families.views import Attention, Branch, Embeddings, Encoder, Layer, activation_of


def view_attention(module: Any) -> Attention:
    """It reads its dropout's rate, and does not call it."""
    return Attention(
        module, module.attention_head_size, module.dropout.p if module.training else 0.0
    )


class Bert(Family):
    title, model_type, prefix = "BERT", "bert", "Bert"
    inputs: tuple[str, ...] = (
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "position_ids",
        "inputs_embeds",
    )
    output_class = "BaseModelOutputWithPoolingAndCrossAttentions"
    activation_key = "hidden_act"
    dropout_keys = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    head_dropout_key = "classifier_dropout"
    config_aliases: Mapping[str, str] | None = {}

    def __init__(self) -> None:
        own = self.prefix
        tables = ("word_embeddings", "position_embeddings", "token_type_embeddings")
        norm_and_dropout = {"LayerNorm": Leaf.NORM, "dropout": Leaf.DROPOUT}
        projections = dict.fromkeys(("query", "key", "value"), Leaf.LINEAR)
        self.tree: dict[str, dict[str, Part]] = {
            f"{own}Model": {"embeddings": f"{own}Embeddings", "encoder": f"{own}Encoder"},
            f"{own}Embeddings": {**dict.fromkeys(tables, Leaf.TABLE), **norm_and_dropout},
            f"{own}Encoder": {"layer": Stack(f"{own}Layer")},
            f"{own}Layer": {
                "attention": f"{own}Attention",
                "intermediate": f"{own}Intermediate",
                "output": f"{own}Output",
            },
            f"{own}Attention": {"self": f"{own}SelfAttention", "output": f"{own}SelfOutput"},
            f"{own}SelfAttention": {**projections, "dropout": Leaf.DROPOUT},
            f"{own}SelfOutput": {"dense": Leaf.LINEAR, **norm_and_dropout},
            f"{own}Intermediate": {"dense": Leaf.LINEAR, "intermediate_act_fn": Leaf.ACTIVATION},
            f"{own}Output": {"dense": Leaf.LINEAR, **norm_and_dropout},
        }
        self.helpers = {f"{own}Layer": "feed_forward_chunk"}

    def view(self, model: Any) -> Encoder:
        tables = model.embeddings
        embeddings = Embeddings(
            words=tables.word_embeddings,
            positions=tables.position_embeddings,
            types=tables.token_type_embeddings,
            norm=tables.LayerNorm,
            dropout=tables.dropout,
        )
        layers = tuple(map(self.view_layer, model.encoder.layer))
        return Encoder(model, embeddings, layers, pooler=getattr(model, "pooler", None))

    def view_layer(self, layer: Any) -> Layer:
        attention, first, second = layer.attention.self, layer.attention.output, layer.output
        return Layer(
            module=layer,
            attention=view_attention(attention),
            query_key_value=(attention.query, attention.key, attention.value),
            attention_branch=Branch(first.dense, first.dropout, first.LayerNorm),
            expansion=layer.intermediate.dense,
            activation=activation_of(layer.intermediate.intermediate_act_fn),
            feed_forward_branch=Branch(second.dense, second.dropout, second.LayerNorm),
        )

    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        head = masked_lm.cls.predictions
        return head.transform, head.bias.data

    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        return classifier.base_model.pooler.dense, classifier.classifier

    def first_token_readers(self, sentence_head: Any) -> tuple[nn.Module, ...] | None:
        return (getattr(sentence_head.base_model, "pooler", None) or sentence_head.classifier,)

    def default_positions(self, model: Any, given: Tensor) -> Tensor:
        return stored_positions(model.embeddings, given)

    def default_types(self, model: Any, positions: Tensor) -> Tensor:
        by_position = getattr(model.embeddings, "token_type_ids", None)
        if by_position is None:
            return super().default_types(model, positions)
        # A position that is out of range is left to the embedding, which names it.
        return by_position[0, positions.clamp(0, by_position.shape[1] - 1)]
