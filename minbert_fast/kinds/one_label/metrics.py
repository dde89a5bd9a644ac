"""The scores of classes and of numbers, as scikit-learn and SciPy define them."""

from functools import partial

import numpy as np

from minbert_fast.kinds.metrics import Metric, correlation, ratio_of_sums, side_by_side


def _macro_f1(pairs: np.ndarray) -> float:
    """Over the classes that are someone's label or prediction."""
    labels, predictions = pairs.T.astype(np.int64)
    mentions = np.bincount(np.concatenate([labels, predictions]))
    hits = np.bincount(labels[labels == predictions], minlength=len(mentions))
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]))


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 1. Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def _rank_correlation(pairs: np.ndarray) -> float:
    return correlation(np.column_stack([_ranks(column) for column in pairs.T]))


MACRO_F1 = Metric("macro_f1", side_by_side, _macro_f1, is_additive=False)
SPEARMAN = Metric("spearman", side_by_side, _rank_correlation, is_additive=False, worst=-1.0)


def of_two_classes(positive: int) -> tuple[Metric, ...]:
    def hits(labels: np.ndarray, predictions: np.ndarray, recall_weight: float) -> np.ndarray:
        is_so, is_said = labels == positive, predictions == positive
        counted = recall_weight * is_so + (1 - recall_weight) * is_said
        return np.column_stack([is_so & is_said, counted])

    def auc(pairs: np.ndarray) -> float:
        """The chance that a positive example outranks a negative one. 0.5 if either is lacking."""
        is_so = pairs[:, 0] == positive
        positives, negatives = int(is_so.sum()), int((~is_so).sum())
        if not positives or not negatives:
            return 0.5
        outranked = _ranks(pairs[:, 1])[is_so].sum() - positives * (positives + 1) / 2
        return float(outranked / (positives * negatives))

    weights = {"precision": 0.0, "recall": 1.0, "f1": 0.5}
    return (
        *(Metric(x, partial(hits, recall_weight=weights[x]), ratio_of_sums) for x in weights),
        Metric("auc", side_by_side, auc, is_additive=False, reads_confidences=True),
    )


def rmse(unit: float, span: float) -> Metric:
    """On the labels' own scale, where 1 in a target stands for `unit`."""

    def squares(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return np.column_stack([(unit * (labels - predictions)) ** 2, np.ones(len(labels))])

    return Metric("rmse", squares, lambda each: ratio_of_sums(each) ** 0.5, worst=span, best=0.0)
