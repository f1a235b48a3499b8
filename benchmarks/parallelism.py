"""Two ranks of tensor parallelism, and two replicas, beside one process. Every process has one core.

    python -m benchmarks.parallelism [ranks] [replicas] [--folder DIR] [--turns N]

The model is a Llama of TinyLlama's shape, with 1.1 billion random weights in bfloat16. They are written to the folder,
unless they are there already. `ranks` times one answer's decoding, and `replicas` a full load with its prefills.

The ceiling is what two busy cores allow: two independent engines at once, each with the load of one, beside one alone.
All take turns, since a shared machine's speed drifts, and each figure is the median of its turns.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

import psutil

from spanwise.config import LoadOptions
from spanwise.diagnostics.bench.job import Size
from spanwise.distributed.launch import running_engine
from spanwise.engine.config import EngineConfig
from spanwise.tuning.trial import Users
from spanwise.utils.fork_server import fork_server

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}
CORES = sorted(os.sched_getaffinity(0))[:2]
ONE_ANSWER, OF_MANY = Size(16, 33), Size(8, 16)
USERS = 8  # for each process


def write_model(folder):
    from transformers import LlamaConfig

    from spanwise.diagnostics.bench.random_weights import write_random_weights
    from spanwise.diagnostics.bench.stand_ins import write_tokenizer
    from spanwise.runtime.loader import Loader

    LlamaConfig(**SHAPE, **HEADS, architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    write_tokenizer(SHAPE["vocab_size"], folder)
    write_random_weights(Loader.read(str(folder), LoadOptions()), "bfloat16", folder)


def workers():
    named = (
        each for each in psutil.Process().children(recursive=True) if each.name().startswith(("engine", "distrib"))
    )
    return {each for each in named if "replic" not in each.name() and each.status() != psutil.STATUS_ZOMBIE}


@contextmanager
def engines(folder, fork, *layouts):
    """For each layout, the users of an engine. The processes of them all are pinned to the two cores by turns."""
    with ExitStack() as stack:
        options = LoadOptions(dtype="bfloat16", requested_context=256, host_cache=0)
        configs = [EngineConfig.for_batching(str(folder), options.updated(**each), None) for each in layouts]
        clients = [stack.enter_context(running_engine(each, lambda note: None, fork)) for each in configs]
        for client in clients:
            client.wait_until_ready()
        processes = sorted(workers(), key=lambda each: each.pid)
        assert len(processes) == sum(each.options.shard_count * each.options.replica_count for each in configs)
        for number, process in enumerate(processes):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, [CORES[number % 2]])
        yield [Users(client, range(100, 4000)) for client in clients]


def decode_speed(users, count=1):
    [events] = users.ask(users.prompts([ONE_ANSWER] * count), ONE_ANSWER.new_tokens)
    return (ONE_ANSWER.new_tokens - 1) / events[-1].decode_seconds


def throughput(users, count=1):
    answer, start = users.prepare([OF_MANY] * USERS * count), time.perf_counter()
    answer()
    return count * USERS * OF_MANY.new_tokens / (time.perf_counter() - start)


def compare(title, speed, count, singles, both, turns):
    """`count` is how many times one engine's load `both` gets."""
    rows = []
    with ThreadPoolExecutor(2) as threads:
        for _ in range(2):  # a batch size gets its graph once it is common
            list(threads.map(speed, singles))
            speed(both, count)
        for number in range(turns):
            rows.append((speed(singles[number % 2]), speed(both, count), sum(threads.map(speed, singles))))
            print("  one {:.1f}, two {:.1f}, independent {:.1f}".format(*rows[-1]), flush=True)
    alone, together, independent = map(median, zip(*rows, strict=True))
    ratio, ceiling = (median(row[column] / row[0] for row in rows) for column in (1, 2))
    print(f"{title}: {together:.1f} tokens/s beside {alone:.1f}, ratio {ratio:.2f}", end="; ")
    print(f"two independent engines: {independent:.1f}, ceiling {ceiling:.2f}", flush=True)


COMPARISONS = {
    "ranks": ("two ranks, one answer", decode_speed, 1),
    "replicas": (f"two replicas, {USERS} users for each process", throughput, 2),
}
LAYOUTS = {"ranks": {"tensor_parallel": 2}, "replicas": {"replicas": 2}}  # in the order in which their processes start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="*", default=[*COMPARISONS])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, fork_server(["spanwise.distributed.worker"]) as fork:
        folder = arguments.folder or Path(scratch)
        if not (folder / "model.safetensors.index.json").exists():
            write_model(folder)
        names = [name for name in LAYOUTS if name in arguments.what]
        with engines(folder, fork, {}, {}, *map(LAYOUTS.get, names)) as (first, second, *others):
            for name, both in zip(names, others, strict=True):
                compare(*COMPARISONS[name], (first, second), both, arguments.turns)


if __name__ == "__main__":
    main()
