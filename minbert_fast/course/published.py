"""The dev scores of each report's best system."""

BEST_PUBLISHED = {
    "Pavel and Mendoza-Perez": {"sst": 0.385, "quora": 0.772, "sts": 0.660},
    "Wu": {"sst": 0.548, "quora": 0.894, "sts": 0.776},
}
