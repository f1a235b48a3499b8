"""`spanwise serve` beside `transformers serve`, on the CPU, with SmolLM2-135M-Instruct in float32.

    python -m benchmarks.serving

Every answer has 48 tokens, and every question is new to the server. Prompts begin with the template's own system
prompt, which a server may reuse; in the "unshared" runs each has another. The servers take turns, and each
figure is the median of its turns.
"""

import base64
import io
import itertools
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import openai
import psutil
from PIL import Image

from support.servers import end, is_healthy, serving, wait_for

MODEL, NEW_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48, 2
TURNS, LOADS = 3, {"1 client": (1,), "16 clients": (16,), "16 unshared": (16, False)}
_numbers = itertools.count(1000)


@contextmanager
def peer(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: process.poll() is not None or is_healthy(f"http://127.0.0.1:{port}"))
        assert process.poll() is None, f"it has ended: {' '.join(command)}"
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        end(process)


def transformers_serve(*flags):
    return peer(
        Path(sys.executable).with_name("transformers"), "serve", MODEL, "--device", "cpu", "--dtype", "float32", *flags
    )


def cpu_seconds(server):
    process, total = psutil.Process(server.process.pid), 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])  # with its children that have ended
    return total


def question(number):
    return {"role": "user", "content": f"{number}. Write a long story about a lighthouse keeper and the sea."}


def with_picture(message, number):
    Image.new("RGB", (256, 256), (number % 256, number // 256, 0)).save(file := io.BytesIO(), "PNG")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return message | {
        "content": [{"type": "image_url", "image_url": picture}, {"type": "text", "text": message["content"]}]
    }


def throughput(client, model, clients, shared=True, pictures=False, rounds=ROUNDS, **further):
    """New tokens a second, by the server's own count. `further` has more fields for each request."""

    def ask(_):
        number = next(_numbers)
        messages = [] if shared else [{"role": "system", "content": f"{number}. You are a helpful assistant."}]
        messages.append(with_picture(question(number), number) if pictures else question(number))
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=NEW_TOKENS, temperature=0, extra_body=further
        )
        assert reply.usage.completion_tokens == NEW_TOKENS
        return NEW_TOKENS

    def one_round():
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            return sum(threads.map(ask, range(clients))) / (time.perf_counter() - start)

    if rounds > 1:
        ask(None)
    return max(one_round() for _ in range(rounds))


def first_token_seconds(client, messages):
    start = time.perf_counter()
    reply = client.chat.completions.create(model="model", messages=messages, max_tokens=1, temperature=0)
    return time.perf_counter() - start, reply.usage.prompt_tokens


def follow_up(client):
    """The same follow-up, to a conversation that the server has seen and to one that it hasn't."""

    def opening():
        return [
            {"role": "system", "content": f"{next(_numbers)}."},
            {"role": "user", "content": "The tide came in. " * 198},
        ]

    seen = opening()
    reply = client.chat.completions.create(model="model", messages=seen, max_tokens=8, temperature=0)
    rest = [
        {"role": "assistant", "content": reply.choices[0].message.content},
        {"role": "user", "content": "And then?"},
    ]
    return first_token_seconds(client, seen + rest), first_token_seconds(client, opening() + rest)


def first_words(client, model):
    reply = client.chat.completions.create(model=model, messages=[question(1)], max_tokens=12, temperature=0)
    return reply.choices[0].message.content


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ExitStack() as stack:
        ours = stack.enter_context(serving(MODEL, "--dtype", "float32")).client
        servers = {
            "spanwise serve": (ours, "model", LOADS),
            "transformers serve": (stack.enter_context(transformers_serve()), MODEL, ["1 client"]),
            "transformers serve --continuous-batching": (
                stack.enter_context(transformers_serve("--continuous-batching", "--cb-max-memory-percent", 0.1)),
                MODEL,
                LOADS,
            ),
        }
        assert len({first_words(client, model) for client, model, _ in servers.values()}) == 1, "their answers differ"
        speeds = defaultdict(list)
        for _, load, (name, (client, model, loads)) in itertools.product(range(TURNS), LOADS, servers.items()):
            if load in loads:
                speeds[load, name].append(throughput(client, model, *LOADS[load], rounds=1))
                print(f"{load}, {name}: {speeds[load, name][-1]:.1f}", file=sys.stderr)
        (reused, length), (fresh, _) = follow_up(ours)
    for (load, name), measured in speeds.items():
        ratio = median(speeds[load, "spanwise serve"]) / median(measured)
        spread = f"{min(measured):.1f} to {max(measured):.1f}"
        print(f"{load}, {name}: {median(measured):.1f} tokens/s ({spread}), ratio {ratio:.2f}")
    print(f"first token after {length} tokens: {reused:.2f} s reused, {fresh:.2f} s not: {fresh / reused:.1f} times")


if __name__ == "__main__":
    main()
