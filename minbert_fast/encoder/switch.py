"""`accelerate` and `restore`: moves the encoders inside a model to the packed path, and back.

Each gets a subclass of its class with another `forward`, under the same name. Unlike a method set
on the instance, that follows a module into copies and replicas. Unlike a hook, it also runs when a
wrapper such as PEFT's calls `forward` itself.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, TypeVar

from torch import nn

from minbert_fast.encoder import family, padded
from minbert_fast.encoder.model import BertModel
from minbert_fast.errors import InputError, warn_fallback

Model = TypeVar("Model")

_ENCODER = "Model"
_SENTENCE_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_TOKEN_HEADS = ("ForTokenClassification", "ForMaskedLM", "ForPreTraining")
_KINDS = (_ENCODER, *_SENTENCE_HEADS, *_TOKEN_HEADS, "ForQuestionAnswering")
_KIND_OF = {prefix + kind: kind for prefix in family.FAMILIES.values() for kind in _KINDS}
_UNLABELLED = -100


def accelerate(model: Model, *, exact_padding: bool | None = None) -> Model:
    """Speeds up every BERT, RoBERTa and XLM-R in `model`, in place, and returns `model`.

    Hidden states at padded positions are zero, unless transformers' own code reads them.
    `exact_padding=True` computes them all, for code of yours that does.
    """
    found = list(_encoders(model))
    if not found:
        raise InputError(f"cannot accelerate {_describe(model)}: it holds no {family.NAMES}")
    for encoder, _ in found:
        if _overrides_forward(encoder) and not _is_packed(encoder):
            raise InputError(f"cannot accelerate {type(encoder).__name__}: it has its own forward")
    for encoder, holder in found:
        if not _is_packed(encoder):
            if "forward" in vars(encoder):
                warn_fallback(f"accelerate has no effect: {_describe(encoder)}.forward is wrapped")
            _switch(encoder)
        kind = _kind(holder)
        is_stock = bool(kind) and not _overrides_forward(holder)
        if is_stock and kind in _SENTENCE_HEADS + _TOKEN_HEADS:
            # A wrapper from before now would go on calling the stock method.
            is_stock = _is_switched(holder) or "forward" not in vars(holder)
            _switch(holder)
        if exact_padding is not None:
            encoder.exact_padding = exact_padding
        elif _may_read_padding(holder, is_stock):
            encoder.exact_padding = True
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns `model`."""
    for module in _root(model).modules():
        if _is_switched(module):
            module.__class__ = type(module).__bases__[0]
            vars(module).pop("exact_padding", None)
    return model


def _root(model: Any) -> nn.Module:
    root = model if isinstance(model, nn.Module) else getattr(model, "model", None)  # A pipeline.
    if not isinstance(root, nn.Module):
        raise InputError(f"expected a torch module or a pipeline; got a {type(model).__name__}")
    return root


def _encoders(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each with the module that holds it."""
    for holder in nn.ModuleList([_root(model)]).modules():
        yield from ((child, holder) for child in holder.children() if _kind(child) == _ENCODER)


def _describe(model: Any) -> str:
    names = [
        type(each).__name__ for each in _root(model).modules() if hasattr(each, "config_class")
    ]
    outer = type(model).__name__
    return outer if names[:1] in ([], [outer]) else f"{outer} ({names[0]})"


def _stock_class(kind: type) -> Any:
    """transformers' class that `kind` is or extends, if it is one that we know."""
    stock = (each for each in kind.__mro__[::-1] if each.__module__ in family.SOURCE_MODULES)
    return next((each for each in stock if each.__name__ in _KIND_OF), None)


def _kind(module: nn.Module) -> str | None:
    stock = _stock_class(type(module))
    return stock and _KIND_OF[stock.__name__]


def _is_switched(module: nn.Module) -> bool:
    return "_is_accelerated" in vars(type(module))


def _is_packed(encoder: nn.Module) -> bool:
    return _is_switched(encoder) or type(encoder).forward is BertModel.forward


def _overrides_forward(module: nn.Module) -> bool:
    kind = type(module)
    return not _is_switched(module) and kind.forward is not _stock_class(kind).forward


def _may_read_padding(holder: nn.Module, is_stock: bool) -> bool:
    """Whether it might, without telling the encoder. Users answer for classes of their own."""
    kind = _kind(holder)
    if kind is None:
        return type(holder).__module__.startswith("transformers.")
    return kind not in _SENTENCE_HEADS and not (is_stock and kind in _TOKEN_HEADS)


def _switch(module: nn.Module) -> None:
    if not _is_switched(module):
        original: Any = type(module)
        module.__class__ = _switched(original)


@cache
def _switched(original: Any) -> type:
    kind = _KIND_OF[_stock_class(original).__name__]
    if kind == _ENCODER:
        forward = padded.replacing(original.forward)
    else:
        forward = _telling_what_it_reads(original.forward, kind in _SENTENCE_HEADS)
    members = {
        "forward": forward,
        "__reduce_ex__": lambda self, _: (_blank, (original,), self.__getstate__()),
        "_is_accelerated": True,
        # transformers finds a class's source, and names it in saved files, by these.
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (original,), members)


def _blank(original: type) -> Any:
    """Pickles name this function, so it must keep its place."""
    return object.__new__(_switched(original))


def _telling_what_it_reads(
    stock_forward: Callable[..., Any], is_sentence_head: bool
) -> Callable[..., Any]:
    labels_at = list(inspect.signature(stock_forward).parameters).index("labels") - 1

    @wraps(stock_forward, assigned=("__name__", "__doc__"))
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        encoder = self.base_model
        if _is_packed(encoder):
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            if is_sentence_head:
                kwargs[padded.READS] = encoder.pooler or self.classifier
            elif labels is not None:
                kwargs[padded.READS] = labels != _UNLABELLED
        return stock_forward(self, *args, **kwargs)

    return forward
