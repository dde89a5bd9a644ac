import pytest

from minbert_fast.families import FAMILIES
from tests.families.others import OTHERS


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("minbert_fast.report.page.write_page", lambda folder: None)


@pytest.fixture(params=[*FAMILIES, *OTHERS])
def family(request, monkeypatch):
    for name, other in OTHERS.items():
        monkeypatch.setitem(FAMILIES, name, other)
    return FAMILIES[request.param]
