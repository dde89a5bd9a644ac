"""DistilBERT (Sanh et al., 2019): BERT under other names, with no token types and no pooler."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from minbert_fast.families.bert import view_attention
from minbert_fast.families.family import Classifier, Family, Leaf, Stack, stored_positions
from minbert_fast.families.views import Branch, Embeddings, Encoder, Layer, activation_of


class DistilBert(Family):
    title, model_type, prefix = "DistilBERT", "distilbert", "DistilBert"
    inputs = ("input_ids", "attention_mask", "inputs_embeds", "position_ids")
    activation_key = "activation"
    dropout_keys, head_dropout_key = ("dropout", "attention_dropout"), "seq_classif_dropout"
    config_aliases: Mapping[str, str] = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    config_constants: Mapping[str, Any] = {"layer_norm_eps": 1e-12}

    def __init__(self) -> None:
        self.tree = {
            "DistilBertModel": {"embeddings": "Embeddings", "transformer": "Transformer"},
            "Embeddings": {
                **dict.fromkeys(("word_embeddings", "position_embeddings"), Leaf.TABLE),
                "LayerNorm": Leaf.NORM,
                "dropout": Leaf.DROPOUT,
            },
            "Transformer": {"layer": Stack("TransformerBlock")},
            "TransformerBlock": {
                "attention": "DistilBertSelfAttention",
                "ffn": "FFN",
                **dict.fromkeys(("sa_layer_norm", "output_layer_norm"), Leaf.NORM),
            },
            "DistilBertSelfAttention": {
                **dict.fromkeys(("q_lin", "k_lin", "v_lin", "out_lin"), Leaf.LINEAR),
                "dropout": Leaf.DROPOUT,
            },
            "FFN": {
                **dict.fromkeys(("lin1", "lin2"), Leaf.LINEAR),
                "activation": Leaf.ACTIVATION,
                "dropout": Leaf.DROPOUT,
            },
        }
        self.helpers = {"FFN": "ff_chunk"}

    def view(self, model: Any) -> Encoder:
        own = model.embeddings
        tables = own.word_embeddings, own.position_embeddings, None
        layers = tuple(map(self.view_layer, model.transformer.layer))
        return Encoder(model, Embeddings(*tables, own.LayerNorm, own.dropout), layers)

    def view_layer(self, layer: Any) -> Layer:
        attention, ffn = layer.attention, layer.ffn
        return Layer(
            module=layer,
            attention=view_attention(attention),
            query_key_value=(attention.q_lin, attention.k_lin, attention.v_lin),
            attention_branch=Branch(attention.out_lin, None, layer.sa_layer_norm),
            expansion=ffn.lin1,
            activation=activation_of(ffn.activation),
            feed_forward_branch=Branch(ffn.lin2, ffn.dropout, layer.output_layer_norm),
        )

    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        layers = masked_lm.vocab_transform, masked_lm.activation, masked_lm.vocab_layer_norm
        return nn.Sequential(*layers), masked_lm.vocab_projector.bias.data

    def classifier(self, config: Any) -> Classifier:
        return Classifier(activation="relu")

    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        return classifier.pre_classifier, classifier.classifier

    def first_token_readers(self, sentence_head: Any) -> tuple[nn.Module, ...]:
        return ()

    def default_positions(self, model: Any, given: Tensor) -> Tensor:
        return stored_positions(model.embeddings, given)
