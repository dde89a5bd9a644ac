"""Families that the package does not ship. They show that one file is enough for another."""

from torch import nn

from minbert_fast.families.family import Family, Leaf, Stack
from minbert_fast.families.roberta import Roberta
from minbert_fast.families.views import Branch, Embeddings, Encoder, Layer


class DistilBert(Family):
    """Other names throughout, no token types and no pooler."""

    title, model_type, prefix = "DistilBERT", "distilbert", "DistilBert"
    inputs = ("input_ids", "attention_mask", "inputs_embeds", "position_ids")
    activation_key = "activation"
    dropout_keys, head_dropout_key = ("dropout", "attention_dropout"), "seq_classif_dropout"

    def __init__(self):
        def linear(*names):
            return dict.fromkeys(names, Leaf.LINEAR) | {"dropout": Leaf.DROPOUT}

        tables = dict.fromkeys(("word_embeddings", "position_embeddings"), Leaf.TABLE)
        norms = dict.fromkeys(("sa_layer_norm", "output_layer_norm"), Leaf.NORM)
        self.tree = {
            "DistilBertModel": {"embeddings": "Embeddings", "transformer": "Transformer"},
            "Embeddings": tables | {"LayerNorm": Leaf.NORM, "dropout": Leaf.DROPOUT},
            "Transformer": {"layer": Stack("TransformerBlock")},
            "TransformerBlock": {"attention": "DistilBertSelfAttention", "ffn": "FFN"} | norms,
            "DistilBertSelfAttention": linear("q_lin", "k_lin", "v_lin", "out_lin"),
            "FFN": linear("lin1", "lin2") | {"activation": Leaf.GELU},
        }
        self.helpers = {"FFN": "ff_chunk"}

    def view(self, model):
        own = model.embeddings
        embeddings = Embeddings(
            own.word_embeddings, own.position_embeddings, None, own.LayerNorm, own.dropout
        )
        return Encoder(model, embeddings, tuple(map(self.view_layer, model.transformer.layer)))

    def view_layer(self, layer):
        attention, ffn = layer.attention, layer.ffn
        return Layer(
            layer,
            attention,
            (attention.q_lin, attention.k_lin, attention.v_lin),
            Branch(attention.out_lin, None, layer.sa_layer_norm),
            ffn.lin1,
            Branch(ffn.lin2, ffn.dropout, layer.output_layer_norm),
        )

    def word_predictor(self, masked_lm):
        layers = masked_lm.vocab_transform, nn.GELU(), masked_lm.vocab_layer_norm
        return nn.Sequential(*layers), masked_lm.vocab_projector.bias.data


class PreNormRoberta(Roberta):
    title, model_type, prefix = "Pre-norm RoBERTa", "roberta-prelayernorm", "RobertaPreLayerNorm"

    def __init__(self):
        super().__init__()
        for part in ("SelfOutput", "Output"):
            del self.tree[self.prefix + part]["LayerNorm"]
        for part in ("Model", "Attention", "Intermediate"):
            self.tree[self.prefix + part]["LayerNorm"] = Leaf.NORM

    def view(self, model):
        return super().view(model)._replace(final_norm=model.LayerNorm)

    def view_layer(self, layer):
        attention, first, second = layer.attention.self, layer.attention.output, layer.output
        return Layer(
            layer,
            attention,
            (attention.query, attention.key, attention.value),
            Branch(first.dense, first.dropout, layer.attention.LayerNorm),
            layer.intermediate.dense,
            Branch(second.dense, second.dropout, layer.intermediate.LayerNorm),
            is_pre_norm=True,
        )


OTHERS = {family.model_type: family for family in (DistilBert(), PreNormRoberta())}
