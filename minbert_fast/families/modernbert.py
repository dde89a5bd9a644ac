"""ModernBERT (Warner et al., 2024): pre-norm layers with no biases, rotary positions, a gated
feed-forward block, and in most layers a sliding window."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.families.family import Classifier, Family, Leaf, Maybe, Stack
from minbert_fast.families.views import (
    Attention,
    Branch,
    Embeddings,
    Encoder,
    Layer,
    Rotation,
    activation_of,
)

# Their frequencies do not depend on the batch.
_FIXED_ROTATIONS = ("default", "linear", "yarn", "llama3")
_HEAD_EPS = 1e-5  # That of the activation gelu-norm.


class ModernBert(Family):
    title, model_type, prefix = "ModernBERT", "modernbert", "ModernBert"
    inputs = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")
    has_biases = False
    activation_key = "hidden_activation"
    dropout_keys = ("mlp_dropout", "embedding_dropout", "attention_dropout")
    head_dropout_key = "classifier_dropout"
    token_head_activation = "gelu-norm"

    def __init__(self) -> None:
        self.tree = {
            "ModernBertModel": {
                "embeddings": "ModernBertEmbeddings",
                "layers": Stack("ModernBertEncoderLayer"),
                "final_norm": Leaf.NORM,
                "rotary_emb": "ModernBertRotaryEmbedding",
            },
            "ModernBertEmbeddings": {
                "tok_embeddings": Leaf.TABLE,
                "norm": Leaf.NORM,
                "drop": Leaf.DROPOUT,
            },
            "ModernBertRotaryEmbedding": {},
            "ModernBertEncoderLayer": {
                "attn_norm": Maybe(Leaf.NORM),
                "attn": "ModernBertAttention",
                "mlp_norm": Leaf.NORM,
                "mlp": "ModernBertMLP",
            },
            "ModernBertAttention": {
                **dict.fromkeys(("Wqkv", "Wo"), Leaf.LINEAR),
                "out_drop": Maybe(Leaf.DROPOUT),
            },
            "ModernBertMLP": {
                **dict.fromkeys(("Wi", "Wo"), Leaf.LINEAR),
                "act": Leaf.ACTIVATION,
                "drop": Leaf.DROPOUT,
            },
        }

    def view(self, model: Any) -> Encoder:
        own, rotary, window = model.embeddings, model.rotary_emb, model.config.sliding_window
        rotations = {
            kind: Rotation(
                getattr(rotary, f"{kind}_inv_freq"), getattr(rotary, f"{kind}_attention_scaling")
            )
            for kind in rotary.layer_types
        }
        return Encoder(
            model,
            Embeddings(own.tok_embeddings, None, None, own.norm, own.drop),
            tuple(self.view_layer(layer, window) for layer in model.layers),
            final_norm=model.final_norm,
            rotations=rotations,
        )

    def view_layer(self, layer: Any, window: int) -> Layer:
        attention, mlp, kind = layer.attn, layer.mlp, layer.attention_type
        return Layer(
            module=layer,
            attention=Attention(
                attention,
                attention.head_dim,
                rate=attention.attention_dropout if attention.training else 0.0,
                window=window if kind == "sliding_attention" else None,
                rotation=kind,
            ),
            query_key_value=(attention.Wqkv,),
            attention_branch=Branch(
                attention.Wo, _used(attention.out_drop), _used(layer.attn_norm)
            ),
            expansion=mlp.Wi,
            activation=activation_of(mlp.act),
            feed_forward_branch=Branch(mlp.Wo, None, layer.mlp_norm),
            is_pre_norm=True,
            gate_dropout=mlp.drop,
        )

    def unsupported(self, config: Any) -> str | None:
        for kind in set(config.layer_types):
            if (name := config.rope_parameters[kind]["rope_type"]) not in _FIXED_ROTATIONS:
                return f"its rope_type is {name}"
        return super().unsupported(config)

    def unrecognised(self, model: Any) -> str | None:
        rotate = sys.modules[self.source].apply_rotary_pos_emb
        home = getattr(rotate, "__globals__", {}).get("__name__", type(rotate).__module__)
        return None if home.startswith("transformers.") else "apply_rotary_pos_emb is patched"

    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        return masked_lm.head, _bias_of(masked_lm.decoder)

    def classifier(self, config: Any) -> Classifier | None:
        if config.classifier_activation != "gelu" or config.norm_eps != _HEAD_EPS:
            return None
        return Classifier(config.classifier_pooling, "gelu-norm")

    def set_classifier(self, config: Any, pooling: str) -> None:
        config.classifier_bias, config.classifier_activation = True, "gelu"
        if pooling in ("cls", "mean"):
            config.classifier_pooling = pooling

    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        return classifier.head.dense, classifier.classifier

    def classifier_weights(self, classifier: Any) -> list[Tensor]:
        """The output layer takes on the weight and the bias of the LayerNorm before it."""
        (hidden, output), norm = self.classifier_layers(classifier), classifier.head.norm
        return [
            hidden.weight,
            _bias_of(hidden),
            output.weight * norm.weight,
            output(_bias_of(norm)),
        ]

    def first_token_readers(self, sentence_head: Any) -> tuple[nn.Module, ...] | None:
        # The head for multiple choice takes the first token that is not padding.
        is_classifier = hasattr(sentence_head, "num_labels")
        return () if is_classifier and sentence_head.config.classifier_pooling == "cls" else None


def _used(module: Any) -> Any:
    return None if type(module) is nn.Identity else module


def _bias_of(module: Any) -> Tensor:
    return torch.zeros(len(module.weight)) if module.bias is None else module.bias.data
