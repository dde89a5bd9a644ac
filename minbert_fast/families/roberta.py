"""RoBERTa (Liu et al., 2019), which is BERT with other positions, and those that only rename it:
XLM-R (Conneau et al., 2020) and CamemBERT (Martin et al., 2020)."""

from typing import Any

import torch
from torch import Tensor, nn

from minbert_fast.families.bert import Bert


class Roberta(Bert):
    title, model_type, prefix = "RoBERTa", "roberta", "Roberta"
    config_aliases = None

    def position_origin(self, config: Any) -> int:
        return config.pad_token_id

    def default_positions(self, model: Any, given: Tensor) -> Tensor:
        origin = model.embeddings.padding_idx
        if given.dim() == 2:
            return model.embeddings.create_position_ids_from_input_ids(given, origin)
        return torch.arange(given.shape[1], device=given.device) + origin + 1

    def word_predictor(self, masked_lm: Any) -> tuple[nn.Module, Tensor]:
        head = masked_lm.lm_head
        return nn.Sequential(head.dense, nn.GELU(), head.layer_norm), head.bias.data

    def classifier_layers(self, classifier: Any) -> tuple[nn.Linear, nn.Linear]:
        return classifier.classifier.dense, classifier.classifier.out_proj


class XLMRoberta(Roberta):
    title, model_type, prefix = "XLM-R", "xlm-roberta", "XLMRoberta"


class Camembert(Roberta):
    title, model_type, prefix = "CamemBERT", "camembert", "Camembert"
