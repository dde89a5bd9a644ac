"""Chooses the probability from which the positive class is predicted."""

import numpy as np

_CANDIDATES = 200
_MOST_LOGIT = 30.0
_LEAST_PROBABILITY = 1e-12


def best_threshold(is_positive: np.ndarray, probabilities: np.ndarray, is_macro: bool) -> float:
    """For the positive class's F1, or for the mean of both classes'.

    With a few dev examples of a rare class, the plain best threshold hugs one of them. So each
    example counts by degrees, over a band that narrows as the examples grow in number.
    """
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) - np.log1p(-probabilities)
    logits = logits.clip(-_MOST_LOGIT, _MOST_LOGIT)
    if not positives or not negatives or not np.ptp(logits) > 0:
        return 0.5
    gap = abs(logits[is_positive].mean() - logits[~is_positive].mean())
    band = max(gap, logits.std()) / (4 * np.sqrt(min(positives, negatives)))

    def f1(threshold: float) -> float:
        said = (1 + np.tanh((logits - threshold) / (2 * band))) / 2
        own = 2 * said[is_positive].sum() / (said.sum() + positives)
        other = 2 * (1 - said[~is_positive]).sum() / ((1 - said).sum() + negatives)
        return (own + other) / 2 if is_macro else own

    best = max(np.linspace(logits.min(), logits.max(), _CANDIDATES), key=f1)
    return float(1 / (1 + np.exp(-best)))


def best_shared_threshold(is_positive: np.ndarray, probabilities: np.ndarray) -> float:
    """For the F1 of many labels together, where examples are plenty."""
    order = np.argsort(-probabilities, kind="stable")
    f1 = np.cumsum(is_positive[order]) / (np.arange(1, len(order) + 1) + is_positive.sum())
    if not is_positive.any() or not np.isfinite(probabilities).all():
        return 0.5
    last = int(f1.argmax())
    between = np.r_[probabilities[order], 0.0][last : last + 2].mean()
    return float(between.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
