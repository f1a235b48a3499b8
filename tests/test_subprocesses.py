import operator
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from spanwise.utils.fork_server import fork_server
from spanwise.utils.subprocesses import ChildProcess
from support.servers import wait_for

pytestmark = pytest.mark.cold
PARENT = """
import time
from spanwise.utils.subprocesses import ChildProcess
print(ChildProcess("waiting:main").receive(), flush=True)
time.sleep(600)
"""


def waiting_module(folder, monkeypatch):
    (folder / "waiting.py").write_text("import os\ndef main(c):\n    c.send(os.getpid())\n    c.send(c.receive())\n")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def test_a_stopped_child_dies_with_a_killed_parent(tmp_path, monkeypatch):
    waiting_module(tmp_path, monkeypatch)
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        child.send_signal(signal.SIGSTOP)
        wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        parent.kill()
    wait_for(lambda: has_ended(child), seconds=30)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_outlives_the_thread_that_asked_for_it(tmp_path, monkeypatch):
    def start():
        child = ChildProcess("waiting:main")
        child.receive()
        return child

    waiting_module(tmp_path, monkeypatch)
    with ThreadPoolExecutor(1) as thread:
        child = thread.submit(start).result()
    child.send("still here")
    assert child.receive() == "still here"
    child.stop()


CHILDREN = """
import os, signal, threading

IMPORTER = os.getpid()

def describe(channel):
    channel.send((os.getpid(), IMPORTER, len(os.listdir("/proc/self/fd"))))
    end = channel.receive()
    os._exit(end) if end >= 0 else signal.raise_signal(-end)
"""
FORKING_PARENT = """
import time
from spanwise.utils.fork_server import fork_server
from spanwise.utils.subprocesses import ChildProcess
with fork_server(["children"]) as fork:
    print(*ChildProcess("children:describe", start=fork).receive()[:2], flush=True)
    time.sleep(600)
"""


@pytest.fixture
def children(tmp_path, monkeypatch):
    (path := tmp_path / "children.py").write_text(CHILDREN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return path


def forked(fork):
    child = ChildProcess("children:describe", start=fork)
    pid, importer, descriptors = child.receive(60)
    return child, psutil.Process(pid), psutil.Process(importer), descriptors


def test_forked_children_have_the_imports_and_their_own_exit_status(children):
    with fork_server(["children"]) as fork:
        started = [forked(fork) for _ in range(3)]
        assert len({(importer, descriptors) for _, _, importer, descriptors in started}) == 1
        assert {(process.parent(), process.name()) for _, process, _, _ in started} == {(started[0][2], "children")}
        for (child, *_), end in zip(started, (3, -signal.SIGTERM), strict=False):
            child.send(end)
            with pytest.raises(EOFError):
                child.receive(60)
            assert (child.stop(), child.stop()) == (end, end)
        child, process, importer, _ = started[2]
        process.suspend()
        assert (child.stop(), process.is_running()) == (-signal.SIGKILL, False)
    assert not importer.is_running()


def test_hundreds_of_forks_leave_nothing_behind(children):
    def held(importer):
        return importer.num_fds(), len(importer.children()), psutil.Process().num_fds(), threading.active_count()

    with fork_server(["children"]) as fork:
        first, _, importer, _ = forked(fork)
        before = held(importer)
        for number in range(200):
            (forked(fork)[0] if number % 2 else ChildProcess("children:describe", start=fork)).stop()
        wait_for(lambda: all(map(operator.le, held(importer), before)), seconds=30)
        assert first.stop() == -signal.SIGKILL


def test_a_child_that_is_stopped_during_the_imports_is_never_forked(children):
    gate = children.with_name("gate")
    children.write_text(f"{CHILDREN}\nimport time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    with fork_server(["children"]) as fork:
        assert ChildProcess("children:describe", start=fork).stop() == -signal.SIGKILL
        gate.touch()
        _, process, importer, _ = forked(fork)
        assert importer.children() == [process]


def test_a_fork_server_that_dies_is_replaced(children):
    with fork_server(["children"]) as fork:
        child, _, importer, _ = forked(fork)
        importer.kill()
        with pytest.raises(EOFError):
            child.receive(60)
        assert child.stop() == -signal.SIGKILL
        _, process, successor, _ = forked(fork)
        assert process.parent() == successor != importer


def test_a_fork_server_and_its_stopped_child_die_with_a_killed_parent(children):
    with subprocess.Popen([sys.executable, "-c", FORKING_PARENT], stdout=subprocess.PIPE) as parent:
        family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        family[0].suspend()
        parent.kill()
    assert len(family) == 2
    wait_for(lambda: all(map(has_ended, family)), seconds=30)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("threading.Thread(target=threading.Event().wait, name='idler', daemon=True).start()", "a thread (idler)"),
        ("import spanwise.child.forking as f; f._GPU_FILES = (__file__,); held = open(__file__)", "initialized CUDA"),
        ("assert 'PYTORCH_NVML_BASED_CUDA_CHECK' not in os.environ, 'broken'", "broken"),
    ],
)
def test_after_imports_that_forbid_a_fork_each_child_does_its_own(children, capfd, code, said):
    children.write_text(f"{CHILDREN}\n{code}")
    with fork_server(["children"]) as fork:
        _, process, importer, _ = forked(fork)
        assert process == importer
    assert said in capfd.readouterr().err


@pytest.mark.slow
def test_forked_children_draw_their_own_random_numbers_and_can_use_threads(children, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    draw = "def draw(channel): channel.send((IMPORTER, torch.rand(2**20).sum().item(), numpy.random.rand()))"
    children.write_text(f"{CHILDREN}\nimport numpy.random, torch\n{draw}")
    with fork_server(["children"]) as fork:
        first, second = (ChildProcess("children:draw", start=fork).receive(120) for _ in range(2))
    assert list(map(operator.eq, first, second)) == [True, False, False]
