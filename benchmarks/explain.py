"""How long explaining a long log takes, at two sizes, beside reading it and searching for one pattern.

python -m benchmarks.explain
"""

import re
import tempfile
import time
from pathlib import Path

from spanwise.diagnostics.logs import explain

MEGABYTES = (10, 50)
FAULT = " RuntimeError: CUDA error: no kernel image is available for execution on the device "
SERVER = "INFO 01-01 10:00:00 metrics.py:341] Avg generation throughput: {n} tokens/s, GPU KV cache usage: 3%\n"
FILLERS = {
    "server log": SERVER,
    "one line": SERVER.replace("\n", " "),
    "colour codes": "\x1b[32mINFO\x1b[0m \x1b[1m{n}\x1b[0m\n",
    "near-matches": "expected all tensors {n} expected logits size of tensor a cuda out of flash attention one gpu\n",
    "repeated asserts": "Indexing.cu:1292: block: [{n},0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n",
    "matches only": "hang text {n} ",
    "one word": "a",
    "spaces": " " * 5000 + "expected",
}


def filled(filler, size):
    """A log with its one fault in the middle."""
    block = "".join(filler.format(n=n) for n in range(1_000_000 // len(filler)))
    half = (block * (size // len(block) + 1))[: size // 2]
    return half + FAULT + half


def timed(function, path):
    start = time.perf_counter()
    return function(path.read_bytes()), time.perf_counter() - start


def search(data):
    return re.findall(r"(?i)no kernel image", data.decode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for name, filler in FILLERS.items():
            cells = []
            for megabytes in MEGABYTES:
                path.write_text(filled(filler, megabytes * 1_000_000))
                findings, seconds = timed(explain, path)
                assert "arch-unsupported" in [finding.cause for finding in findings], name
                cells.append(f"{megabytes} MB: {seconds:.1f} s (search {timed(search, path)[1]:.1f} s)")
            print(f"{name:18}", *cells, sep="  ", flush=True)
