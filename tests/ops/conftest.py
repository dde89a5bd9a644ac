import pytest
import torch

from tests.backends import TARGETS


@pytest.fixture(params=[target.param() for target in TARGETS])
def target(request, monkeypatch):
    """Each back end in turn. Fresh tensors start as NaN, so an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield request.param.force(monkeypatch)
    torch.use_deterministic_algorithms(False)
