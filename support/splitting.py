"""Splits a model over simulated GPUs, by Spanwise and by the stock stack, and compares it with the CPU."""

from contextlib import suppress
from copy import deepcopy

import torch
from transformers.integrations import accelerate as stock_planner

import spanwise
from spanwise.planning.blocks import complete_map, find_blocks
from spanwise.runtime.placement import apply_map
from spanwise.runtime.transfer_cache import map_tensors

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
    """The calls to make, each with the CPU's logits. The second forward call finds blocks that run unguarded."""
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
    return complete_map(model, places, main_device=0)


def uneven_map(model, gpus=GPUS):
    """The last GPU is the main one, and has no block. The others get each stack's last block, first, and rest."""
    places = {}
    for stack in stacks_of(model):
        places |= dict.fromkeys(stack, 1 % gpus) | {stack[0]: 2 % gpus, stack[-1]: 0}
    return complete_map(model, places, main_device=gpus - 1)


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
