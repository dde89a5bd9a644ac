"""Sets a head's output layer from vectors that stay as they are."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.kinds.head import Fit, Frozen
from minbert_fast.kinds.vector_head import OnVectors
from minbert_fast.model.heads import HEADS, Layers
from minbert_fast.model.linear_fit import fit_linear

_SOFTENING = 0.5


def whole_fit(spec: OnVectors, is_untrained: bool) -> Fit | None:
    """None for a user's own head, which may not end in its output layer."""

    def fit(head: Layers, frozen: Frozen) -> None:
        if is_untrained:
            _centre(head, frozen)
        fit_outputs(spec, head, frozen)

    return fit if HEADS[spec.head].forward is Layers.forward else None


@torch.no_grad()
def _centre(head: Layers, frozen: Frozen) -> None:
    """An encoder's vectors share a large offset, which would hold tanh at its limits."""
    if head.is_stock:
        head.get_parameter("hidden.0.bias").copy_(-frozen.vectors[0].mean(0))


@torch.no_grad()
def fit_outputs(
    spec: OnVectors, head: Layers, frozen: Frozen, free: Sequence[int] | None = None
) -> None:
    """Only the `free` outputs change, or by default all."""
    features, loss = head.last_features(*frozen.vectors), spec.build_loss()
    places = torch.tensor(range(loss.outputs) if free is None else free)
    present = F.linear(features, head.output.weight.data, head.output.bias.data)
    targets = torch.from_numpy(frozen.targets).float()
    weights = 1.0 if frozen.weights is None else torch.from_numpy(frozen.weights)

    def losses(outputs: Tensor) -> Tensor:
        whole = outputs if free is None else present.index_copy(1, places, outputs)
        return weights * loss(whole, targets)

    is_unseen = None if frozen.is_unseen is None else torch.from_numpy(frozen.is_unseen)
    fitted = fit_linear(features, len(places), losses, is_unseen)
    head.output.weight[places], head.output.bias[places] = fitted


@torch.no_grad()
def softened(head: Layers, frozen: Frozen) -> dict[str, Tensor]:
    """An output layer whose logits lie nearer to their mean.

    A head that is sure of every training example leaves the encoder nothing to learn from them.
    """
    mean = head(*frozen.vectors).mean(0)
    bias = mean.lerp(head.output.bias, _SOFTENING)
    return {"output.weight": _SOFTENING * head.output.weight, "output.bias": bias}


@torch.no_grad()
def rescale(head: Layers, frozen: Frozen) -> None:
    """Lays the one output over the targets, by least squares."""
    inputs = F.pad(head(*frozen.vectors), (0, 1), value=1.0).double()
    targets = torch.from_numpy(frozen.targets).double()[:, None]
    scale, shift = torch.linalg.lstsq(inputs, targets, driver="gelsd").solution[:, 0].tolist()
    head.output.weight.mul_(scale)
    head.output.bias.mul_(scale).add_(shift)
