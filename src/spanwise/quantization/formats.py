"""What each quantization format needs of the machine."""

from dataclasses import dataclass

from spanwise.hardware.builds import Capability
from spanwise.utils.versions import TRANSFORMERS_5, at_least, installed


@dataclass(frozen=True)
class Format:
    title: str
    packages: tuple[str, ...]
    min_capability: Capability = (0, 0)
    expands: bool = False  # where it can't run, transformers loads it at full size instead of failing


def format_of(method: str, bits: int) -> Format:
    """The requirements of a `quant_method`."""
    older_8bit = bits == 8 and installed("bitsandbytes") and not at_least("bitsandbytes", "0.50")
    formats = {
        "bitsandbytes": Format(f"{bits}-bit bitsandbytes", ("bitsandbytes",), (7, 5) if older_8bit else (6, 0)),
        "awq": Format("AWQ", ("gptqmodel",) if TRANSFORMERS_5 else ("autoawq",), (7, 5)),
        "gptq": Format("GPTQ", ("optimum", "gptqmodel")),
        "fp8": Format("FP8", (), (8, 9), expands=TRANSFORMERS_5),
        "fbgemm_fp8": Format("FBGEMM FP8", ("fbgemm-gpu-genai",), (9, 0)),
        "mxfp4": Format("MXFP4", ("kernels", "triton"), (7, 5), expands=True),
        "compressed-tensors": Format("compressed-tensors", ("compressed-tensors",)),
    }
    return formats.get(method, Format(method, ()))
