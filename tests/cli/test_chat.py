import fcntl
import json
import os
import signal
import subprocess
import sys
import termios

import pytest

import tiny
from spanwise.simulator.config import FAULTS
from support.servers import wait_for
from tiny import spanwise_command

pytestmark = pytest.mark.slow
FRANCE = ("chat", tiny.SMOLLM, "--temperature", "0", "--prompt", "What is the capital of France?")
PARIS = "The capital of France is Paris.\n"


def test_with_no_gpu_it_runs_on_the_cpu_and_says_so():
    run = spanwise_command(*FRANCE, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (run.returncode, run.stdout) == (0, PARIS)
    assert "running on the CPU" in run.stderr


@pytest.mark.gpu
def test_real_gpus_give_the_cpus_answer():
    assert spanwise_command(*FRANCE, "--gpus", "all").stdout == PARIS


def test_faults_do_not_change_the_answer(tmp_path):
    cache = os.environ | {"SPANWISE_CACHE": str(tmp_path)}  # so that each restart recalls what has passed
    faults = [f"--fault={fault}" for fault in FAULTS]
    run = spanwise_command(*FRANCE, "--simulate", "2xRTX4090", "--gpus", "0,1", *faults, env=cache)
    assert (run.returncode, run.stdout) == (0, PARIS)
    assert "Simulated" in run.stderr
    assert "warning[device-assert]" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["./no such folder"], "no such folder"), (["{}", "--simulate", "2xT4", "--gpus", "0,5"], "GPU 5")],
)
def test_a_refusal_is_short(llama_folder, arguments, named):
    run = spanwise_command("chat", *(argument.format(llama_folder) for argument in arguments), "--prompt", "Hi")
    assert (run.returncode, run.stdout) == (1, "")
    assert named in run.stderr
    assert len(run.stderr.splitlines()) <= 4


@pytest.mark.transformers4
def test_a_whole_chat_from_a_local_folder_with_no_network(llama_folder, tmp_path):
    lines = ["one", "two\\", "lines", "/regenerate", "!!save 'a chat.json'", "/reset", "/save empty.json", "/nonsense"]
    lines += ["/load a chat.json", "x" * 300, "//" + "y" * 50, "/save last.json", "/exit", "never read"]
    run = spanwise_command(
        *("chat", "--model-path", llama_folder, "--simulate", "2xT4", "--num-gpus", "2", "--max-gpu-memory", "1GiB"),
        *("--system", "Be brief.", "--max-new-tokens", "5", "--temperature", "0", "--context", "128"),
        stdin="\n".join(lines),
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )

    def asked(name):
        messages = json.loads((tmp_path / name).read_text())["messages"]
        return [message["text"] for message in messages if message["role"] != "assistant"]

    assert run.returncode == 0
    assert asked("a chat.json") == ["Be brief.", "one", "two\nlines"]
    assert asked("empty.json") == ["Be brief."]
    assert asked("last.json") == ["Be brief.", "one", "two\nlines", "/" + "y" * 50]
    for note in ("/nonsense", "error[context-overflow]", "note[context-overflow]"):
        assert note in run.stderr


def heed_ctrl_c():
    """A shell's background jobs ignore SIGINT, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def unread_bytes(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(tmp_path):
    command = [sys.executable, "-m", "spanwise", "chat", tiny.SMOLLM, "--temperature", "0", "--dtype", "float32"]
    reading, writing = os.pipe()
    size = fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1)  # one page
    os.write(writing, b" " * (size - 24))  # the story is held up after a few words, however late the signal is
    pipes = {"stdin": subprocess.PIPE, "stdout": writing, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen(command, cwd=tmp_path, text=True, preexec_fn=heed_ctrl_c, **pipes) as chat,
        os.fdopen(reading, "rb", buffering=0) as stdout,
    ):
        os.close(writing)
        print("Write a very long story about a dragon.", file=chat.stdin, flush=True)
        wait_for(lambda: unread_bytes(stdout) >= size - 14)
        chat.send_signal(signal.SIGINT)
        opening = stdout.read(size).decode()
        assert any("Stopped" in line for line in chat.stderr)
        print("What is the capital of France?\n/save chat.json\n/exit", file=chat.stdin, flush=True)
        stdout.read()
    _, story, _, capital = (message["text"] for message in json.loads((tmp_path / "chat.json").read_text())["messages"])
    assert chat.returncode == 0
    assert story.startswith(opening.strip())
    assert len(story) < 200
    assert "Paris" in capital
