"""Tiny copies of four families read a prompt of their whole context, on simulated cards only just large enough.

python -m benchmarks.long_context                          # 16,384 tokens, with the paged kernel
python -m benchmarks.long_context gpt_oss --card T4        # the plain path; see also --gpus and --kv-cache
python -m benchmarks.long_context --ranks RTX3090 RTX3060  # tensor parallelism on these cards

Exits 1 if a prompt isn't read in chunks, or a GPU's peak is beyond the plan.
"""

import argparse
import sys
import tempfile
from functools import partial

import transformers

from spanwise.utils.units import format_size
from support.tight import FAMILIES, read_whole_context, read_whole_context_in_shards, save_family


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--context", type=int, default=16_384)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--card", default="RTX3090")
    parser.add_argument("--kv-cache")
    parser.add_argument("--ranks", nargs="+", metavar="CARD")
    settings, read = vars(parser.parse_args()), read_whole_context
    if cards := settings.pop("ranks"):
        read = partial(read_whole_context_in_shards, cards=cards)
        del settings["gpus"], settings["card"]
    all_well = True
    for family in settings.pop("families"):
        with tempfile.TemporaryDirectory() as folder:
            engine, sizes = read(save_family(folder, family), **settings)
        shares = ", ".join(f"{peak / planned:.2f} of {format_size(planned)}" for planned, peak in sizes)
        print(f"{family}: chunks of {engine.worker.limits.prefill_tokens}; the peak is {shares}", flush=True)
        all_well &= engine.worker.served_context == settings["context"]
        all_well &= all(peak <= planned for planned, peak in sizes)
    return not all_well


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    sys.exit(main())
