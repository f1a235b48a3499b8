"""Perplexity and decoding speed on the CPU of Spanwise's packing, beside bitsandbytes' NF4 and the original weights.

    python -m benchmarks.quantization [MODEL] [--windows N] [--head]

Perplexity is over windows of 512 tokens, spread evenly over the reference text that comes with Python
(`pydoc_data.topics`), in float32 on the plain path. Speed is that of one greedy answer: the best of several rounds, in
which the models take turns.

`--head` measures what the head's 8 bits cost instead, on a copy whose head is untied: the mean KL divergence from the
original model over the same windows, with the head at full size and in 8 bits.
"""

import argparse
import itertools
import math
import tempfile
import time
from collections import Counter
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.functional import kl_div

import spanwise

WINDOW, NEW_TOKENS, ROUNDS = 512, 32, 4
QUALITY = {"original": {}, "NF4": {"load_in_4bit": True}, "4bit": {"quantize": "4bit"}, "8bit": {"quantize": "8bit"}}
SPEED = {
    "float32": {"dtype": "float32"},
    "4bit in float32": {"dtype": "float32", "quantize": "4bit"},
    "4bit": {"quantize": "4bit"},
    "8bit": {"quantize": "8bit"},
}


def perplexity(name, windows, **options):
    model, tokenizer = spanwise.load(name, device_map="cpu", dtype="float32", enforce_eager=True, **options)
    return math.exp(sum(model(ids, labels=ids).loss for ids in windows_of(tokenizer, windows)) / windows)


def windows_of(tokenizer, count):
    ids = torch.tensor(tokenizer("\n".join(topics.values()))["input_ids"])
    return [ids[None, start : start + WINDOW] for start in torch.linspace(0, len(ids) - WINDOW, count).long()]


def print_head_divergence(name, windows):
    plain = {"device_map": "cpu", "dtype": "float32", "enforce_eager": True}
    original, tokenizer = spanwise.load(name, **plain)
    original.lm_head.weight = torch.nn.Parameter(original.lm_head.weight.clone())
    original.config.tie_word_embeddings = False
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        models = {bits: spanwise.load(folder, quantize=bits, **plain)[0] for bits in ("8bit", "4bit")}
    heads, totals = {"full-size": original.lm_head, "8-bit": models["8bit"].lm_head}, Counter()
    for ids in windows_of(tokenizer, windows):
        states = {blocks: each.model(ids)[0][0] for blocks, each in ({"original": original} | models).items()}
        expected = original.lm_head(states["original"]).log_softmax(-1)
        for blocks, head in itertools.product(states, heads):
            actual = heads[head](states[blocks]).log_softmax(-1)
            totals[blocks, head] += kl_div(actual, expected, reduction="batchmean", log_target=True).item() / windows
    for (blocks, head), divergence in totals.items():
        print(f"KL divergence, {blocks} blocks and {head} head: {divergence:.4f}")


def tokens_a_second(model, tokenizer):
    """Without the prompt's step."""

    def seconds(tokens):
        start = time.perf_counter()
        model.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return time.perf_counter() - start

    prompt = tokenizer("The history of the bicycle", return_tensors="pt")
    return NEW_TOKENS / (seconds(1 + NEW_TOKENS) - min(seconds(1), seconds(1)))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help="0 leaves the perplexity out")
    parser.add_argument("--head", action="store_true", help="measure only what the head's 8 bits cost")
    options = parser.parse_args()
    if options.head:
        print_head_divergence(options.model, options.windows)
        return
    if options.windows:
        found = {name: perplexity(options.model, options.windows, **each) for name, each in QUALITY.items()}
        for name, value in found.items():
            print(f"perplexity, {name}: {value:.2f}, {value / found['NF4']:.3f} of NF4's")
    models = {name: spanwise.load(options.model, device_map="cpu", **each) for name, each in SPEED.items()}
    rounds = [{name: tokens_a_second(*loaded) for name, loaded in models.items()} for _ in range(ROUNDS)]
    best = {name: max(each[name] for each in rounds) for name in SPEED}
    for name, speed in best.items():
        print(f"decoding, {name}: {speed:.1f} tokens a second, {speed / best['float32']:.2f} of float32's")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
