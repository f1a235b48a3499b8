"""`spanwise bench` on an 8B Llama with random weights. Its tables go into the report."""

import shutil
import tempfile

import pytest

from gpu.engines import fast_paths_of
from gpu.shapes import EIGHT_B, FOR_THE_SIMULATOR, write_config
from spanwise.hardware.gpus import describe_gpus
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.paged.op import runs_on
from spanwise.utils.units import GiB, MiB
from spanwise.utils.versions import installed
from tiny import spanwise_command

pytestmark = pytest.mark.gpu
LAYER, EMBEDDINGS = 416 * MiB, 2 * GiB  # in 16 bits
BESIDE_THE_WEIGHTS = 4 * GiB  # most of it for stock's batch of 64


@pytest.fixture
def folder(tmp_path, simulated, remark):
    if simulated:
        remark("a small shape, for the simulator")
        return write_config(tmp_path / "llama-small", **FOR_THE_SIMULATOR)
    rooms = {"card": describe_gpus()[0].free, "temporary folder": shutil.disk_usage(tempfile.gettempdir()).free}
    tightest = min(rooms, key=rooms.get)
    layers, whole = max((rooms[tightest] - BESIDE_THE_WEIGHTS - EMBEDDINGS) // LAYER, 1), EIGHT_B["num_hidden_layers"]
    if layers >= whole:
        return write_config(tmp_path / "llama-8b")
    remark(f"the {tightest} has room for only {layers} of the {whole} layers")
    return write_config(tmp_path / f"llama-8b-cut-to-{layers}-layers", num_hidden_layers=layers)


@pytest.mark.parametrize("weights", ["16bit", "4bit"])
def test_bench(cards, folder, weights, best_dtype, simulated, request):
    flags, fast_paths = ["--gpus=0", f"--dtype={best_dtype}"], {name for name, _ in fast_paths_of(cards[0])}
    flags += [] if simulated else ["--new-tokens=64"]  # stock may build a cuDNN plan for each token
    if weights == "4bit":  # without bitsandbytes, stock would only repeat its run in 16 bits
        flags += ["--quantize=4bit", *([] if installed("bitsandbytes") else ["--skip-stock"])]
        fast_paths |= {TritonProduct.name} if runs_on(cards[0]) else set()
    run = spanwise_command("bench", folder, "--markdown", *flags)
    request.node.user_properties.append(("section", run.stdout))
    assert run.returncode == 0, run.stderr + run.stdout
    [card] = (line for line in run.stdout.splitlines() if line.startswith("| cuda:0 |"))
    assert fast_paths <= set(card.strip("| ").rpartition("| ")[2].split(", "))
    assert "| agree |" in run.stdout
    assert "[fast-path]" not in run.stdout
    assert "FAILED" not in run.stdout
