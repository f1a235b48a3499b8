"""Every architecture in the installed transformers, cut into stages and compared with `generate()` in one process.

    python -m benchmarks.cutting [NAME ...]

Each rank plans and loads as it does in a server, but the ranks are threads here, and don't use gloo.
Exits 1 if any model answers wrongly or crashes; being refused is allowed.
"""

import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers

from spanwise import SpanwiseError
from support.shrunken import GROUPS, reason
from support.stages import InStages, saved


def outcome(name, group, folder):
    try:
        prompts, expected = saved(name, folder, group)
    except Exception as error:
        return "not built", reason(error)
    try:
        try:
            staged = InStages(folder)
        except SpanwiseError:
            staged = InStages(folder, 2)
    except SpanwiseError as error:
        return "refused", error.findings[0].message.replace(folder, name)
    torch.testing.assert_close(staged.logits(prompts), expected, rtol=1e-3, atol=1e-3)
    return "matches", "batched" if staged.scheduler.batches else "one at a time"


def main(names):
    counts = Counter()
    for group in ("text", "vision"):
        for name in [name for name in GROUPS[group] if name in names or not names]:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    verdict, detail = outcome(name, group, folder)
                except Exception as error:
                    verdict, detail = "FAILS", reason(error)
            counts[group, verdict] += 1
            print(f"{group} {name}: {verdict}: {detail}", flush=True)
    print(*(f"{group} {verdict}: {count}" for (group, verdict), count in sorted(counts.items())), sep="\n")
    return any(verdict == "FAILS" for _, verdict in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    sys.exit(main(sys.argv[1:]))
