"""Imports the libraries once, and runs Spanwise's entry point in a fork for each connection to its standard input."""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path

_MODULES = (
    "spanwise.engine_process",
    "spanwise.distributed.worker",
    "spanwise.server.planner_worker",
    "spanwise.simulator.session",
)


def main():
    entry_point = Path(sys.argv[1])
    sys.path[0] = str(entry_point.parent)
    sys.path.append(str(entry_point.parents[2]))
    from spanwise.utils.subprocesses import die_with_parent

    die_with_parent()
    with socket.socket(fileno=os.dup(0)) as listener:
        control, _ = listener.accept()
        _preload()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the supervisors
        while os.fork():
            control.close()
            control, _ = listener.accept()
    die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with control, control.makefile("rb") as lines:
        _, streams, *_ = socket.recv_fds(control, 1, 3)
        request = json.loads(lines.readline())
        if child := os.fork():
            for each in streams:
                os.close(each)
            _supervise(child, control)
    die_with_parent()
    _become(streams, *request)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _preload():
    gc.disable()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the entry point does before its imports
    for name in _MODULES:
        importlib.import_module(name)
    gc.freeze()


def _supervise(child, control):
    """Kill the child when its client says so or ends, send its exit status, and exit."""

    def kill():
        try:
            control.recv(1)
        finally:
            os.kill(child, signal.SIGKILL)

    try:
        threading.Thread(target=kill, daemon=True).start()
        control.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def _become(streams, arguments, environment, folder):
    """Take on all that a new process would have of its own."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    Path("/proc/self/comm").write_text(arguments[1].removeprefix("spanwise."))
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()


if __name__ == "__main__":
    main()
