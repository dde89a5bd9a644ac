"""`accelerate` and `restore`: moves the encoders inside a model to the packed path, and back.

Each gets a subclass of its class with another `forward`, under the same name. Unlike a method set
on the instance, that follows a module into copies and replicas. Unlike a hook, it also runs when a
wrapper such as PEFT's calls `forward` itself.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

from minbert_fast import families
from minbert_fast.encoder import graphs, padded, readers, structure
from minbert_fast.encoder.model import BertModel
from minbert_fast.encoder.promise import PROMISE, Promise
from minbert_fast.errors import InputError, warn_fallback
from minbert_fast.families.views import INT8
from minbert_fast.ops._linear import check_int8_runs

_UNLABELLED = -100


class _Role(Enum):
    ENCODER = auto()
    SENTENCE_HEAD = auto()
    TOKEN_HEAD = auto()
    SPAN_HEAD = auto()  # Its softmax runs over padded positions too.


_HEADS = (_Role.SENTENCE_HEAD, _Role.TOKEN_HEAD)


def accelerate[Model](
    model: Model,
    *,
    exact_padding: bool | None = None,
    precision: str | None = None,
    frozen: bool | None = None,
) -> Model:
    """Speeds up every encoder in `model` whose family we know, in place, and returns `model`.

    Hidden states at padded positions are computed wherever a module in `model` may read them, and
    are otherwise zero. `exact_padding=True` always computes them, and `False` never asks who reads.

    `precision="int8"` multiplies the encoders' linear layers in int8, on a CPU. Their weights stay
    as they are. `"auto"` goes back to floating point, in the model's dtype or autocast's.

    `frozen=True` says that the weights do not change behind torch's back, as through `.data`. For
    prediction on a CPU they are then packed once, which takes memory for a copy.
    """
    if precision not in (None, "auto", "int8"):
        raise InputError(
            f'precision is {precision!r}; expected "int8", or "auto" for floating point, which '
            "follows the model's dtype and torch.autocast"
        )
    root = _root(model)
    found = list(_encoders(root, [] if root is model else [model]))
    if not found:
        raise InputError(f"cannot accelerate {_describe(model)}: it holds no {families.titles()}")
    for encoder, _ in found:
        if _overrides_forward(encoder) and not is_packed(encoder):
            raise InputError(f"cannot accelerate {type(encoder).__name__}: it has its own forward")
        if precision == "int8":
            check_int8_runs(encoder.device)
    for encoder, holders in found:
        if not is_packed(encoder):
            if "forward" in vars(encoder):
                warn_fallback(f"accelerate has no effect: {_describe(encoder)}.forward is wrapped")
            _switch(encoder)
        if precision is not None:
            setattr(encoder, INT8, precision == "int8")
        if frozen is not None:
            setattr(encoder, PROMISE, Promise() if frozen else None)
        reader = _possible_reader(holders)
        if holders and _role(holders[-1]) in _HEADS and not _overrides_forward(holders[-1]):
            _switch(holders[-1])
        if exact_padding is not None:
            encoder.exact_padding = exact_padding
        elif reader is not None and not getattr(encoder, "exact_padding", False):
            encoder.exact_padding = True
            _say_who_reads(reader)
    return model


def restore[Model](model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns `model`."""
    for module in _root(model).modules():
        vars(module).pop(INT8, None)
        vars(module).pop(PROMISE, None)
        graphs.release(module)
        if _is_switched(module):
            module.__class__ = type(module).__bases__[0]
            vars(module).pop("exact_padding", None)
    return model


def _root(model: Any) -> nn.Module:
    root = model if isinstance(model, nn.Module) else getattr(model, "model", None)  # A pipeline.
    if not isinstance(root, nn.Module):
        raise InputError(f"expected a torch module or a pipeline; got a {type(model).__name__}")
    return root


def _encoders(module: nn.Module, holders: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each with all that holds it, from the outermost."""
    if _role(module) is _Role.ENCODER:
        yield module, holders
    for child in module.children():
        if not any(child is holder for holder in holders):
            yield from _encoders(child, [*holders, module])


def _describe(model: Any) -> str:
    names = [
        type(each).__name__ for each in _root(model).modules() if hasattr(each, "config_class")
    ]
    outer = type(model).__name__
    return outer if names[:1] in ([], [outer]) else f"{outer} ({names[0]})"


def _stock_role(kind: type) -> _Role | None:
    """Of one of transformers' own classes."""
    if (family := families.by_source(kind.__module__)) is None:
        return None
    roles = {"Model": _Role.ENCODER, "ForQuestionAnswering": _Role.SPAN_HEAD}
    roles |= dict.fromkeys(family.sentence_heads, _Role.SENTENCE_HEAD)
    roles |= dict.fromkeys(family.token_heads, _Role.TOKEN_HEAD)
    return roles.get(kind.__name__.removeprefix(family.prefix))


def _stock_class(kind: type) -> Any:
    """transformers' class that `kind` is or extends, if it is one that we know."""
    return next(filter(_stock_role, reversed(kind.__mro__)), None)


def _role(module: nn.Module) -> _Role | None:
    stock = _stock_class(type(module))
    return stock and _stock_role(stock)


def _is_switched(module: nn.Module) -> bool:
    return "_is_accelerated" in vars(type(module))


def is_packed(encoder: nn.Module) -> bool:
    return _is_switched(encoder) or type(encoder).forward is BertModel.forward


def _overrides_forward(module: nn.Module) -> bool:
    kind = type(module)
    return not _is_switched(module) and kind.forward is not _stock_class(kind).forward


def _possible_reader(holders: list[Any]) -> Any:
    """The first that is not known to ignore padded positions, or to tell the encoder of them."""
    masking = {id(step) for holder in holders for step in readers.masking_steps(holder)}
    for holder in holders:
        if not (id(holder) in masking or readers.only_hands_on(holder) or _will_tell(holder)):
            return holder
    return None


def _will_tell(holder: Any) -> bool:
    if _role(holder) not in _HEADS or _overrides_forward(holder):
        return False
    # A wrapper from before the switch goes on calling the stock method.
    return _is_switched(holder) or "forward" not in vars(holder)


def _say_who_reads(reader: Any) -> None:
    if _role(reader) is not _Role.SPAN_HEAD:  # It certainly does.
        logging.getLogger("minbert_fast").warning(
            f"minbert_fast: padded positions are computed too, which is slower, as "
            f"{type(reader).__name__} may read them; if it does not, pass exact_padding=False"
        )


def _switch(module: nn.Module) -> None:
    if not _is_switched(module):
        original: Any = type(module)
        module.__class__ = _switched(original)


@cache
def _switched(original: Any) -> type:
    role = _stock_role(_stock_class(original))
    if role is _Role.ENCODER:
        forward = padded.replacing(original)
    else:
        forward = _telling_what_it_reads(original, role is _Role.SENTENCE_HEAD)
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


def _telling_what_it_reads(original: Any, is_sentence_head: bool) -> Callable[..., Any]:
    family = families.of_class(original)
    parameters = list(inspect.signature(original.forward).parameters)
    labels_at = parameters.index("labels") - 1 if "labels" in parameters else len(parameters)

    @wraps(original.forward, assigned=("__name__", "__doc__"))
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        encoder, reads = self.base_model, None
        if is_packed(encoder) and not structure.stays_shipped(original):
            encoder.exact_padding = True
        elif is_packed(encoder):
            labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
            if is_sentence_head:
                reads = family.first_token_readers(self)
            elif labels is not None:
                reads = labels != _UNLABELLED
        if reads is None:
            return original.forward(self, *args, **kwargs)
        if family.heads_pass_keywords:
            return original.forward(self, *args, **kwargs, **{padded.READS: reads})
        if torch.compiler.is_compiling():  # It cannot trace a context variable.
            if not is_sentence_head:
                encoder.exact_padding = True
            return original.forward(self, *args, **kwargs)
        token = padded.reads_of_this_call.set(reads)
        try:
            return original.forward(self, *args, **kwargs)
        finally:
            padded.reads_of_this_call.reset(token)

    return forward
