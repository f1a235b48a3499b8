"""`spanwise serve` beside an earlier release of it, on the CPU in float32, with 16 clients.

    python -m benchmarks.release [COMMIT]

The workload is that of `benchmarks.serving`. The hybrid and the Qwen3-VL have about 100 million random weights, and
each question to the Qwen3-VL has a picture of its own. The servers take turns, and each figure is the best of its
rounds.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.serving import MODEL, throughput
from support import random_vlms
from support.servers import serving

RELEASE = "919b184"
_TEXT = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "head_dim": 64,
    "num_attention_heads": 8,
}


def compare(name, model, release, loads, turns=1):
    flags = model, "--dtype", "float32"
    with serving(*flags, env={"PYTHONPATH": str(release / "src")}) as before, serving(*flags) as now:
        for label, load in loads.items():
            rounds = [[throughput(server.client, "model", **load) for server in (before, now)] for _ in range(turns)]
            old, new = map(max, zip(*rounds, strict=True))
            print(f"{name}, {label}: {old:.1f} tokens/s before, {new:.1f} now: {new / old:.2f} times", flush=True)


def main(commit=RELEASE):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder, many = Path(name), {"clients": 16}
        subprocess.run(
            ["tar", "x", "-C", folder], input=subprocess.check_output(["git", "archive", commit, "src"]), check=True
        )
        for model_type, load in (("qwen3_5", many), ("qwen3_vl", many | {"pictures": True})):
            model = random_vlms.save(folder / model_type, model_type, _TEXT, vision_width=256, vision_depth=4)
            weights = (model / "model.safetensors").stat().st_size / 4e6
            compare(f"{model_type} ({weights:.0f} million weights)", model, folder, {"16 clients": load})
        loads = {"1 client": {"clients": 1}, "16 clients": many, "16 unshared": many | {"shared": False}}
        compare("SmolLM2-135M", MODEL, folder, loads, turns=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
