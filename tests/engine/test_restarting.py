"""A server's worker that is restarted must find the files that the first one loaded."""

import pytest

import tiny
from encoders import save_embedder
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Fingerprint
from spanwise.llm_engine import LLMEngine


@pytest.mark.parametrize("save", [tiny.save, save_embedder])
def test_a_worker_tells_when_the_weights_were_replaced(tmp_path, save):
    def fingerprint():
        events = []
        LLMEngine(EngineConfig(str(tmp_path), LoadOptions(enforce_eager=True), is_serving=True), events.append).load()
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
