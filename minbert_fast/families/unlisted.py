"""Any other encoder. The trainer calls its own `forward`, and knows only a config's usual keys."""

from typing import Any, NoReturn

from minbert_fast.families.family import Family

_USUAL_LENGTH, _USUAL_DROPOUT = 512, 0.1


class Unlisted(Family):
    def __init__(self, title: str) -> None:
        self.title = title

    def unsupported(self, config: Any) -> str:
        return f"the packed path does not compute {self.title}"

    def view(self, model: Any) -> NoReturn:
        raise NotImplementedError

    def word_predictor(self, masked_lm: Any) -> NoReturn:
        raise NotImplementedError

    def classifier(self, config: Any) -> None:
        return None

    def classifier_layers(self, classifier: Any) -> NoReturn:
        raise NotImplementedError

    def longest_sequence(self, config: Any) -> int:
        rows = getattr(config, "max_position_embeddings", None) or _USUAL_LENGTH
        # A table such as RoBERTa's, of 514 rows, keeps its first few for other uses.
        return rows - rows % 8

    def head_dropout(self, config: Any) -> float:
        return getattr(config, "hidden_dropout_prob", _USUAL_DROPOUT)

    def set_dropout(self, config: Any, rate: float) -> None:
        for key, value in config.to_dict().items():
            if ("dropout" in key or "pdrop" in key) and type(value) in (int, float):
                setattr(config, key, rate)
        config.hidden_dropout_prob = rate
