"""Every architecture in the installed transformers, split over four simulated GPUs and compared with the CPU.

    python benchmarks/architectures.py [NAME ...] [--group text|vision|seq2seq] [--no-stock]

Spanwise runs on broken links, and the stock `device_map` on healthy ones. Exits 1 if Spanwise differs on any.
"""

import argparse
import sys
import warnings
from collections import Counter
from contextlib import suppress
from copy import deepcopy

import torch
import transformers
from transformers.integrations import accelerate as stock_planner

import spanwise
from shrunken import GROUPS, build, reason
from spanwise.planning.blocks import complete_map, find_blocks
from spanwise.runtime.ferry import map_tensors
from spanwise.runtime.placement import apply_map

HARDWARE, GPUS = "4xA40", 4
STEPS = 3
DECODING = {"do_sample": False, "max_new_tokens": STEPS, "min_new_tokens": STEPS}


def forward(model, inputs):
    return model(**inputs).logits


def generate(model, inputs, beams=1):
    output = model.generate(**inputs, **DECODING, num_beams=beams, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


def beam_search(model, inputs):
    return generate(model, inputs, beams=2)


@torch.no_grad()
def answer(call, model, inputs, device="cpu"):
    torch.manual_seed(0)  # a few models draw random numbers even in evaluation
    return call(model, map_tensors(inputs, lambda tensor: tensor.to(device, copy=True))).cpu()


def pin_expert_kernel(model):
    """Left alone, transformers picks one kernel for the experts on the CPU and another on a GPU. They round apart."""
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_experts_implementation", None) == "auto":
            module.config._experts_implementation = "grouped_mm"


def reference(model, inputs):
    """The calls to make, each with the CPU's logits. The second forward call finds blocks exempt from the net."""
    pin_expert_kernel(model)
    model = deepcopy(model)
    answers = [(forward, answer(forward, model, inputs)) for _ in range(2)]
    for call in (generate, beam_search):
        with suppress(Exception):  # the summary counts those that can on the CPU
            answers.append((call, answer(call, model, inputs)))
    return answers


def assert_same(model, inputs, expected, device, tolerance=0):
    for call, logits in expected:
        actual = answer(call, model, inputs, device)
        torch.testing.assert_close(
            actual, logits, rtol=tolerance, atol=tolerance, msg=f"the logits of {call.__name__}() differ"
        )


def stacks_of(model):
    stacks = [[]]
    for block in find_blocks(model):
        stacks[-1].append(block.name)
        if block.ends_stack:
            stacks.append([])
    return filter(None, stacks)


def even_map(model, gpus=GPUS):
    """Each stack is spread over all the GPUs."""
    places = {name: index * gpus // len(stack) for stack in stacks_of(model) for index, name in enumerate(stack)}
    return complete_map(model, places, home=0)


def uneven_map(model, gpus=GPUS):
    """Home is the last GPU and has no block. The others get the last block of each stack, the first, and the rest."""
    places = {}
    for stack in stacks_of(model):
        places |= dict.fromkeys(stack, 1 % gpus) | {stack[0]: 2 % gpus, stack[-1]: 0}
    return complete_map(model, places, home=gpus - 1)


def split(model, device_map):
    placed = deepcopy(model)
    apply_map(placed, device_map)
    return placed


def split_by_stock(model):
    """As `from_pretrained(device_map="sequential")` does it, with the smallest equal limit that holds the model."""
    placed = deepcopy(model)
    size = sum(tensor.nbytes for tensor in [*placed.parameters(), *placed.buffers()])
    for percent in range(100 // GPUS, 200, 3):
        limits = dict.fromkeys(range(GPUS), size * percent // 100)
        device_map = stock_planner._get_device_map(placed, "sequential", limits, hf_quantizer=None)
        if set(device_map.values()) <= set(limits):
            break
    stock_planner.accelerate_dispatch(placed, None, device_map, None, None, offload_buffers=False)
    return placed


def check_spanwise(model, inputs, expected):
    with spanwise.simulate(HARDWARE, faults=["peer-stale"]) as rig:
        for make_map in (even_map, uneven_map):
            placed = split(model, make_map(model))
            assert len({weight.device for weight in placed.parameters()}) > 1, "it was not split"
            assert_same(placed, inputs, expected, "cuda:0")
        assert rig.peer_copies == 0, f"{rig.peer_copies} copies went straight from GPU to GPU"


def check_stock(model, inputs, expected):
    with spanwise.simulate(HARDWARE):
        placed = split_by_stock(model)
        greedy = [(call, logits) for call, logits in expected[1:] if call is not beam_search]
        assert_same(placed, inputs, greedy, placed.device, tolerance=1e-4)


def sweep(group, names, checks):
    counts = Counter()
    for name in names:
        try:
            model, inputs = build(name, group)
            expected = reference(model, inputs)
        except Exception as error:
            print(f"{group} {name}: not built: {reason(error)}", flush=True)
            continue
        calls = {call.__name__ for call, _ in expected}
        counts.update(["built", *calls])
        notes = [] if "generate" in calls else ["forward only"]
        for label, check in checks.items():
            try:
                check(model, inputs, expected)
            except Exception as error:
                notes.append(f"{label} FAILS: {reason(error)}")
            else:
                counts[label] += 1
                notes.append(f"{label} matches")
        print(f"{group} {name}: {'; '.join(notes)}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types, such as llama (default: all)")
    parser.add_argument("--group", choices=GROUPS)
    parser.add_argument("--no-stock", action="store_true", help="leave out the stock device_map")
    options = parser.parse_args()
    groups = [options.group] if options.group else list(GROUPS)
    if unknown := set(options.names).difference(*(GROUPS[group] for group in groups)):
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")

    checks = {"Spanwise": check_spanwise} | ({} if options.no_stock else {"stock": check_stock})
    results = {}
    for group in groups:
        if names := [name for name in GROUPS[group] if name in options.names or not options.names]:
            results[group] = {"listed": len(names), **sweep(group, names, checks)}

    columns = ["listed", "built", "generate", "beam_search", *checks]
    print(f"\nSimulated {HARDWARE}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(" " * 8 + "".join(f"{column:>12}" for column in columns))
    for group, counts in results.items():
        print(f"{group:8}" + "".join(f"{counts.get(column, 0):12}" for column in columns))
    built, matched = (sum(counts.get(key, 0) for counts in results.values()) for key in ("built", "Spanwise"))
    return 0 if matched == built > 0 else 1


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sys.exit(main())
