"""Runs mixed requests through `spanwise.Engine` on simulated cards that are only just large enough for the plan."""

import random

from PIL import Image

import spanwise

_ROUNDING = 2**10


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


def run_on_tight_cards(folder, rows, gpus=2, **options):
    """The results, and for each GPU the plan's bytes and the simulator's peak."""
    options |= {"gpus": "all"}
    with spanwise.simulate(f"{gpus}xA40"):
        needed = [gpu.needed for gpu in spanwise.plan(folder, **options).gpus]
    # A card of less than a few GiB keeps an eighth in reserve.
    with spanwise.simulate(
        ",".join(f"A40:{size * 8 // 7 // _ROUNDING + 2}KiB" for size in needed), ["peer-stale"]
    ) as rig:
        plan = spanwise.plan(folder, **options)
        assert all(0 <= gpu.available - gpu.needed < 2 * _ROUNDING for gpu in plan.gpus), plan.gpus
        with spanwise.Engine(folder, **options) as engine:
            results = engine.generate(rows)
        return results, [(gpu.available, rig.peak_memory[gpu.index]) for gpu in plan.gpus]
