import queue
import threading
from types import SimpleNamespace

import spanwise
import tiny
from spanwise.config import LoadOptions, SamplingParams
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Accepted, Failed
from spanwise.engine.request import Message, Request
from spanwise.engine_process import EngineProcess
from spanwise.frontend.input_processor import InputProcessor
from support.servers import wait_for

TEMPLATE = "{{ tools | tojson }}" + tiny.CHATML


def test_requests_that_only_compare_equal_get_their_own_prompts(tmp_path):
    tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=1), tiny.byte_tokenizer(TEMPLATE))
    schemas = [{"default": 1, "title": "a"}, {"default": True, "title": "a"}, {"title": "a", "default": True}]
    rows = [
        {"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
        for schema in schemas
    ]
    with spanwise.Engine(tmp_path, enforce_eager=True) as engine:

        def logprobs(rows):
            results = engine.generate(rows, max_tokens=1, temperature=0, logprobs=True)
            return [round(each["choices"][0]["logprobs"]["content"][0]["logprob"], 3) for each in results]

        together = logprobs(rows)
        assert together == [logprobs([row])[0] for row in rows]
    assert len(set(together)) == 3


def test_a_small_request_overtakes_a_large_one_which_can_still_be_cancelled(tmp_path, monkeypatch):
    tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=1), tiny.byte_tokenizer())
    received, sent, go_on = queue.SimpleQueue(), queue.SimpleQueue(), threading.Event()
    channel = SimpleNamespace(receive=received.get, send=lambda events: [*map(sent.put, events)])
    config = EngineConfig(str(tmp_path), LoadOptions(enforce_eager=True), is_serving=True)
    process = InputProcessor._process

    def held_if_large(self, request, context):
        assert not request.is_large or go_on.wait(60)
        return process(self, request, context)

    def accepted():
        while not isinstance((event := sent.get(timeout=60))[1], Accepted):
            assert not isinstance(event[1], Failed)
        return event[0]

    monkeypatch.setattr(InputProcessor, "_process", held_if_large)
    worker = EngineProcess(channel, config)
    worker._engine.load()
    worker._start_receiving()
    turns = (Message.of("user", "x" * 70_000), Message.of("assistant", "Yes"), Message.of("user", "Hi"))
    large, small = (Request(each, SamplingParams(4), drops_old_turns=True) for each in (turns, turns[2:]))
    for message in enumerate([large, small]):
        received.put(message)
    received.put((0, None))
    assert accepted() == 1
    received.put((2, large))
    received.put((3, small))
    assert accepted() == 3
    go_on.set()
    assert [accepted(), accepted()] == [0, 2]
    arrivals = worker._engine.core.scheduler._arrivals
    wait_for(lambda: len(arrivals) == 4)  # each is queued a moment after it is accepted
    small, other_small, cancelled, _ = sorted(arrivals, key=lambda sequence: sequence.id)
    assert [each.is_done for each in (small, other_small, cancelled)] == [False, False, True]
