"""Each loss also says how many outputs it needs, and how to read a prediction from them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minbert_fast.kinds.one_label.labels import Labels

_NEIGHBOURS_SHARE = 0.1


@dataclass(frozen=True)
class Loss:
    labels: Labels
    ordinal_exponent: float = 1.5

    reads_a_score = False  # Otherwise the outputs are logits.
    needs_order = False  # Among the classes.

    @property
    def outputs(self) -> int:
        return 1

    def fits(self) -> bool:
        """Whether it can serve such labels."""
        return True

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """outputs: [examples, self.outputs]. targets: [examples]. Returns [examples]."""
        raise NotImplementedError

    def predict(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def class_logits(self, outputs: Tensor) -> Tensor:
        """One for each class, unless it reads a score. Linear in `outputs`, along the last axis."""
        return outputs


class CrossEntropy(Loss):
    @property
    def outputs(self) -> int:
        return self.labels.classes

    def fits(self) -> bool:
        return self.labels.are_classes

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets.long(), reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=1)


class SigmoidCrossEntropy(CrossEntropy):
    """The first report's literal form. Among five classes, no probability can pass 0.405."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().__call__(outputs.sigmoid(), targets)


class OrdinalLogLoss(CrossEntropy):
    """The sum over classes i of -log(1 - p_i) |i - target| ^ exponent."""

    needs_order = True

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        classes = torch.arange(outputs.shape[1], device=outputs.device)
        # 1 - p_i is the other classes' total, which stays finite in logs when p_i rounds to 1.
        others = outputs[:, None, :].masked_fill(classes[:, None] == classes, -torch.inf)
        log_rest = others.logsumexp(dim=2) - outputs.logsumexp(dim=1, keepdim=True)
        distances = (classes - targets[:, None]).abs()
        return -(log_rest * distances**self.ordinal_exponent).sum(dim=1)


class SoftCrossEntropy(CrossEntropy):
    """The label gives a tenth of its probability to each class next to it."""

    needs_order = True

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        classes = torch.arange(outputs.shape[1], device=outputs.device)
        distances = (classes - targets[:, None]).abs()
        given = _NEIGHBOURS_SHARE * (distances == 1).to(outputs.dtype)
        kept = (distances == 0) * (1 - given.sum(dim=1, keepdim=True))
        return F.cross_entropy(outputs, given + kept, reduction="none")


class BinaryCrossEntropy(Loss):
    def fits(self) -> bool:
        return self.labels.classes == 2

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs[:, 0], targets, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return (outputs[:, 0] > 0).long()

    def class_logits(self, outputs: Tensor) -> Tensor:
        return F.pad(outputs, (1, 0))


class SquaredError(Loss):
    reads_a_score = needs_order = True

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square()

    def predict(self, outputs: Tensor) -> Tensor:
        scores = outputs[:, 0]
        return scores.round().clamp(0, self.labels.top) if self.labels.are_classes else scores


LOSSES: dict[str, type[Loss]] = {
    "cross-entropy": CrossEntropy,
    "sigmoid-cross-entropy": SigmoidCrossEntropy,
    "soft-cross-entropy": SoftCrossEntropy,
    "ordinal": OrdinalLogLoss,
    "binary-cross-entropy": BinaryCrossEntropy,
    "squared-error": SquaredError,
}
