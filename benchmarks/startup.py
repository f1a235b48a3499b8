"""Seconds from a request for a stopped model to its answer of one token, with SmolLM2-135M-Instruct in float32.

    python -m benchmarks.startup [PATH_OF_LLAMA_SERVER] [--only cpu|simulated] [--swaps N]

One server swaps two copies of the model, with an empty cache folder. The parts are cut where its log has a new line.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path
from statistics import median

import transformers
from huggingface_hub import snapshot_download

import spanwise
from benchmarks.serving import MODEL, cpu_seconds, peer, question
from spanwise.config import LoadOptions
from spanwise.runtime.loader import Loader
from spanwise.utils.scoped import patched
from spanwise.worker import batching
from spanwise.worker.batching import start_batching
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.step_graphs import shapes_for
from support.servers import running

CARD, CONTEXT, TARGET = "RTX4090", 2048, 3
# Each part ends with this in the log.
PARTS = {"process": ": planning", "plan": ": loading its weights", "weights": ": checking", "checks": " is ready: "}
COLUMNS = ("unload", *PARTS, "answer", "total", "CPU time")


def ask(client, model):
    reply = client.chat.completions.create(model=model, messages=[question(1)], max_tokens=1, temperature=0)
    return reply.choices[0].message.content


def swap(server, client, leaving, coming):
    """The seconds of each part, and the answer."""
    offset, used, times = server.log.stat().st_size, cpu_seconds(server), [time.perf_counter()]
    if leaving:
        server.call(f"/api/models/{leaving}/stop", {}).raise_for_status()
    times.append(time.perf_counter())
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, client, coming)
        for line in PARTS.values():
            while f"{coming}{line}".encode() not in server.log.read_bytes()[offset:] and not answer.done():
                wait([answer], 0.005)
            times.append(time.perf_counter())
        words = answer.result()
    times.append(time.perf_counter())
    parts = [end - start for start, end in pairwise(times)]
    return dict(zip(COLUMNS, [*parts, sum(parts), cpu_seconds(server) - used], strict=True)), words


def measure(models, swaps, *flags):
    """Prints a table. Returns the median seconds of a model that has run before, but for reading its weights."""
    flags = "--models-dir", models, "--dtype", "float32", "--context", CONTEXT, *flags
    with tempfile.TemporaryDirectory() as cache, running(*flags, env={"SPANWISE_CACHE": cache}) as server:
        client = server.client
        runs = [swap(server, client, None, "a")]
        runs += [swap(server, client, "ab"[turn % 2], "ba"[turn % 2]) for turn in range(1 + swaps)]
    assert len({words for _, words in runs}) == 1, "their answers differ"
    first, cold, *warm = (seconds for seconds, _ in runs)
    rows = {"a new server's first": first, "never run": cold}
    rows["has run before"] = {column: median(each[column] for each in warm) for column in COLUMNS}
    print(" " * 22 + "".join(f"{column:>10}" for column in COLUMNS))
    for name, seconds in rows.items():
        print(f"{name:22}" + "".join(f"{seconds[column]:10.2f}" for column in COLUMNS), flush=True)
    return median(each["total"] - each["weights"] for each in warm)


def first_graph_seconds(folder):
    """Its capture and its proof, timed in this process, since the server's log doesn't tell it from other checks."""
    capture, seconds = batching.FastDecoding._check_graph, []

    def timed(*arguments):
        start, failure = time.perf_counter(), capture(*arguments)
        seconds.append(time.perf_counter() - start)
        return failure

    with (
        spanwise.simulate(CARD),
        patched(batching, shapes_for=lambda *arguments, **options: shapes_for(*arguments, **options)[:1]),
        patched(batching.FastDecoding, _check_graph=timed),
    ):
        loader = Loader.prepare(folder, LoadOptions.of(dtype="float32", context=CONTEXT))
        start_batching(loader.load(), {}, 1, RankGroup(loader.plan)).allocate()
    return seconds[0]


def llama_server_seconds(path, folder, starts):
    """From the start of its process, which is how llama-swap and its own router swap models."""
    from benchmarks.gguf_file import write_gguf

    def one_start():
        start = time.perf_counter()
        with peer(path, "--model", file, "--ctx-size", CONTEXT, "--threads", os.cpu_count()) as client:
            ask(client, "model")
            return time.perf_counter() - start

    write_gguf(MODEL, file := folder / "model.gguf")
    return median(one_start() for _ in range(starts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", nargs="?")
    parser.add_argument("--only", choices=("cpu", "simulated"))
    parser.add_argument("--swaps", type=int, default=5, help="to a model that has run before")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        models, files = Path(scratch, "models"), snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
        for name in "ab":
            shutil.copytree(files, models / name)
        if arguments.only != "simulated":
            print("On the CPU")
            print(f"without the weights: {measure(models, arguments.swaps):.2f} s, against a target of {TARGET}\n")
        if arguments.only != "cpu":
            print(f"On a simulated {CARD}, whose work the CPU does: no real GPU's figures")
            rest, graph = measure(models, arguments.swaps, "--simulate", CARD), first_graph_seconds(models / "a")
            print(f"without the weights and the first graph's {graph:.2f} s: {rest - graph:.2f} s, against {TARGET}\n")
        if arguments.llama_server:
            seconds = llama_server_seconds(arguments.llama_server, Path(scratch), arguments.swaps)
            print(f"llama-server on the CPU: {seconds:.2f} s in all")


if __name__ == "__main__":
    main()
