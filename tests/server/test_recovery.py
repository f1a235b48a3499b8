import signal

import openai
import psutil
import pytest

import spanwise
import tiny
from support.servers import serving, wait_for
from support.tight import engine_plan

pytestmark = pytest.mark.slow
LETTER = tiny.byte_tokenizer().encode("a")[0]


def ask(server, count, **options):
    messages = [{"role": "user", "content": "Hi"}]
    return server.client.chat.completions.create(
        model="model", messages=messages, max_tokens=count, logit_bias={LETTER: 100}, **options
    )


def under_way(server, **options):
    stream = ask(server, 230, stream=True, **options)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.cold
def test_an_assert_a_kill_and_a_hang_fail_only_what_is_in_flight(llama_folder):
    with spanwise.simulate("T4"):
        room_for_one_answer = engine_plan(llama_folder).gpus[0].needed
    flags = ("--simulate", "T4", "--max-memory", room_for_one_answer, "--fault", "device-assert", "--hang-timeout", "6")
    with serving(llama_folder, *flags) as server:
        with pytest.raises(openai.InternalServerError, match="CUDA context was lost"):
            ask(server, 20)
        assert server.call("/health").status_code == 503 or server.metric("ready")  # it may be back already
        assert ask(server, 3).choices[0].message.content == "aaa"

        for harm, said in ((psutil.Process.kill, "ended with status -9"), (psutil.Process.suspend, "hung")):
            worker, in_flight = server.worker, under_way(server, n=16)  # one after another, so the harm can't be late
            waiting = ask(server, 230, stop="aaa", stream=True)  # which returns when the engine has accepted it
            harm(worker)
            with pytest.raises(openai.APIError, match=said):
                list(in_flight)
            assert list(waiting)[-1].choices[0].finish_reason == "stop"
            assert is_gone(worker)
        assert server.metric("worker_restarts") == 3

        worker = server.worker
        server.process.kill()
        wait_for(lambda: is_gone(worker), seconds=60)


def test_sigterm_drains(llama_folder):
    with serving(llama_folder, "--simulate", "T4") as server:
        stream, worker = under_way(server), server.worker
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0
        assert is_gone(worker)


@pytest.mark.parametrize(("flags", "status", "named"), [(["--host", "0.0.0.0"], 2, "--api-key"), ([], 1, "./absent")])
def test_it_refuses_to_start(flags, status, named):
    run = tiny.spanwise_command("serve", "./absent", "--port", "0", *flags)
    assert (run.returncode, named in run.stderr) == (status, True)
