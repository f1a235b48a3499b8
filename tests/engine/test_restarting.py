"""A server's worker that is restarted must find the files that the first one loaded."""

import pytest

import tiny
from encoders import save_embedder
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Fingerprint
from spanwise.llm_engine import LLMEngine
from spanwise.worker.pooling.core import PoolingCore


@pytest.mark.parametrize(
    ("core", "save", "task"), [(LLMEngine, tiny.save, "generate"), (PoolingCore, save_embedder, "embed")]
)
def test_a_worker_tells_when_the_weights_were_replaced(tmp_path, core, save, task):
    def fingerprint():
        events = []
        core(EngineConfig(str(tmp_path), LoadOptions(task=task, enforce_eager=True)), events.append).load()
        [found] = [each for each in events if isinstance(each, Fingerprint)]
        return found

    save(tmp_path)
    first = fingerprint()
    (tmp_path / "README.md").write_text("No answer depends on this.")
    assert fingerprint() == first
    weights = tmp_path / "model.safetensors"
    data = weights.read_bytes()
    weights.unlink()
    weights.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    assert fingerprint() != first
