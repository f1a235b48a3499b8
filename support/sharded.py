"""Runs a loaded model's shards as threads, with no engine."""

from copy import deepcopy

from spanwise.sharding.lockstep import in_lockstep
from spanwise.sharding.shard import connect_model, narrow_model


def on_ranks(model, shards, work):
    """`work(model, ranks)` for each rank's copy of the model."""
    copies = [deepcopy(model) for _ in shards]

    def run(ranks):
        narrow_model(copy := copies[ranks.rank], shards[ranks.rank])
        connect_model(copy, ranks)
        return work(copy, ranks)

    return in_lockstep(len(shards), run)


def logits_on_ranks(model, shards, inputs, steps=3):
    """Of a greedy answer by `generate()`, which every rank runs."""
    return on_ranks(model, shards, lambda copy, ranks: greedy_logits(copy, inputs, steps, ranks.broadcast))[0]


def greedy_logits(model, inputs, steps=3, share=lambda scores: scores):
    settings = {"max_new_tokens": steps, "do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
    processors = [lambda ids, scores: share(scores)]
    output = model.generate(
        **inputs, **settings, logits_processor=processors, return_dict_in_generate=True, output_logits=True
    )
    return output.logits
