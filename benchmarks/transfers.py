"""What a split costs for each token of greedy decoding, beside accelerate's hooks with the same device map.

    python -m benchmarks.transfers [--gpus 4] [--real]

The model is narrow and deep, so that the time is all the host's. Time added is measured against the same model on
one GPU with no hooks: the three take turns, and each is given its fastest decoding step.
"""

import argparse
import itertools
import time
from contextlib import nullcontext

import torch
from accelerate import dispatch_model
from transformers import LlamaConfig, LlamaForCausalLM

import spanwise
from spanwise.patches.base import Patch

TOKENS, ROUNDS = 12, 6


def build(layers):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, pad_token_id=0, **shape)).eval()


def decode(model, probe):
    """The differences in `probe()` from each token to the next, once decoding has settled."""
    readings = []

    def read(_, scores):
        readings.append(probe())
        return scores

    prompt = torch.arange(3, 11, device="cuda:0")[None]
    model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, logits_processor=[read])
    return [after - before for before, after in itertools.pairwise(readings[2:])]


def measure(layers, gpus, rig):
    def moves():  # every move leaves a GPU once, whether for another GPU or for the host
        return sum(count for (source, _), count in rig.copies.items() if source != "cpu") if rig else 0

    steps, moved = {"one GPU": [], "accelerate": [], "spanwise": []}, {}
    ours = build(layers)
    plain, hooked = build(layers).cuda(0), None
    for _ in range(ROUNDS):
        with Patch.scope():  # so that the others don't pay for Spanwise's guard on explicit copies
            spanwise.place(ours, gpus=list(range(gpus)))
            steps["spanwise"] += decode(ours, time.perf_counter)
            moved["spanwise"] = moved.get("spanwise") or max(decode(ours, moves))
        hooked = hooked or dispatch_model(build(layers), ours.hf_device_map, skip_keys=["past_key_values"])
        steps["accelerate"] += decode(hooked, time.perf_counter)
        steps["one GPU"] += decode(plain, time.perf_counter)
    moved["accelerate"] = max(decode(hooked, moves))
    return {name: 1000 * min(times) for name, times in steps.items()}, moved


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--real", action="store_true", help="use this machine's GPUs; moves can't be counted there")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with nullcontext() if options.real else spanwise.simulate(f"{options.gpus}xA40") as rig:
        print(f"{options.gpus} {'real' if options.real else 'simulated'} GPUs")
        for layers in (8, 80):
            step, moved = measure(layers, options.gpus, rig)
            added = {name: step[name] - step["one GPU"] for name in moved}
            print(f"{layers} layers, {step['one GPU']:.1f} ms a token on one GPU")
            for name in moved:
                counts = f", {moved[name]} moves ({moved[name] / options.gpus:.1f} for each GPU)" if rig else ""
                print(f"  {name:<10} +{added[name]:.2f} ms{counts}")
        print(f"time added at 80 layers, spanwise / accelerate: {added['spanwise'] / added['accelerate']:.2f}")


if __name__ == "__main__":
    main()
