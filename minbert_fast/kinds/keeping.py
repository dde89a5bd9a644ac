"""A trained head that a new task goes on from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from minbert_fast.kinds.kind import Kind

if TYPE_CHECKING:
    from minbert_fast.kinds.head import Fit, HeadSpec

ANOTHER_KIND = "it is for another kind of task"
_NAMES_SHOWN = 8


class Unsuited(Exception):
    """Why a head cannot serve a task, as the end of a sentence."""


@dataclass(frozen=True)
class Kept:
    earlier: "HeadSpec"
    labels: Kind  # Of the head that goes on.
    sources: tuple[int | None, ...] = ()  # For each output, its place in the earlier head.
    remarks: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """Those that the head's weights depend on."""
        return self.earlier.shape_settings

    @property
    def threshold(self) -> float | None:
        return None

    def fit(self, spec: Any) -> "Fit | None":
        """For what the earlier head cannot give."""
        return None

    def state(self, earlier: Mapping[str, Tensor], spec: Any) -> dict[str, Tensor]:
        """The new head's weights. A new output starts like the mean of the earlier ones."""
        state = dict(earlier)
        for key in ("output.weight", "output.bias") if self.sources else ():
            rows = earlier[key]
            state[key] = torch.stack([rows.mean(0) if x is None else rows[x] for x in self.sources])
        return state


def listed(items: Sequence[str]) -> str:
    more = len(items) - _NAMES_SHOWN
    return ", ".join(items[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
