"""Runs packed checkpoints with tensor parallelism on three simulated cards, and compares them with one device.

The cards are unequal and their links are broken. Without paths it takes a dense GPTQ model with act-order, an AWQ
mixture and a GGUF hybrid in K-quants, all tiny. It fails if logits differ, or if a matrix has no fast kernel.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from torch import nn

import spanwise
from spanwise.quantization.layers.matrix import PackedMatrix
from support import engines
from support.gguf_files import write_hybrid
from support.shards import InShards

FIXTURES = Path(__file__).parents[1] / "tests" / "quantization" / "checkpoints"
TOLERANCE = 1e-4  # of the largest logit


def has_kernels(rank, model):
    matrices = [each for each in model.modules() if isinstance(each, PackedMatrix)]
    return all(each.fast_path or each.codes.is_meta or isinstance(each, nn.Embedding) for each in matrices)


def check(path):
    prompts = engines.text(5, 9)
    expected = engines.reference(spanwise.load(path, device_map="cpu", dtype="float32")[0], prompts)
    with (
        spanwise.simulate("RTX3090,RTX3060,T4", ["peer-zeros"]),
        InShards(path, 3, dtype="float32", context=64, contexts=2) as engine,
    ):
        pairs = zip(engine.answer(prompts).logits, expected, strict=True)
        error = max(float((found - wanted).abs().max() / wanted.abs().max()) for found, wanted in pairs)
        is_fast = all(engine.on_each(has_kernels))
    print(f"{path.name}: error {error:.1e}, {'all' if is_fast else 'NOT all'} matrices with a fast kernel")
    return error <= TOLERANCE and is_fast


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packed_shards", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="folders or GGUF files")
    with tempfile.TemporaryDirectory() as folder:
        usual = FIXTURES / "gptq-4asymact-dense", FIXTURES / "awq-gemm-moe", write_hybrid(Path(folder, "hybrid.gguf"))
        results = [check(path) for path in parser.parse_args().paths or usual]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
