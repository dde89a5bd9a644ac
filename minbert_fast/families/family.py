"""The models that share BERT's block, and what sets them apart."""

from typing import Any

# By `config.model_type`: what their classes' names begin with.
FAMILIES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
NAMES = "BERT, RoBERTa or XLM-R"
SOURCE_MODULES = frozenset(
    f"transformers.models.{name}.modeling_{name}"
    for name in (kind.replace("-", "_") for kind in FAMILIES)
)


def position_origin(config: Any) -> int | None:
    """RoBERTa counts positions on from its padding token's id, and does not count that token."""
    return config.pad_token_id if config.model_type.endswith("roberta") else None


def longest_sequence(config: Any) -> int:
    origin = position_origin(config)
    return config.max_position_embeddings - (0 if origin is None else origin + 1)
