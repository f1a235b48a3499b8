"""The fork server's own process: it does the imports once, and forks a child for each request.

A child is only as sound as the process that it is a copy of. So this one runs no model, has one thread, and doesn't
initialize CUDA, which can't be used after a fork. If a library's import breaks those rules, it starts again without
the imports, and each child does its own.
"""

import ctypes
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from spanwise.findings import Finding, summary
from spanwise.utils.fork_server import ACCEPTED, FLAG, MESSAGE_SIZE
from spanwise.utils.scoped import scoped_environ
from spanwise.utils.subprocesses import ENTRY_POINT, die_with_parent
from spanwise.utils.terminal import show

_CUDA_ERROR_NOT_INITIALIZED = 3
_GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # that CUDA and ROCm open when they are initialized, and NVML doesn't
_PARALLEL_ELEMENTS = 2**20  # enough for PyTorch to divide an op among its threads
_PROBE_SECONDS = 5


def preload(modules: Sequence[str]) -> None:
    """Import these, or else replace this process with a fork server that imports nothing."""
    try:
        with scoped_environ({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):  # or `torch.cuda.is_available` initializes CUDA
            for name in modules:
                importlib.import_module(name)
        obstacle = _obstacle_to_forking() if modules else None
    except Exception as error:  # each child will report it
        obstacle = f"failed ({summary(error)})"
    if obstacle:
        message = f"importing the libraries {obstacle}, so each model's process imports them again, and starts later."
        show(Finding("fast-path", message, severity="note"))
        os.execv(sys.executable, [*ENTRY_POINT, FLAG])
    gc.freeze()  # a child's collections would write to every object, and so copy the memory that it shares


def fork_on_request() -> str:
    """Returns only in a child, with the name of the function that it is to run."""
    function = _Children().serve()
    with suppress(OSError):  # for ps and top, since all the children have the fork server's command line
        Path("/proc/self/comm").write_text(function.removeprefix("spanwise.").partition(":")[0])
    if torch := sys.modules.get("torch"):  # or every worker would sample the same answers
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    return function


class _Children:
    def __init__(self) -> None:
        self._requests = socket.socket(fileno=os.dup(0))
        self._woken, self._waker = socket.socketpair()
        self._controls: dict[int, socket.socket] = {}  # by pid, until the child is reaped
        self._selector = selectors.PollSelector()  # an epoll instance would be shared with the children

    def serve(self) -> str:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for source in (self._requests, self._woken):
            self._selector.register(source, selectors.EVENT_READ)
        while True:
            key, _ = self._selector.select()[0]
            if key.fileobj is self._woken:
                self._reap()
            elif key.fileobj is not self._requests:
                self._selector.unregister(key.fileobj)
                os.kill(key.data, signal.SIGKILL)
            elif function := self._fork():
                return function

    def _fork(self) -> str | None:
        function, descriptors, *_ = socket.recv_fds(self._requests, MESSAGE_SIZE, 3)
        if not function:
            os._exit(0)
        stdin, stdout, control = *descriptors[:2], socket.socket(fileno=descriptors[2])
        sys.stdout.flush()
        try:
            control.send(ACCEPTED)
            pid = os.fork()
        except OSError:  # it has been stopped already, or the host has no room for it
            control.close()
            pid = None
        if pid == 0:
            die_with_parent()
            os.dup2(stdin, 0)
            os.dup2(stdout, 1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            for each in (control, self._requests, self._woken, self._waker, *self._controls.values()):
                each.close()
        elif pid:
            self._controls[pid] = control
            self._selector.register(control, selectors.EVENT_READ, pid)
        os.close(stdin)
        os.close(stdout)
        return function.decode() if pid == 0 else None

    def _reap(self) -> None:
        self._woken.recv(MESSAGE_SIZE)
        for pid in list(self._controls):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self._controls.pop(pid) as control:
                    with suppress(KeyError):
                        self._selector.unregister(control)
                    with suppress(OSError):
                        control.send(b"%d" % os.waitstatus_to_exitcode(status))


def _obstacle_to_forking() -> str | None:
    """What the imports have done that a child couldn't live with."""
    if _has_initialized_a_gpu():
        return "initialized CUDA"
    if others := [thread.name for thread in threading.enumerate() if thread is not threading.current_thread()]:
        return f"started a thread ({others[0]})"  # a child wouldn't have it, but would have the locks that it holds
    return None if _child_can_use_threads() else "started OpenMP's threads"


def _has_initialized_a_gpu() -> bool:
    with suppress(OSError):  # nothing has loaded the driver's library
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
            return True
    return any(os.path.realpath(link) in _GPU_FILES for link in Path("/proc/self/fd").glob("*"))


def _child_can_use_threads() -> bool:
    """GNU OpenMP hangs in a child if the parent has used its threads. It can't be asked, so a child tries."""
    if (torch := sys.modules.get("torch")) is None:
        return True
    if (pid := os.fork()) == 0:
        try:
            die_with_parent()
            signal.alarm(_PROBE_SECONDS)
            torch.ones(_PARALLEL_ELEMENTS)
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] == 0
