"""The encoders that the packed path computes. A new one is a `Family`, and a line in `FAMILIES`."""

from typing import Any

from minbert_fast.families.bert import Bert
from minbert_fast.families.distilbert import DistilBert
from minbert_fast.families.electra import Electra
from minbert_fast.families.family import Family
from minbert_fast.families.modernbert import ModernBert
from minbert_fast.families.mpnet import MPNet
from minbert_fast.families.roberta import Camembert, Roberta, XLMRoberta
from minbert_fast.families.unlisted import Unlisted
from minbert_fast.families.views import FAMILY, HOLDERS, INT8, Encoder

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        Bert(),
        Roberta(),
        XLMRoberta(),
        Camembert(),
        DistilBert(),
        Electra(),
        MPNet(),
        ModernBert(),
    )
}
RUNS_OWN_CODE = "_minbert_runs_own_code"  # An attribute of a config.


def titles() -> str:
    *others, last = (family.title for family in FAMILIES.values())
    return f"{', '.join(others)} or {last}"


def by_source(source: str) -> Family | None:
    """The family whose classes that module defines."""
    return next((family for family in FAMILIES.values() if family.source == source), None)


def of_class(model_class: type) -> Family:
    """A model's config cannot tell its family, as another model, such as DPR, may lend its own."""
    for base in model_class.__mro__:
        if family := by_source(base.__module__):
            return family
    raise TypeError(f"{model_class.__name__} is not a {titles()}")


def of_config(config: Any) -> Family:
    """Of the model that transformers' AutoModel builds from it."""
    if hasattr(config, RUNS_OWN_CODE):
        return Unlisted("a model that brings its own code")
    return FAMILIES.get(config.model_type) or Unlisted(config.model_type)


def view(model: Any) -> Encoder:
    family = getattr(model, FAMILY, None) or of_class(type(model))
    encoder = family.view(model)._replace(holders=getattr(model, HOLDERS, ()))
    if not getattr(model, INT8, False):
        return encoder
    return encoder._replace(layers=tuple(x._replace(is_int8=True) for x in encoder.layers))
