"""`generate()` runs in a thread that pauses after each token. However its answer ends, the thread and its cache go."""

import gc
import threading
import weakref

import pytest

import spanwise
import tiny
from spanwise.config import SamplingParams
from spanwise.engine.events import Failed
from spanwise.engine.request import Request
from spanwise.utils.resumable import Resumable
from spanwise.utils.scoped import patched
from spanwise.worker import sampler
from support.llm_engines import answers_to, started, without_batching

pytestmark = pytest.mark.transformers4
[A] = tiny.byte_tokenizer().encode("a", add_special_tokens=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tiny.tiny_model(num_hidden_layers=1))


@pytest.fixture(scope="module")
def engine(folder):
    with without_batching():
        return started(folder)


@pytest.fixture
def threads(monkeypatch):
    """Those that have sampled a token."""
    seen, start = set(), sampler.start_sampling
    monkeypatch.setattr(sampler, "start_sampling", lambda *args: seen.add(threading.current_thread()) or start(*args))
    return seen


def request(**fields):
    return Request("Hello there", SamplingParams(6, temperature=0, logprobs=0), **fields)


@pytest.mark.parametrize(("beams", "echo"), [(1, False), (3, False), (1, True)], ids=["decode", "beams", "scores"])
def test_a_cancelled_answer_stops_at_once_and_leaves_the_next_alone(engine, beams, echo):
    model, calls = engine.worker._model, []
    with patched(model.generation_config, num_beams=beams):
        [before] = answers_to(engine, [request(echo=echo)])
        with model.lm_head.register_forward_hook(lambda *_: calls.append(threading.current_thread())):
            cancel = engine.add_request(request(echo=echo), lambda event: None)
            for _ in range(2):
                engine.step()
            cancel()
            engine.step()
        assert [thread.is_alive() for thread in calls] == [False, False]
        assert (engine.busy, engine.worker.requests) == (False, {})
        [after] = answers_to(engine, [request(echo=echo)])
    assert (after.tokens, after.logprobs) == (before.tokens, before.logprobs)


def test_a_failure_frees_its_tensors_without_the_garbage_collector(engine):
    kept = []

    def fail(module, args):
        kept.append(weakref.ref(args[0]))
        raise ValueError("it broke")

    gc.disable()
    try:
        with engine.worker._model.lm_head.register_forward_pre_hook(fail):
            [failed] = answers_to(engine, [request()])
        assert (type(failed.ending), kept[0]()) == (Failed, None)
    finally:
        gc.enable()
    assert len(answers_to(engine, [request()])[0].tokens) == 6


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "collected"])
def test_an_answer_that_its_text_has_ended_does_not_outlive_the_engine(folder, threads, closes):
    with spanwise.simulate("T4") as rig:
        with without_batching():
            engine = spanwise.Engine(folder, gpus="all", context=64)
        [result] = engine.generate(["A"], logit_bias={A: 100}, stop="aa", max_tokens=9)
        assert result["finish_reason"] == "stop"
        if closes:
            engine.close()
        else:
            del engine
            gc.collect()  # which ends the thread
            gc.collect()
        assert ([thread.is_alive() for thread in threads], rig.live_memory) == ([False], {0: 0})


def test_it_goes_on_after_an_interrupt(folder, threads):
    def interrupted(self):
        resume(self)
        raise KeyboardInterrupt

    resume, settings = Resumable.resume, {"max_tokens": 4, "temperature": 0}
    with without_batching(), spanwise.Engine(folder, device_map="cpu", context=64) as engine:
        [before] = engine.generate(["A"], **settings)
        with patched(Resumable, resume=interrupted), pytest.raises(KeyboardInterrupt):
            engine.generate(["B", "C"], **settings)
        assert engine.generate(["A"], **settings)[0]["answer"] == before["answer"]
        assert [thread.is_alive() for thread in threads] == [False] * 3


def test_work_that_is_still_running_is_closed_at_its_next_pause():
    """As after Ctrl-C, which ends the wait for a token but not the work on it."""
    done, began = [], threading.Event()

    def work(pause):
        try:
            began.set()
            pause()
            done.append("resumed")
        finally:
            done.append("unwound")

    def interrupt(condition):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return wait_for(condition)

    run = Resumable(work)
    wait_for = run._turn.wait_for
    with patched(run._turn, wait_for=interrupt), pytest.raises(KeyboardInterrupt):
        run.resume()
    began.wait()
    run.close()
    assert done == ["unwound"]
