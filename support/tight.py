"""Runs the engine on simulated cards that are only just large enough for its plan."""

import random
from contextlib import contextmanager

import torch
import transformers
from PIL import Image

import spanwise
from spanwise.config import LoadOptions
from spanwise.llm_engine import plan_engine
from support.engines import TinyEngine, text
from support.shards import InShards
from support.shrunken import build
from support.speculation import fixed_depth

# Windows and sinks with experts; two hybrids, one with experts; windows beside larger heads.
FAMILIES = {
    "gpt_oss": {"num_hidden_layers": 4, "sliding_window": 128},
    "qwen3_5_text": {"num_hidden_layers": 4},
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "gemma4_text": {"sliding_window": 1024, "num_kv_shared_layers": 0, "enable_moe_block": False},
}
_ROUNDING = 2**10
_ANSWER = 3  # tokens


def mixed_rows(count, context, pictures):
    """From a few tokens to nearly the whole context, some with pictures, all with logprobs."""
    chance, rows = random.Random(0), []
    for number in range(count):
        words = context - 48 if number % 64 == 5 else chance.choice([1, 5, 20, context // 8])
        row = {"max_tokens": chance.randint(1, 5), "logprobs": True, "top_logprobs": 20, "top_p": 0.9, "seed": number}
        if pictures and number % 8 == 0:
            sizes = [(chance.randint(30, 900), chance.randint(30, 900)) for _ in range(chance.randint(1, pictures))]
            row["images"] = [Image.new("RGB", size, (number % 256, 0, 0)) for size in sizes]
        rows.append(row | {"prompt": f"{number}" + " sea" * words})
    return rows


def engine_plan(folder, stages=1, **options):
    """What `spanwise plan` prints."""
    return plan_engine(folder, LoadOptions.of(**options), stages).plan


@contextmanager
def tight_cards(folder, gpus=1, card="A40", **options):
    """Simulates cards that are only just large enough. Yields the rig, and the plan for them."""
    with spanwise.simulate(f"{gpus}x{card}"):
        needed = [gpu.needed for gpu in engine_plan(folder, gpus="all", **options).gpus]
    # A card of less than a few GiB keeps an eighth in reserve.
    cards = ",".join(f"{card}:{size * 8 // 7 // _ROUNDING + 2}KiB" for size in needed)
    with spanwise.simulate(cards, ["peer-stale"]) as rig:
        plan = engine_plan(folder, gpus="all", **options)
        assert all(0 <= gpu.available - gpu.needed < 2 * _ROUNDING for gpu in plan.gpus), plan.gpus
        yield rig, plan


def run_on_tight_cards(folder, rows, gpus=2, **options):
    """The results, and for each GPU the plan's bytes and the simulator's peak."""
    with tight_cards(folder, gpus, **options) as (rig, plan):
        with spanwise.Engine(folder, gpus="all", **options) as engine:
            results = engine.generate(rows)
        return results, [(gpu.available, rig.peak_memory[gpu.index]) for gpu in plan.gpus]


def save_family(folder, model_type, **changes):
    """A tiny text model of one of `FAMILIES`, with no tokenizer."""
    model, _ = build(model_type, "text", max_position_embeddings=2**17, **FAMILIES[model_type] | changes)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return folder


def read_whole_context(folder, context, gpus=1, card="A40", depth=0, **options):
    """Answer a prompt that fills the context, on tight cards. Returns the engine, and each GPU's plan and peak.

    With a `depth`, the answer must have draft tokens.
    """
    with tight_cards(folder, gpus, card, context=context, **options) as (rig, plan):
        engine = TinyEngine.load(folder, context=context, **options)
        length, events = _ANSWER + 2 * depth, []
        sequence = engine.add(*text(context - length), length, events.append, top_p=0.9, repetition_penalty=1.1)
        with fixed_depth(depth):
            engine.finish()
        assert events[-1].acceptance.draft_tokens >= depth
        assert (len(sequence.tokens), sequence.attempt > 1, sequence.uses_generate) == (context, False, False)
        return engine, [(gpu.needed, rig.peak_memory[gpu.index]) for gpu in plan.gpus]


def read_whole_context_in_shards(folder, context, cards, **options):
    """As `read_whole_context`, with a rank on each of these cards, which have a hundredth more than their plan."""
    options = {"context": context, "gpus": list(range(len(cards)))} | options
    with spanwise.simulate(",".join(cards)):
        needed = [gpu.needed for gpu in engine_plan(folder, tensor_parallel=len(cards), **options).gpus]
        limits = {index: size * 101 // 100 for index, size in enumerate(needed)}
        with InShards(folder, len(cards), max_memory=limits, **options) as engine:
            sequence = engine.add(*text(context - _ANSWER), _ANSWER, top_p=0.9, repetition_penalty=1.1)
            engine.finish()
            assert (len(sequence.tokens), sequence.attempt > 1, sequence.uses_generate) == (context, False, False)
            return engine, list(zip((gpu.available for gpu in engine.plan.gpus), engine.on_each(_peak), strict=True))


def _peak(rank, model):
    return torch.cuda.max_memory_allocated(rank)
