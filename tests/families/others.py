"""A family that the package does not ship. It shows that one class is enough for another."""

from minbert_fast.families.bert import view_attention
from minbert_fast.families.family import Leaf
from minbert_fast.families.roberta import Roberta
from minbert_fast.families.views import Branch, Layer, activation_of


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
            view_attention(attention),
            (attention.query, attention.key, attention.value),
            Branch(first.dense, first.dropout, layer.attention.LayerNorm),
            layer.intermediate.dense,
            activation_of(layer.intermediate.intermediate_act_fn),
            Branch(second.dense, second.dropout, layer.intermediate.LayerNorm),
            is_pre_norm=True,
        )


OTHERS = {PreNormRoberta.model_type: PreNormRoberta()}
