"""Carries a trained head over to a new task, whose classes may differ."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from minbert_fast.data.spellings import number, quoted
from minbert_fast.kinds import fitting
from minbert_fast.kinds.head import Fit, Frozen
from minbert_fast.kinds.keeping import Kept, Unsuited, listed
from minbert_fast.kinds.kind import Task
from minbert_fast.kinds.one_label.classes import Classes
from minbert_fast.kinds.one_label.head import PooledHead
from minbert_fast.kinds.one_label.labels import Labels
from minbert_fast.kinds.one_label.score import Score
from minbert_fast.model.heads import HEADS, Layers


@dataclass(frozen=True, kw_only=True)
class KeptLabels(Kept):
    earlier: PooledHead
    labels: Labels
    loss: str
    has_unknown_scale: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"loss": self.loss}

    @property
    def threshold(self) -> float | None:
        """The earlier one, if it is still for the same class."""
        before = self.earlier.build_loss().labels
        is_same = len(self.sources) == 2 and self.sources[self.labels.positive] == before.positive
        return self.earlier.threshold if is_same else None

    def fit(self, spec: PooledHead) -> Fit | None:
        """For what the earlier head cannot give."""
        if self.has_unknown_scale:
            return fitting.rescale
        if None not in self.sources:
            return None

        def fit(head: Layers, frozen: Frozen) -> None:
            new = [place for place, source in enumerate(self.sources) if source is None]
            fitting.fit_outputs(spec, head, frozen, new)

        return fit

    def state(self, earlier: Mapping[str, Tensor], spec: PooledHead) -> dict[str, Tensor]:
        """The new head's weights, from the earlier head's."""
        if _is_unchanged(self) or not HEADS[spec.head].has_layers:
            return dict(earlier)
        # With the bias as its last column.
        layer = torch.column_stack([earlier["output.weight"], earlier["output.bias"]])
        before = self.earlier.build_loss()
        if self.labels.are_classes:
            by_class = before.class_logits(layer.T).T
            typical = by_class.mean(0)  # A new class starts with the mean logit.
            layer = torch.stack([typical if x is None else by_class[x] for x in self.sources])
            if spec.build_loss().outputs == 1:
                layer = layer[1:] - layer[:1]
        else:
            layer *= before.labels.unit / self.labels.unit
            layer[:, -1] += (before.labels.low - self.labels.low) / self.labels.unit
        return {**earlier, "output.weight": layer[:, :-1], "output.bias": layer[:, -1]}


def keep(
    earlier: PooledHead, task: Task, loss: str | None, is_stock: bool, may_widen: bool
) -> Kept:
    before, labels = earlier.task.kind, task.kind
    assert isinstance(before, Labels)
    if isinstance(before, Score) and isinstance(labels, Score):
        shared = min(before.high, labels.high) - max(before.low, labels.low)
        if not is_stock and 2 * shared < max(before.high - before.low, labels.high - labels.low):
            raise Unsuited(f"its scores run from {before.low:g} to {before.high:g}")
        kept = KeptLabels(
            earlier=earlier, labels=labels, loss=loss or earlier.loss, has_unknown_scale=is_stock
        )
    elif isinstance(before, Classes) and isinstance(labels, Classes):
        labels, sources, remarks = _matched(before, labels, is_stock, may_widen)
        is_alike = type(before) is type(labels) and before.classes == labels.classes
        goes_on_alike = is_alike and not is_stock
        loss = loss or (earlier.loss if goes_on_alike else labels.default_loss)
        kept = KeptLabels(
            earlier=earlier, labels=labels, sources=sources, remarks=remarks, loss=loss
        )
    else:
        raise Unsuited(f"it gives {before.summary}")
    if not _is_unchanged(kept) and not _can_convert(kept):
        raise Unsuited(f"its {earlier.head} head and {earlier.loss} loss do not carry over")
    return kept


def _is_unchanged(kept: KeptLabels) -> bool:
    before, labels = kept.earlier.build_loss().labels, kept.labels
    has_same_classes = kept.sources == tuple(range(before.classes))
    has_same_range = (before.low, before.high) == (labels.low, labels.high)
    return has_same_classes and has_same_range and kept.loss == kept.earlier.loss


def _can_convert(kept: KeptLabels) -> bool:
    earlier = kept.earlier
    if HEADS[earlier.head].forward is not Layers.forward:
        return not HEADS[earlier.head].has_layers and not kept.labels.are_classes
    later = replace(earlier, task=replace(earlier.task, kind=kept.labels), loss=kept.loss)
    return not kept.labels.are_classes or bool(
        earlier.probability_names and later.probability_names
    )


def _matched(
    before: Classes, labels: Classes, is_stock: bool, may_widen: bool
) -> tuple[Classes, tuple[int | None, ...], tuple[str, ...]]:
    """The classes of the head that goes on, their earlier places, and what the user should know."""
    sources = [before.parse(name) for name in labels.names]
    if is_stock and _go_by_number(before, labels, sources):
        pairs = [
            f"{quoted(new)} is its {quoted(old)}"
            for new, old in zip(labels.names, before.names, strict=True)
        ]
        return labels, tuple(range(labels.classes)), (listed(pairs),)
    shared = {source for source in sources if source is not None}
    # 0 and 1 among more numbers are a yes and a no, and not two of those classes.
    is_other_job = labels.classes == 2 < before.classes and _are_numbers(labels)
    if len(shared) < (1 if may_widen else 2) or is_other_job:
        raise Unsuited(f"its classes are {listed(list(map(quoted, before.names)))}")
    new = [quoted(name) for name, x in zip(labels.names, sources, strict=True) if x is None]
    lacking = [place for place in range(before.classes) if place not in shared]
    remarks = [f"it gains {listed(new)}"] if new else []
    if lacking:
        lost = listed([quoted(before.names[place]) for place in lacking])
        remarks.append(
            f"it still has {lost}, with no examples" if may_widen else f"it loses {lost}"
        )
    takes_its_order = before.has_order and not labels.has_order and not new
    if may_widen and (lacking or takes_its_order):
        names = dict(zip(labels.names, sources, strict=True))
        labels, sources = _widened(labels, names | {before.names[x]: x for x in lacking}, before)
    elif labels.classes == 2 and not is_stock and not labels.has_order and not new:
        labels = replace(labels, positive=sources.index(before.positive))
    return labels, tuple(sources), tuple(remarks)


def _go_by_number(before: Classes, labels: Classes, sources: list[int | None]) -> bool:
    """A stock classifier knows its classes by their numbers too, and may know no names."""
    if before.classes != labels.classes or any(source is not None for source in sources):
        return False
    is_nameless = all(re.fullmatch(r"LABEL_\d+", name) for name in before.names)
    are_places = labels.names == tuple(map(str, range(labels.classes)))
    return are_places or (is_nameless and labels.has_order)


def _widened(
    labels: Classes, sources: dict[str, int | None], before: Classes
) -> tuple[Classes, list[int | None]]:
    widened = replace(labels, names=tuple(sources), positive=1)
    if _are_numbers(widened):
        names, has_order = sorted(sources, key=lambda name: number(name) or 0), True
    else:  # The earlier classes keep their order.
        names = sorted(
            sources, key=lambda x: before.classes if sources[x] is None else sources[x] or 0
        )
        has_order = before.has_order and None not in sources.values()
    label_type = labels.label_type if labels.label_type == "str" or _are_numbers(widened) else ""
    widened = replace(widened, names=tuple(names), has_order=has_order, label_type=label_type)
    return widened, [sources[name] for name in names]


def _are_numbers(labels: Classes) -> bool:
    return None not in map(number, labels.names)
