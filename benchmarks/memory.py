"""The plan's memory beside the simulator's peak, on each GPU, for `generate()` at the full context.

    python -m benchmarks.memory [ARCHITECTURE ...] [--context 512] [--batch 1]

The models are tiny, so the cache and the activations outweigh the weights: the hard case for a plan.
"""

import argparse
import tempfile

from spanwise.patches import quiet_libraries
from support.peaks import ARCHITECTURES, compare, save_tiny


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    print("plan / peak on each of three simulated GPUs")
    for architecture in options.architectures:
        with tempfile.TemporaryDirectory() as folder, quiet_libraries.held():
            plan, sizes = compare(save_tiny(architecture, folder, options.context), options.context, options.batch)
        estimate = any(finding.cause == "estimate" for finding in plan.findings)
        print(f"{architecture:<14}", *(f"{planned / peak:.3f}" for planned, peak in sizes), "(estimate)" * estimate)


if __name__ == "__main__":
    main()
