"""Every architecture in the installed transformers, split over four simulated GPUs and compared with the CPU.

    python -m benchmarks.architectures [NAME ...] [--group text|vision|seq2seq] [--no-stock]

Spanwise runs on broken links, and the stock `device_map` on healthy ones. Exits 1 if Spanwise differs on any.
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
import transformers

from support.shrunken import GROUPS, build, reason
from support.splitting import (
    HARDWARE,
    check_spanwise,
    check_stock,
    reference,
)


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
