"""256 mixed requests on two simulated cards that are only just large enough for the plan, with a vocabulary of 152,000.

python -m benchmarks.tight

Exits 1 if a request fails, or a GPU's peak is beyond the plan.
"""

import sys
import tempfile

import transformers

from support import random_vlms
from support.tight import mixed_rows, run_on_tight_cards

CONTEXT, PICTURES = 2048, 2


def main():
    all_well = True
    for model_type in ("qwen3_vl", "qwen3_5"):
        with tempfile.TemporaryDirectory() as folder:
            random_vlms.save(folder, model_type, random_vlms.SMALL | {"vocab_size": 152_000}, most_pixels=768 * 768)
            rows = mixed_rows(256, CONTEXT, PICTURES)
            results, sizes = run_on_tight_cards(folder, rows, context=CONTEXT, images=PICTURES)
        failed = [each["error"] for each in results if "error" in each]
        shares = ", ".join(f"{peak / planned:.2f}" for planned, peak in sizes)
        print(f"{model_type}: {len(failed)} of {len(rows)} failed; peak over plan on each GPU: {shares}", *failed[:1])
        all_well &= not failed and all(peak <= planned for planned, peak in sizes)
    return not all_well


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    sys.exit(main())
