"""Every architecture in the installed transformers, through the engine, compared with `generate()` on the CPU.

    python -m benchmarks.batching [NAME ...] [--group text|vision] [--stages | --tensor-parallel | --cpu]
                                  [--enforce-eager] [--speculate]

The model is on three simulated GPUs with broken links, or with `--stages` in a pipeline of three or else two ranks,
which are threads on the CPU. Requests join at different steps, and some share a prefix. An architecture batches if
they shared steps and none was answered alone, through the ragged backend or the padded one.
 It is in graphs if its decode steps were replayed, and partly so if
some blocks ran between them. Exits 1 if any answers wrongly or crashes.

`--tensor-parallel` shards the model over three unequal simulated GPUs with broken links, each with a process. It is
cut if the plan leaves none of the decoder's modules whole, and otherwise those are named.

`--speculate` takes the architectures that have a recurrent state. Their greedy and seeded answers and logprobs with
drafts that are partly right, preemptions and prefix hits must also be those without.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import torch
import transformers

import spanwise
from spanwise.config import LoadOptions
from spanwise.engine import scheduler
from spanwise.planning.blocks import find_blocks
from spanwise.runtime.loader import Loader
from spanwise.sharding.search import NOT_RUN, find_sharding
from spanwise.worker import batching
from support.drafts import assert_drafts_change_nothing
from support.engines import TinyEngine, context_for, saved
from support.shards import InShards
from support.shrunken import GROUPS, outline, reason, tiny_config
from support.speculation import fixed_depth
from support.stages import InStages

UNEQUAL = "RTX3090,RTX3060,A40"


def in_stages(folder, **options):
    try:
        return InStages(folder, 3, context=context_for(folder), **options)
    except spanwise.SpanwiseError:
        return InStages(folder, 2, context=context_for(folder), **options)


def saved_for_shards(name, folder, group):
    """With the fewest layers that show every kind, and two query heads to a KV head where their width is a setting."""
    config = tiny_config(name)
    text = config.get_text_config(decoder=True)
    path, given = "".join(f"{key}." for key, part in vars(config).items() if part is text), text.to_dict()
    settings, kinds = {}, kinds_of_layer(name, group)
    for fewer in ({f"{path}num_hidden_layers": count} for count in (2, 3, 4)):
        with suppress(Exception):
            if kinds_of_layer(name, group, **fewer) == kinds:
                settings = fewer
                break
    has_groups = given.get("head_dim") and given.get("num_key_value_heads") and "kv_lora_rank" not in given
    grouped = [{f"{path}num_attention_heads": 2 * given["num_key_value_heads"]}] if has_groups else []
    for heads in (*grouped, {}):
        with suppress(Exception):  # some tie the heads to the hidden size all the same, or count on their depth
            return saved(name, folder, group, **settings, **heads)
    return saved(name, folder, group)


def kinds_of_layer(name, group, **settings):
    model = outline(name, group, **settings)
    types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return {*types, *(repr(block.module) for block in find_blocks(model))}


def left_whole(folder, plan):
    """The names of the decoder's modules that run, and that every rank has whole or one rank has alone."""
    sharding = find_sharding(Loader.read(folder, LoadOptions()).skeleton("float32"))
    modules = plan.shards[0]["modules"]
    whole = [name for name, why in sharding.replicated.items() if why != NOT_RUN]
    whole += [name for name in sharding.rules if name not in modules or len(set(modules[name]["bounds"][0])) < 3]
    return sorted({name.rpartition(".")[2] for name in whole})


def is_recurrent(name):
    try:
        layers = transformers.DynamicCache(config=tiny_config(name)).layers
    except Exception:  # it has no tiny copy
        return False
    return any(hasattr(layer, "conv_states") or hasattr(layer, "compression_tails") for layer in layers)


def outcome(name, group, folder, options):
    start = in_stages if options.stages else partial(TinyEngine.load, gpus=None if options.cpu else "all")
    start = partial(InShards, ranks=3, gpus="all") if options.tensor_parallel else start
    settings = {"enforce_eager": options.enforce_eager} | ({"speculate": "ngram"} if options.speculate else {})
    try:
        prompts, expected = (saved_for_shards if options.tensor_parallel else saved)(name, folder, group)
    except Exception as error:
        return "not built", reason(error)
    with ExitStack() as stack:
        cards = UNEQUAL if options.tensor_parallel else "3xA40"
        rig = None if options.cpu else stack.enter_context(spanwise.simulate(cards, ["peer-stale"]))
        try:
            engine = start(folder, picture=prompts[-1] if group == "vision" else None, **settings)
        except spanwise.SpanwiseError as error:
            return "refused", error.findings[0].message.replace(folder, name)
        if options.tensor_parallel:
            stack.enter_context(engine)
        copies = engine.worker.limits.stages  # each stage takes a share of the requests
        with fixed_depth(0):
            answers, expected = engine.answer(prompts * copies), expected * copies
        if speculates := options.speculate and engine.batching and not answers.alone:
            assert_drafts_change_nothing(engine, prompts[-3:] if group == "text" else prompts[:1] + prompts[-2:])
        assert not (rig and rig.peer_copies), "a copy went straight from GPU to GPU"
    assert [each.argmax(-1).tolist() for each in answers.logits] == [each.argmax(-1).tolist() for each in expected]
    torch.testing.assert_close(answers.logits, expected, rtol=1e-3, atol=1e-3)
    notes = " ".join(note.message for note in engine.notes)
    cut = ""
    if options.tensor_parallel:
        whole = left_whole(folder, engine.plan)
        cut, notes = "partly cut, " if whole else "cut, ", f"{', '.join(whole)} whole. " * bool(whole) + notes
    if answers.alone or not answers.batched:
        return cut + "one at a time", notes
    runner, notes = engine.batching.runner, "pictures apart. " * bool(engine.batching.pictures) + notes
    programs = [lanes[0].program for lanes in runner.graphs.values()]
    graphs = "" if not programs else ", partly in graphs" if programs[0].eager else ", in graphs"
    return cut + ("ragged" if runner.is_ragged else "padded") + graphs + ", with drafts" * bool(speculates), notes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types, such as llama (default: all)")
    parser.add_argument("--group", choices=("text", "vision"))
    for switch in "--stages", "--tensor-parallel", "--cpu", "--enforce-eager", "--speculate":
        parser.add_argument(switch, action="store_true")
    options, counts = parser.parse_args(), Counter()
    scheduler.PREFILL_CHUNK = scheduler.IDLE_PREFILL_CHUNK = 20  # so that these short prompts are read in parts too
    batching._EAGER_STEPS = 3  # and so that the CPU records graphs for these short answers
    for group in [options.group] if options.group else ("text", "vision"):
        for name in [name for name in GROUPS[group] if name in options.names or not options.names]:
            if options.speculate and not is_recurrent(name):
                continue
            with tempfile.TemporaryDirectory() as folder:
                try:
                    verdict, detail = outcome(name, group, folder, options)
                except Exception as error:
                    verdict, detail = "FAILS", reason(error)
            counts[group, verdict] += 1
            print(f"{group} {name}: {verdict}{': ' if detail else ''}{detail}", flush=True)
    print(*(f"{group} {verdict}: {count}" for (group, verdict), count in sorted(counts.items())), sep="\n")
    return any(verdict == "FAILS" for _, verdict in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    sys.exit(main())
