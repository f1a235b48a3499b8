"""What `--kv-cache 8bit` does to a model's predictions, on the CPU.

    python -m benchmarks.kv_cache [MODEL...] [--windows N] [--length TOKENS] [--dtype DTYPE]

The engine's runner reads windows of the reference text that comes with Python (`pydoc_data.topics`) in chunks, with a
full cache and with an 8-bit one. Their predictions are compared at every token. The last line compares the 8-bit cache
with itself, when the text is cut into other chunks.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

from spanwise.engine.batch import CacheLocation, pages_for
from spanwise.verify import kl_divergence
from spanwise.worker.cache.access import AttentionMetadata
from support.llm_engines import started

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
CHUNK, OTHER_CHUNK = 256, 100


def logits_of(runner, tokens, chunk):
    tables = {window: list(range(pages_for(len(tokens)))) for window in runner.kv_cache.size.pages}
    logits = []
    for start in range(0, len(tokens), chunk):
        piece, row = tokens[start : start + chunk], CacheLocation(start, tables, state_to=0)
        logits.append(runner.forward([piece], AttentionMetadata((row,), len(piece), scores=True))[0])
    return torch.cat(logits)


def compared(actual, expected):
    return kl_divergence(actual, expected), float((actual.argmax(-1) == expected.argmax(-1)).float().mean())


def measure(name, windows, length, dtype):
    text = transformers.AutoTokenizer.from_pretrained(name)("\n".join(topics.values()))["input_ids"]
    options = {"context": length + 1, "dtype": dtype, "enforce_eager": True}
    full, small = (started(name, kv_cache=each, **options).worker.batching for each in (None, "8bit"))
    against_full, against_itself = [], []
    for start in torch.linspace(0, len(text) - length, windows).long().tolist():
        tokens = text[start : start + length]
        logits = logits_of(small.runner, tokens, CHUNK)
        against_full.append(compared(logits, logits_of(full.runner, tokens, CHUNK)))
        if not start:
            against_itself.append(compared(logits_of(small.runner, tokens, OTHER_CHUNK), logits))
    sizes = [sum(each.runner.kv_cache.costs()[-1].page.values()) for each in (small, full)]
    print(f"{name}: {sizes[0] / sizes[1]:.1%} of the bytes, KL divergence {small.trial.divergence:.5f} in the trial")
    for label, results in (("against a full cache", against_full), ("against other chunks", against_itself)):
        divergence, same = torch.tensor(results).mean(0).tolist()
        print(f"  {label}: KL divergence {divergence:.5f}, the same likeliest token {same:.1%}", flush=True)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--length", type=int, default=1024, help="of a window, in tokens")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    for name in options.models:
        measure(name, options.windows, options.length, options.dtype)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
