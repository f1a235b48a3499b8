"""`spanwise serve` beside `transformers serve`, on the CPU, with SmolLM2-135M-Instruct in float32.

python -m benchmarks.serving

Every answer has 48 tokens, and every question is new to the server. Prompts begin with the template's own system
prompt, which a server may reuse; in the "unshared" runs each has another. Each figure is the best of its rounds.
"""

import base64
import io
import itertools
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
from PIL import Image

from support.servers import is_healthy, serving, wait_for

MODEL, NEW_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48, 2
_numbers = itertools.count(1000)


@contextmanager
def peer(*flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    process = subprocess.Popen(
        [*command, "--device", "cpu", "--dtype", "float32", *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}"))
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        process.kill()
        process.wait()


def question(number):
    return {"role": "user", "content": f"{number}. Write a long story about a lighthouse keeper and the sea."}


def with_picture(message, number):
    Image.new("RGB", (256, 256), (number % 256, number // 256, 0)).save(file := io.BytesIO(), "PNG")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return message | {
        "content": [{"type": "image_url", "image_url": picture}, {"type": "text", "text": message["content"]}]
    }


def throughput(client, model, clients, shared=True, pictures=False):
    """New tokens a second, by the server's own count."""

    def ask(_):
        number = next(_numbers)
        messages = [] if shared else [{"role": "system", "content": f"{number}. You are a helpful assistant."}]
        messages.append(with_picture(question(number), number) if pictures else question(number))
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=NEW_TOKENS, temperature=0)
        assert reply.usage.completion_tokens == NEW_TOKENS
        return NEW_TOKENS

    def one_round():
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            return sum(threads.map(ask, range(clients))) / (time.perf_counter() - start)

    ask(None)
    return max(one_round() for _ in range(ROUNDS))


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


def throughputs(name, client, model):
    one, many, unshared = (throughput(client, model, *load) for load in ((1,), (16,), (16, False)))
    print(f"{name}: {one:.1f} tokens/s with 1 client, {many:.1f} with 16, {unshared:.1f} with 16 unshared", flush=True)
    return one, many, unshared


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with serving(MODEL, "--dtype", "float32") as server:
        ours = throughputs("spanwise serve", server.client, "model")
        (reused, length), (fresh, _) = follow_up(server.client)
    print(f"first token after {length} tokens: {reused:.2f} s reused, {fresh:.2f} s not: {fresh / reused:.1f} times")
    with peer("--continuous-batching") as client:
        theirs = throughputs("transformers serve --continuous-batching", client, MODEL)
    with peer() as client:
        plain = throughput(client, MODEL, 1)
    print(f"transformers serve: {plain:.1f} with 1 client")
    ratios = ours[0] / max(plain, theirs[0]), ours[1] / theirs[1], ours[2] / theirs[2]
    print("ratios: {:.2f} with 1 client, {:.2f} with 16, {:.2f} with 16 unshared".format(*ratios))


if __name__ == "__main__":
    main()
