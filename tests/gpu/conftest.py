from contextlib import nullcontext

import pytest
import torch

from tests.gpu.pretend import Card


@pytest.fixture
def pretend():
    """Makes a pretend card."""
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off, as there is a GPU")
    return Card


@pytest.fixture(
    params=[
        pytest.param("pretend", marks=pytest.mark.slow),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def on_gpu(request):
    """A context in which there is a GPU. Every test that takes it runs on both kinds."""
    return (
        nullcontext if request.param == "real" else request.getfixturevalue("pretend")().installed
    )
