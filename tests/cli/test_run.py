import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import pipeline

import tiny
from compat import habits
from spanwise.autopatch.main import run_program
from tiny import spanwise_command

pytestmark = pytest.mark.slow
BROKEN = ("--simulate", "2xRTX4090", "--fault", "peer-zeros")
PLAIN = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map={device_map}, torch_dtype=torch.float16)
writer = pipeline("text-generation", model=model, tokenizer=AutoTokenizer.from_pretrained(sys.argv[1]))
print(ascii(writer("Hello", max_new_tokens=8, do_sample=False)[0]["generated_text"]))
"""
HAND_WRITTEN = {"model.embed_tokens": 0, "model.norm": 1, "lm_head": 1} | {
    f"model.layers.{i}": i // 4 for i in range(8)
}


@pytest.mark.transformers4
@pytest.mark.parametrize("device_map", ["auto", HAND_WRITTEN], ids=["auto", "without the rotary table"])
def test_a_plain_script_is_right_only_when_protected(llama_folder, tmp_path, device_map):
    (tmp_path / "plain.py").write_text(PLAIN.format(device_map=repr(device_map)))
    writer = pipeline("text-generation", tiny.tiny_model().half(), tokenizer=tiny.byte_tokenizer(), device="cpu")
    expected = ascii(writer("Hello", max_new_tokens=8, do_sample=False)[0]["generated_text"]) + "\n"
    if device_map == "auto":  # once shows that the links are broken
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
        stock = spanwise_command("run", "--unprotected", *BROKEN, tmp_path / "plain.py", llama_folder, env=offline)
        assert stock.stdout not in ("", expected), stock.stderr
    assert spanwise_command("run", *BROKEN, tmp_path / "plain.py", llama_folder).stdout == expected


@pytest.mark.transformers4
def test_a_model_that_brings_its_own_code_and_is_moved_with_cuda(tmp_path, red_circle):
    (tmp_path / "ask.py").write_text(
        "import sys, torch, PIL.Image\n"
        "from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast\n"
        "model = AutoModelForCausalLM.from_pretrained('habits', trust_remote_code=True).eval().cuda()\n"
        "print(model.chat(PreTrainedTokenizerFast.from_pretrained('habits'), PIL.Image.open(sys.argv[1]), 'What?'))"
    )
    habits.save(tmp_path / "habits")
    stock = spanwise_command("run", "--simulate", "T4", "--unprotected", "ask.py", red_circle, cwd=tmp_path)
    assert stock.returncode == 1
    assert "xformers" in stock.stderr
    run = spanwise_command("run", "--simulate", "T4", "--with-flash-attn", "ask.py", red_circle, cwd=tmp_path)

    assert run.stdout == f"{habits.answer(tiny.byte_tokenizer().encode('Q: What? A:'), Image.open(red_circle))}\n"


def test_copies_and_ops_in_threads_and_child_processes(tmp_path):
    (tmp_path / "copies.py").write_text(
        "import concurrent.futures, subprocess, sys, torch\n"
        "copy = lambda: torch.ones(1, device='cuda:0').to('cuda:1').item()\n"
        "add = lambda: (torch.ones(1, device='cuda:0') + torch.ones(1, device='cuda:1')).item()\n"
        "copied, added = map(concurrent.futures.ThreadPoolExecutor().submit, (copy, add))\n"
        "print(copied.result(), 'raised' if added.exception() else added.result(), flush=True)\n"
        "sys.argv[1:] or subprocess.run([sys.executable, __file__, 'child'])"
    )
    assert spanwise_command("run", *BROKEN, "--unprotected", "copies.py", cwd=tmp_path).stdout == "0.0 raised\n" * 2
    assert spanwise_command("run", *BROKEN, "-m", "copies", cwd=tmp_path).stdout == "1.0 2.0\n" * 2


def test_an_option_of_the_engine_is_refused_before_the_program_starts(tmp_path):
    (tmp_path / "script.py").write_text("print('started')")
    refused = spanwise_command("run", "--kv-cache", "8bit", tmp_path / "script.py")
    assert (refused.returncode, refused.stdout, "works only in the engine" in refused.stderr) == (2, "", True)


def test_arguments_input_and_exit_status_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    (tmp_path / "my script.py").write_text("import sys; print(sys.argv[1:], input(), 'torch' in sys.modules); exit(7)")
    arguments = ["--gpus", "a b", "--", "--help", "$HOME"]
    run = spanwise_command(
        "run", tmp_path / "my script.py", *arguments, stdin="typed", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert (run.returncode, run.stdout) == (7, f"their own\ntheir own\n{arguments} typed False\n")
    assert spanwise_command("run", "pytest", "--version").stdout.startswith("pytest")
    missing = spanwise_command("run", "absent.py")
    assert (missing.returncode, "absent.py" in missing.stderr) == (2, True)


def test_a_request_to_stop_reaches_the_program():
    command = [sys.executable, "-m", "spanwise", "run", "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.terminate()
        assert run.wait(30) == 128 + signal.SIGTERM


def test_so_does_one_that_comes_as_the_program_starts(monkeypatch):
    def interrupted(*args, start=subprocess.Popen, **options):
        handlers[signal.SIGTERM](signal.SIGTERM, None)
        return start(*args, **options)

    handlers = {}
    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", handlers.__setitem__)
        patch.setattr(subprocess, "Popen", interrupted)
        assert run_program(["-c", "import signal; signal.pause()"], None) == 128 + signal.SIGTERM


def test_an_uncaught_exception_is_explained():
    run = spanwise_command("run", "-c", "raise RuntimeError('FlashAttention only supports Ampere GPUs or newer.')")
    assert run.returncode == 1
    assert run.stderr.index("Traceback") < run.stderr.index("spanwise: error[attention-unsupported]")
    assert "spanwise run" not in run.stderr
    assert "spanwise:" not in spanwise_command("run", "-c", "1 / 0").stderr


def test_another_python_borrows_the_host_route_or_is_refused(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python, ask = tmp_path / "bare/bin/python", "import os, torch; print(os.environ['NCCL_P2P_DISABLE'])"
    libraries = os.environ | {"PYTHONPATH": str(Path(torch.__file__).parents[1])}  # which has no editable Spanwise
    run = spanwise_command("run", python, "-c", f"{ask}; print(torch._C._gather.__module__)", env=libraries)
    assert run.stdout.split() == ["1", "spanwise.patches.native_copies"], run.stderr

    for gpus, status, said in ((1, 0, "warning[package-missing]"), (2, 1, "error[peer-copy]")):
        (tmp_path / "torch.py").write_text(f"class cuda: device_count = lambda: {gpus}")  # too old to be patched
        run = spanwise_command("run", python, "-B", "-c", ask, cwd=tmp_path)
        assert (run.returncode, run.stderr.count(said)) == (status, 1)


def test_a_link_test_under_run_uses_the_link():
    script = (
        "from spanwise.hardware.check_runner import CheckRunner\n"
        "print(CheckRunner().run('spanwise.hardware.link_check:check_link', 0, 1).status)"
    )
    assert spanwise_command("run", *BROKEN, "-c", script).stdout == "corrupt\n"
