import os
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch

import spanwise
from gpu import models, timing
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import describe_gpus
from spanwise.utils.scoped import scoped_environ

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def simulated(pytestconfig):
    return pytestconfig.getoption("simulate")


@pytest.fixture(scope="module", autouse=True)
def cards(simulated, pytestconfig):
    """The machine's GPUs, or those of `--simulate`. Child processes get the same, and can import these modules."""
    path = [*map(str, (ROOT / "src", ROOT / "tests")), *filter(None, [os.environ.get("PYTHONPATH")])]
    with (
        scoped_environ({"PYTHONPATH": os.pathsep.join(path)}),
        spanwise.simulate(simulated, pytestconfig.getoption("fault")) if simulated else nullcontext(),
    ):
        yield [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@pytest.fixture
def best_dtype(cards):
    return "bfloat16" if torch.cuda.get_device_capability(0) >= AMPERE else "float16"


@pytest.fixture(params=["bfloat16", "float16"])
def dtype(request, best_dtype):
    if request.param not in (best_dtype, "float16"):
        pytest.skip("the card has no bfloat16")
    return request.param


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of one of `models.FAMILIES`."""
    return cache(lambda family: models.save(tmp_path_factory.mktemp(family), **models.FAMILIES[family]))


@pytest.fixture
def remark(request):
    """Adds a few words to the check's line in the report."""
    return lambda text: request.node.user_properties.append(("remark", text))


@pytest.fixture
def against_roofline(request, cards, simulated):
    """Times `run()` on the first card, in a graph, and adds it to the report's table beside its roofline.

    `bytes_moved` and `flops` are the least that the job needs, whatever the kernel does. `dtype` is that of its
    products. No check fails for its speed. On simulated cards it runs all the same, but no time is kept.
    """

    def measure(title, run, bytes_moved, flops=0, dtype="float16", in_graph=True):
        gpu, seconds = describe_gpus()[0], timing.seconds_of(run, in_graph, bool(simulated))
        roofline = gpu.peaks.seconds(bytes_moved, flops, str(dtype).removeprefix("torch."), gpu.capability)
        request.node.user_properties.append(("timing", [title, roofline, None if simulated else seconds]))

    return measure
