import json
import os
import signal
import subprocess
import sys

import pytest

import tiny
from spanwise.simulator.config import FAULTS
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


def test_faults_do_not_change_the_answer():
    run = spanwise_command(*FRANCE, "--simulate", "2xRTX4090", "--gpus", "0,1", *(f"--fault={f}" for f in FAULTS))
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


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(tmp_path):
    command = [sys.executable, "-m", "spanwise", "chat", tiny.SMOLLM, "--temperature", "0", "--dtype", "float32"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, preexec_fn=heed_ctrl_c, **pipes) as chat:
        print("Write a very long story about a dragon.", file=chat.stdin, flush=True)
        opening = chat.stdout.read(10)
        chat.send_signal(signal.SIGINT)
        assert any("Stopped" in line for line in chat.stderr)
        chat.communicate("What is the capital of France?\n/save chat.json\n", timeout=300)
    _, story, _, capital = (message["text"] for message in json.loads((tmp_path / "chat.json").read_text())["messages"])
    assert chat.returncode == 0
    assert story.startswith(opening.strip())
    assert len(story) < 200
    assert "Paris" in capital
