from contextlib import closing

import pytest

import tiny
from spanwise.config import LoadOptions
from spanwise.engine.client import EngineClient
from spanwise.engine.config import EngineConfig


class Watched(EngineClient):
    def __setattr__(self, name, value):
        if name == "progress":
            vars(self).setdefault("history", []).append(value)
        super().__setattr__(name, value)


@pytest.mark.slow
@pytest.mark.transformers4
def test_the_progress_of_loading_rises(tmp_path):
    folder = tiny.save(tmp_path, max_shard_size="20KB")
    with closing(Watched(EngineConfig(str(folder), LoadOptions(device_map="cpu")), print)) as client:
        client.wait_until_ready()
        history = list(client.history)
    assert list(dict.fromkeys(each.step for each in history)) == ["starting", "planning", "loading", "checking"]
    shares = [each.loaded for each in history]
    assert shares == sorted(shares)
    assert len(set(shares)) > 10
