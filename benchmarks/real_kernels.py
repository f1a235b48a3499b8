"""Do the real Triton kernels give the plain path's tokens inside a served model? It needs no GPU, and is slow.

python -m benchmarks.real_kernels MODEL [--max-memory SIZE]

Most of the time goes to proving the graphs for many answers, of which less memory allows fewer.
"""

import sys

from support.real_kernels import compare


def main(model, *flags):
    outcome = compare(model, "What is the capital of France?", tokens=8, context=128, placement=["--gpus=all", *flags])
    print(f"plain path:   {outcome.plain}\nreal kernels: {outcome.real}")
    print(f"largest difference of a log probability: {outcome.difference:.2g}")
    print(f"kernels that graphs ran for the answer: {dict(outcome.replayed)}")
    print(*outcome.notes, "PASSED" if outcome.has_passed else "FAILED", sep="\n")
    return not outcome.has_passed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
