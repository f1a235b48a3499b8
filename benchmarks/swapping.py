"""500 requests over four models on a simulated card that holds two: is any lost or wrong, and does anything leak?

python -m benchmarks.swapping
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import torch
import transformers

from support.servers import running, wait_for

MODELS, CLIENTS, ROUNDS, REQUESTS, NEW_TOKENS = "abcd", 6, 5, 100, 6
PROMPTS = [[100 + number, 200, 300 + number] for number in range(8)]
FLAGS = ("--simulate", "T4", "--context", "128", "--enforce-eager")


def save(folder, seed):
    """Returns what transformers answers to each prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    answers = model.generate(torch.tensor(PROMPTS), max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    return [tokenizer.decode(answer[-NEW_TOKENS:], skip_special_tokens=True) for answer in answers]


def ask(client, model, prompt, streams):
    body = {"model": model, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "stream": streams}
    reply = client.post("/v1/completions", json=body)
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["text"] for chunk in (map(json.loads, lines) if streams else [reply.json()]))


def soak(server, expected):
    process, most_loaded = psutil.Process(server.process.pid), 0

    def send(number):
        nonlocal most_loaded
        chance = random.Random(number)
        model, prompt = random.Random(number // 3).choice(MODELS), chance.randrange(len(PROMPTS))
        try:
            answer = ask(client, model, PROMPTS[prompt], streams=chance.random() < 0.5)
        except (httpx.HTTPError, KeyError):
            return "lost"
        most_loaded = max(most_loaded, len(client.get("/api/machine").json()["gpus"][0]["claims"]))
        return "right" if answer == expected[model][prompt] else "wrong"

    total, began = Counter(), time.monotonic()
    for start in range(0, ROUNDS * REQUESTS, REQUESTS):
        with httpx.Client(base_url=server.url, timeout=600) as client, ThreadPoolExecutor(CLIENTS) as threads:
            total += Counter(threads.map(send, range(start, start + REQUESTS)))
        wait_for(lambda: not server.call("/api/machine").json()["gpus"][0]["claims"])  # all are unloaded when idle
        family = process.children(recursive=True)
        others = sum(each.memory_full_info().pss for each in family)
        print(
            f"after {start + REQUESTS}: {dict(total)}, {server.log.read_text().count(' is ready: ')} loads,"
            f" {time.monotonic() - began:.0f} s; server {process.memory_info().rss / 2**20:.1f} MiB,"
            f" {process.num_threads()} threads, {process.num_fds()} files;"
            f" {len(family)} other processes with {others / 2**20:.1f} MiB",
            flush=True,
        )
    print(f"at most {most_loaded} models at once")
    return total.keys() == {"right"} and most_loaded == 2


def main():
    with tempfile.TemporaryDirectory() as folder:
        expected = {name: save(Path(folder, name), seed) for seed, name in enumerate(MODELS)}
        with running("--models-dir", folder, *FLAGS) as server:
            [gpu] = server.call("/api/models/a/plan", {}).json()["gpus"]
        claim = gpu["weights"] + gpu["cache"] + gpu["activations"] + gpu["reserve"]
        with running("--models-dir", folder, *FLAGS, "--max-memory", 2 * claim, "--idle-unload", 8) as server:
            return not soak(server, expected)


if __name__ == "__main__":
    sys.exit(main())
