"""The kernels and bytes of one recurrent layer on a simulated card, with its own code and with the fused kernels.

    python -m benchmarks.linear_attention [--layer "Qwen3.5 27B"] [--card RTX3090]

Each step goes on from states in the engine's KV cache. The count is from the projections' outputs to the layer's norm,
so it leaves out the weights.
"""

import argparse

import torch
from torch import nn

import spanwise
from spanwise.patches import quiet_libraries
from spanwise.utils.override import Override
from support.recurrent_layers import REAL, WIDTH, CachedLayer, build

STEPS = (1, 256), (1, 1024), (1, 1), (16, 1)  # rows, and tokens in each


@torch.inference_mode()
def counted(rig, cached, rows, count):
    slots, hidden = [*range(rows)], torch.randn(rows, count, WIDTH).to(cached.layer.conv1d.weight)
    cached.step(hidden[:, :1], None, slots)
    cached.step(hidden[:, :1], slots, slots)  # the kernels have now proved themselves
    view = cached.view(count, slots, slots)
    for name in cached.kv_cache.states:  # the slots are uploaded once for all of a model's layers
        view.access.write_state(name, view.access.read_state(name))
    torch.cuda.synchronize()
    rig.start_roofline()
    cached.run(hidden, view)
    torch.cuda.synchronize()
    rig.counts_work = False
    return rig.kernels[0].total(), rig.bytes_moved[0].total(), rig.flops[0].total()


def leave_uncounted(rig, module):
    def uncounted(*args, **kwargs):
        torch.cuda.synchronize()
        was_counting, rig.counts_work = rig.counts_work, False
        result = type(module).forward(module, *args, **kwargs)
        torch.cuda.synchronize()
        rig.counts_work = was_counting
        return result

    Override(module, "forward", uncounted)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", choices=REAL, default="Qwen3.5 27B")
    parser.add_argument("--card", default="RTX3090")
    options = parser.parse_args()
    with spanwise.simulate(options.card) as rig, quiet_libraries.held():
        layer = build(*REAL[options.layer]).to("cuda", torch.bfloat16)
        for is_fused in (False, True):
            cached = CachedLayer(layer, is_fused, slots=16)
            for module in cached.layer.children():
                if not isinstance(module, nn.Conv1d):
                    leave_uncounted(rig, module)
            for rows, count in STEPS:
                kernels, moved, flops = counted(rig, cached, rows, count)
                title = f"{'fused' if is_fused else 'plain'}, {rows} by {count:,} tokens"
                print(f"{title:<26}{kernels:>6,} kernels{moved / 1e6:>10,.1f} MB{flops / 1e9:>8,.2f} GFLOP", flush=True)


if __name__ == "__main__":
    main()
