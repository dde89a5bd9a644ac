import pytest


@pytest.fixture
def packed_calls(monkeypatch):
    """The number of real tokens in each call of our attention."""
    from minbert_fast import ops

    calls, attention = [], ops.attention

    def counted(qkv, *args, **kwargs):
        calls.append(len(qkv))
        return attention(qkv, *args, **kwargs)

    monkeypatch.setattr(ops, "attention", counted)
    return calls
