import pytest

from minbert_fast import extend
from minbert_fast.kinds.one_label.losses import LOSSES
from minbert_fast.model.heads import HEADS


class OwnLoss(extend.CrossEntropy):
    pass


class OwnHead(extend.Layers):
    pass


def test_a_name_that_was_always_built_in_is_refused():
    with pytest.raises(ValueError, match="ordinal is built in"):
        extend.register("ordinal")(OwnLoss)


@pytest.mark.parametrize(
    ("table", "name", "part"),
    [(LOSSES, "soft-cross-entropy", OwnLoss), (HEADS, "scaled-cosine", OwnHead)],
)
def test_a_name_that_a_release_left_free_can_still_be_taken(table, name, part, monkeypatch):
    monkeypatch.setitem(table, name, table[name])
    extend.register(name)(part)
    assert table[name] is part
