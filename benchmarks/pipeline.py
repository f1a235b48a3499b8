"""Two stages on a core each, beside one stage on one core and transformers' own pipeline on the same two.

    python -m benchmarks.pipeline [speed|memory]

Speed: SmolLM2-135M-Instruct in float32, 64 clients, with the requests of serving.py. transformers is given all 64 as
one batch, with no HTTP. Memory: a random Llama of 3.2 GB, each worker's peak above that of the bare libraries.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

import numpy as np
import psutil
import torch
import transformers

from benchmarks.serving import MODEL, NEW_TOKENS, ROUNDS, question, throughput
from spanwise.engine.batch import CacheLocation, pages_for
from spanwise.worker.cache.access import AttentionMetadata
from support.engines import TinyEngine
from support.servers import serving

CLIENTS = 64
CORES = sorted(os.sched_getaffinity(0))[:2]


def pin(process, *cores):
    for thread in process.threads():
        os.sched_setaffinity(thread.id, cores)


def served(turns=3):
    """One stage and two, by turns, since a shared machine's speed drifts. Only the clients aren't pinned."""
    with serving(MODEL, "--dtype", "float32") as one, serving(MODEL, "--dtype", "float32", "--stages", 2) as two:
        for server in (one, two):
            pin(psutil.Process(server.process.pid), *CORES[: len(server.workers)])
            for worker, core in zip(server.workers, CORES, strict=False):
                pin(worker, core)
        rates = [[throughput(server.client, "model", CLIENTS) for server in (one, two)] for _ in range(turns)]
    print("by turn:", ", ".join(f"{first:.1f} and {second:.1f}" for first, second in rates))
    return np.median(rates, axis=0)


@torch.inference_mode()
def step_seconds(*batches, length=70):
    """Of one token for each of so many answers, halfway through, on one core."""
    runner, pages = (
        TinyEngine.load(MODEL, dtype="float32", gpus=None, contexts=16).batching.runner,
        pages_for(length + 1),
    )
    tables = [{None: list(range(row * pages, (row + 1) * pages))} for row in range(max(batches))]
    runner.forward(
        [[100] * length] * len(tables), AttentionMetadata(tuple(CacheLocation(0, each) for each in tables), length)
    )

    def once(batch):
        start = time.perf_counter()
        runner.forward(
            [[100]] * batch, AttentionMetadata(tuple(CacheLocation(length, each) for each in tables[:batch]), 1)
        )
        return time.perf_counter() - start

    return np.median([[once(batch) for batch in batches] for _ in range(9)], axis=0)


def as_peer():
    """One of transformers' two ranks."""
    from transformers.distributed import DistributedConfig

    pin(psutil.Process(), CORES[int(os.environ["RANK"])])
    settings = {"dtype": torch.float32, "distributed_config": DistributedConfig(pp_size=2)}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    has_template = [[question(1000 + number)] for number in range(CLIENTS)]
    inputs = tokenizer.apply_chat_template(has_template, add_generation_prompt=True, padding=True, return_tensors="pt")
    seconds = []
    for count in (2, *[NEW_TOKENS] * ROUNDS):
        start = time.perf_counter()
        model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        seconds.append(time.perf_counter() - start)
    if os.environ["RANK"] == "0":
        print(CLIENTS * NEW_TOKENS / min(seconds[1:]))


def speed():
    one, two = served()
    print(f"one stage: {one:.1f} tokens/s; two stages: {two:.1f}; ratio {two / one:.2f}", flush=True)
    full, half, quarter = step_seconds(CLIENTS, CLIENTS // 2, CLIENTS // 4)
    print(f"a step of 64, 32 and 16 answers: {1000 * full:.0f}, {1000 * half:.0f} and {1000 * quarter:.0f} ms")
    print(f"ceiling: {full / half:.2f} with 64 clients, {half / quarter:.2f} with 32", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    peer = float(subprocess.run([*torchrun, "-m", __spec__.name, "as_peer"], stdout=subprocess.PIPE, check=True).stdout)
    print(f"transformers' pipeline: {peer:.1f} tokens/s; ratio {two / peer:.2f}")


def peak(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def memory():
    imports = "import spanwise.engine_process; print(open('/proc/self/status').read())"
    bare = peak(subprocess.check_output([sys.executable, "-c", imports], text=True))
    print(f"the bare libraries: {bare:.0f} MiB")
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16, "num_key_value_heads": 4}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(MODEL, **sizes, num_attention_heads=32, head_dim=64)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        print(f"weights: {sum(file.stat().st_size for file in Path(folder).glob('*.safetensors')) / 1e9:.1f} GB")
        peaks = {}
        for stages in (1, 2):
            with serving(folder, "--stages", stages, env={"SPANWISE_FORK_SERVER": "off"}) as server:  # as `bare` is
                server.client.chat.completions.create(model="model", messages=[question(0)], max_tokens=8, n=4)
                peaks[stages] = [peak(Path(f"/proc/{each.pid}/status").read_text()) - bare for each in server.workers]
    print(f"one process: {peaks[1][0]:.0f} MiB")
    for rank, size in enumerate(peaks[2]):
        print(f"rank {rank}: {size:.0f} MiB, {size / peaks[1][0]:.0%}")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or ("speed", "memory"):
        {"speed": speed, "memory": memory, "as_peer": as_peer}[name]()
