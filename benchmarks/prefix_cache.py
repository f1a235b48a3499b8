"""How much of a long prompt is reused, by tiny random models that need snapshots, and with what error.

    python -m benchmarks.prefix_cache [NAME ...] [--tokens 20000]

The models run on the CPU, with a KV cache for one context and a host cache. Exits 1 if a case reuses less than 80% of
what it shares with an earlier prompt, or if its log probabilities are not those of `generate()`.
"""

import argparse
import random
import sys
import warnings

import torch
import transformers

from spanwise.frontend.prompt import Prompt
from support.engines import TinyEngine, as_inputs
from support.shrunken import build

FAMILIES = "qwen3_5_text", "gpt_oss", "gemma4_text"
STEPS, TOLERANCE, END = 3, 1e-3, 3
SMALL = {"num_hidden_layers": 2, "sliding_window": 128, "num_kv_shared_layers": 0}


def cases(tokens):
    """Each has a name, the conversations that come first, and the one that is measured. A message is a list of ids."""
    chance = random.Random(0)

    def words(count):
        return chance.choices(range(10, 90), k=count)

    system, document = words(30), words(tokens)
    yield "second question", [[system, document + words(20)]], [system, document + words(25)]
    system, question = words(tokens), words(200)
    yield "system prompt's last line", [[system + words(40), question]], [system + words(40), question]
    history = [words(tokens // 4), *(words(tokens // 16) for _ in range(12))]
    turns = [each for length in range(2, 14) for each in (history[:length], [words(300)])]
    yield "next turn, after side requests", turns, [*history, words(50)]
    yield "after a full context of other traffic", [[words(tokens + 500)]], [*history, words(60)]
    yield "history edited half way", [], [*history[:5], words(99), *history[6:]]
    yield "history compacted", [], [history[0], words(900)]


def prompt_of(messages):
    ids = [token for message in messages for token in (*message, END)]
    boundaries = [index for index, token in enumerate(ids) if token == END]
    return Prompt(as_inputs([*ids, 4, 5]), turn_end=len(ids), boundaries=boundaries)


def shared_length(tokens, others):
    return next((index for index, pair in enumerate(zip(tokens, others, strict=False)) if len({*pair}) > 1), 0)


def measure(name, tokens):
    context = tokens + 1024
    model, _ = build(name, "text", **SMALL, max_position_embeddings=context)
    engine, seen = TinyEngine.of(model, context, contexts=1, host_cache="2GiB"), []
    for case, earlier, messages in cases(tokens):
        for prompt in map(prompt_of, earlier):
            seen.append(engine.answer([prompt], STEPS).sequences[0].tokens)
        prompt = prompt_of(messages)
        answers, shared = engine.answer([prompt], STEPS), max(shared_length(prompt.tokens, each) for each in seen)
        reused, expected = answers.sequences[0].cached_tokens, chunked_reference(model, prompt)
        error = float((answers.logits[0].log_softmax(-1) - expected.log_softmax(-1)).abs().max())
        print(f"{name}, {case}: reused {reused:,} of {shared:,} shared tokens, error {error:.1e}", flush=True)
        yield reused >= 0.8 * shared and error <= TOLERANCE


def chunked_reference(model, prompt):
    """Attention over the whole prompt at once would take gigabytes."""
    settings = {"do_sample": False, "max_new_tokens": STEPS, "eos_token_id": None, "prefill_chunk_size": 1000}
    return torch.cat(
        model.generate(**prompt.inputs, **settings, output_logits=True, return_dict_in_generate=True).logits
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=FAMILIES, help="model types")
    parser.add_argument("--tokens", type=int, default=20_000)
    options = parser.parse_args()
    with torch.no_grad():
        verdicts = [verdict for name in options.names for verdict in measure(name, options.tokens)]
    return not all(verdicts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sys.exit(main())
