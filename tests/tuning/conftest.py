import pytest

import tiny
from spanwise.utils import memo
from support.isolation import InThisProcess


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The folder of this test's choices. Everywhere else the cache is off, so that no test meets the user's."""
    monkeypatch.setenv(memo.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "layouts"


@pytest.fixture
def model(tmp_path):
    return str(tiny.save(tmp_path / "models" / "a", tiny.tiny_model(num_hidden_layers=2)))


@pytest.fixture
def no_children(monkeypatch):
    monkeypatch.setenv("SPANWISE_FORK_SERVER", "off")
    for module in ("lookup", "tuner"):
        monkeypatch.setattr(f"spanwise.tuning.{module}.Isolation", InThisProcess)
