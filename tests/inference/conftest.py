import pytest


@pytest.fixture(scope="session")
def model(tiny_bert, tmp_path_factory):
    from tests.inference.saved import save_untrained

    return save_untrained(tmp_path_factory.mktemp("run") / "model", tiny_bert)


@pytest.fixture(scope="session")
def predictor(model):
    from minbert_fast import Predictor

    return Predictor(model)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a few rows span several."""
    monkeypatch.setattr("minbert_fast.inference.overlap._CHUNK", 5)
    monkeypatch.setattr("minbert_fast.inference.search._VECTORS_PER_BLOCK", 4)
    monkeypatch.setattr("minbert_fast.model.neighbours._QUERIES_PER_BLOCK", 2)
