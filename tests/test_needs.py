import pytest

from tests import needs


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_what_is_missing_skips_a_test_and_under_ci_fails_it(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    either = pytest.skip.Exception, pytest.fail.Exception
    with pytest.raises(either, match="needs no_such_package") as package:
        needs.package("no_such_package")
    with pytest.raises(either, match="a model does not") as download, needs.download("a model"):
        raise OSError
    assert package.type is download.type is outcome.Exception
