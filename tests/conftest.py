import gc
import itertools
import os
import random
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["SPANWISE_CACHE"] = "off"  # for the processes that tests start, so that each does all its own checks
os.environ.setdefault("SPANWISE_KERNEL_CACHE", f"{tempfile.gettempdir()}/spanwise-test-kernels-{os.getuid()}")
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="spanwise-test-modules-")  # transformers doesn't lock it

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import spanwise
import tiny
from spanwise.patches.base import Patch
from support import preloaded

if find_spec("hypothesis"):  # the tests on GPUs do without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
    settings.load_profile("seeded")

_MISSING = re.compile(r"No module named '(?!spanwise|support|gpu)(\w+)'")
_PRELOADED = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--simulate", metavar="CARDS", help="rehearse the tests in tests/gpu on these simulated GPUs")
    parser.addoption("--fault", action="append", default=[], help="a fault of those GPUs")


def pytest_configure(config):
    if config.option.markexpr == "gpu":
        config.pluginmanager.register(_WithoutMissingPackages())
    stack = ExitStack()
    config.add_cleanup(stack.close)
    stack.callback(shutil.rmtree, os.environ["HF_MODULES_CACHE"], ignore_errors=True)
    if sys.platform == "linux" and not torch.cuda.device_count():  # a real driver may not survive a fork
        config.stash[_PRELOADED] = stack.enter_context(preloaded.server())
        preloaded.install()


class _WithoutMissingPackages:
    """Skips the files and folders that need one. A machine with GPUs may have little but PyTorch."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if report.failed and (found := _MISSING.search(report.longreprtext)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"Skipped: it needs {found[1]}")
        return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests stay in one process, so that its fixtures, imports and kernels are made only once."""
    from xdist.scheduler import LoadGroupScheduling

    class ByGroupOrFile(LoadGroupScheduling):
        def _split_scope(self, nodeid):
            return super()._split_scope(nodeid).partition("::")[0]

    return ByGroupOrFile(config, log) if config.option.dist == "loadgroup" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the imports make a million objects, and next to no garbage
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()  # or each later collection would go through all of those
        gc.enable()


def pytest_runtest_setup(item):
    is_rehearsal = item.config.getoption("simulate") and "cards" in item.fixturenames
    if item.get_closest_marker("gpu") and not (is_rehearsal or torch.cuda.is_available()):
        pytest.skip("no real GPU")
    os.environ.pop(preloaded.VARIABLE, None)
    if _PRELOADED in item.config.stash and not any(map(item.get_closest_marker, ("cold", "gpu"))):
        os.environ[preloaded.VARIABLE] = item.config.stash[_PRELOADED]
    _seed()  # for the fixtures that several tests share


def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)  # torch.manual_seed would queue a call for CUDA each time


@pytest.fixture(autouse=True)
def _seeded():
    """No test's random numbers depend on the tests before it."""
    _seed()


@pytest.fixture(autouse=True)
def _steady_machine(request, monkeypatch):
    """Neither the time that a step takes nor the host's free memory changes what an engine in this process does."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("spanwise.worker.speculation.speculator.perf_counter", itertools.count(1).__next__)
        monkeypatch.setattr("spanwise.worker.host_cache._LEFT_AVAILABLE", 0)


@pytest.fixture(autouse=True)
def _own_patches():
    """A model holds patches until it is collected, which may be in the middle of a later test."""
    with Patch.scope():
        yield


@dataclass
class Machine:
    devices: list[torch.device]
    tolerance: float  # simulated GPUs have the CPU's arithmetic; real ones round differently

    def assert_same(self, actual, expected):
        torch.testing.assert_close(actual, expected, check_device=False, rtol=self.tolerance, atol=self.tolerance)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    """Four simulated GPUs with broken links that nothing may use, and then whatever real GPUs there are."""
    if request.param == "real":
        yield Machine([torch.device("cuda", index) for index in range(torch.cuda.device_count())], tolerance=1e-3)
        return
    with spanwise.simulate("4xA40", faults=["peer-stale"]) as rig:
        yield Machine([torch.device("cuda", index) for index in range(4)], tolerance=0)
        assert rig.peer_copies == 0


@pytest.fixture
def same_4bit_kernel(monkeypatch):
    """On a CPU with AVX512-BF16, bitsandbytes repacks its weights for a kernel that rounds otherwise."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False, raising=False)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def red_circle(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "circle.png"
    picture = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(picture).ellipse((80, 40, 240, 200), fill="red")
    picture.save(path)
    return path
