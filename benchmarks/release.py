"""`spanwise serve` beside an earlier release of it, on the CPU in float32, with 16 clients.

    python -m benchmarks.release [COMMIT] [--only-smollm] [--turns N]

The workload is that of `benchmarks.serving`. The hybrid and the Qwen3-VL have about 100 million random weights, and
each question to the Qwen3-VL has a picture of its own. The servers take turns, and each figure is the best of its
rounds.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.serving import MODEL, NEW_TOKENS, cpu_seconds, throughput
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


def one_round(server, load):
    """Its tokens a second, and the server's milliseconds of CPU time for each token."""
    before = cpu_seconds(server)
    speed = throughput(server.client, "model", **load, rounds=1)
    return speed, 1000 * (cpu_seconds(server) - before) / (load["clients"] * NEW_TOKENS)


def compare(name, model, release, loads, turns):
    flags = model, "--dtype", "float32"
    with serving(*flags, env={"PYTHONPATH": str(release / "src")}) as before, serving(*flags) as now:
        for server in (before, now):
            one_round(server, next(iter(loads.values())) | {"clients": 1})
        for label, load in loads.items():
            rounds = np.array([[one_round(server, load) for server in (before, now)] for _ in range(turns)])
            (old, new), (old_cost, new_cost) = rounds[..., 0].max(0), rounds[..., 1].min(0)
            print(f"{name}, {label}: {old:.1f} tokens/s before, {new:.1f} now: {new / old:.2f} times", end=". ")
            print(f"CPU time for a token: {old_cost:.2f} ms before, {new_cost:.2f} now", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE)
    parser.add_argument("--only-smollm", action="store_true")
    parser.add_argument("--turns", type=int, default=4)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder, many = Path(name), {"clients": 16}
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"])
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        others = {} if arguments.only_smollm else {"qwen3_5": many, "qwen3_vl": many | {"pictures": True}}
        for model_type, load in others.items():
            model = random_vlms.save(folder / model_type, model_type, _TEXT, vision_width=256, vision_depth=4)
            weights = (model / "model.safetensors").stat().st_size / 4e6
            title = f"{model_type} ({weights:.0f} million weights)"
            compare(title, model, folder, {"16 clients": load}, arguments.turns)
        loads = {"1 client": {"clients": 1}, "16 clients": many, "16 unshared": many | {"shared": False}}
        compare("SmolLM2-135M", MODEL, folder, loads, arguments.turns)


if __name__ == "__main__":
    main()
