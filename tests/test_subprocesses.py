import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from spanwise.utils.subprocesses import ChildProcess
from support.servers import wait_for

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
