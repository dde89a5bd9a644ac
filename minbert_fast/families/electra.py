"""ELECTRA (Clark et al., 2020): BERT with no pooler, whose tables may be narrower than it is."""

from typing import Any

from torch import Tensor, nn

from minbert_fast.families.bert import Bert
from minbert_fast.families.family import Classifier, Leaf, Maybe
from minbert_fast.families.views import Encoder


class Electra(Bert):
    title, model_type, prefix = "ELECTRA", "electra", "Electra"
    output_class = "BaseModelOutputWithPastAndCrossAttentions"
    # Its head for multiple choice can be set to read the last position, or all of them.
    sentence_heads = ("ForSequenceClassification",)

    def __init__(self) -> None:
        super().__init__()
        self.tree["ElectraModel"]["embeddings_project"] = Maybe(Leaf.LINEAR)

    def view(self, model: Any) -> Encoder:
        encoder, projection = super().view(model), getattr(model, "embeddings_project", None)
        if projection is None or type(projection) is nn.Identity:
            return encoder
        return encoder._replace(embeddings=encoder.embeddings._replace(projection=projection))

    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        return masked_lm.generator_predictions, masked_lm.generator_lm_head.bias.data

    def classifier(self, config: Any) -> Classifier:
        return Classifier(activation="gelu")

    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        return classifier.classifier.dense, classifier.classifier.out_proj
