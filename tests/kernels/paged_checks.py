"""Run by `test_triton_kernel.py`, since Triton reads at import whether it compiles or interprets."""

import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from spanwise.kernels.kv_quantization import quantize
from spanwise.kernels.paged.call import MOST_SPLITS, PagedCall
from spanwise.kernels.paged.examples import examples_like
from spanwise.kernels.paged.op import plain, suits
from spanwise.kernels.paged.triton_kernel import OPTIONS, attend, constants, launch, merge

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.bool: "u8"}
TYPES |= {torch.int16: "i16", torch.int32: "i32"}
SHARED_MEMORY = 99 * 1024  # the least of these cards
CASES = (
    {"heads": 8, "key_heads": 2, "size": 128, "mask": "bool"},
    {"heads": 4, "key_heads": 2, "size": 256, "mask": "additive", "softcap": 50.0, "count": 19},
    {"heads": 3, "key_heads": 1, "size": 64, "window": 9, "sinks": True, "count": 4},
    {"heads": 2, "key_heads": 2, "size": 80, "value_size": 24, "mask": "bool", "mask_heads": 2, "count": 33},
    {"heads": 2, "key_heads": 1, "size": 512, "mask": "bool"},
    {"heads": 4, "key_heads": 1, "size": 256, "is_8bit": True, "count": 9},
    {"heads": 2, "key_heads": 2, "size": 80, "value_size": 12, "is_8bit": True, "mask": "bool", "sinks": True},
)
REAL_HEADS = (
    {"heads": 32, "key_heads": 16, "size": 256, "window": 1024},  # gemma4-31b
    {"heads": 32, "key_heads": 4, "size": 512},
    {"heads": 64, "key_heads": 8, "size": 64, "sinks": True},  # gpt-oss-20b
    {"heads": 24, "key_heads": 4, "size": 256},  # qwen3.5-27b
    {"heads": 16, "key_heads": 2, "size": 256},  # qwen3.5-35b-a3b
)
REAL_CASES = [
    case | {"count": count, "is_8bit": is_8bit} for case in REAL_HEADS for count in (1, 33) for is_8bit in (False, True)
]


def examples(device, dtype, longest, heads, key_heads, size, count=1, value_size=0, mask=None, mask_heads=1, **options):
    def empty(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, device=device)

    pages = [empty(1, 16, key_heads, each) for each in (size, value_size or size)]
    call = PagedCall(
        empty(1, count, heads, size),
        *(map(quantize, pages) if options.get("is_8bit") else pages),
        *(empty(1, 1, dtype=torch.long), empty(1, dtype=torch.long)),
        mask and empty(1, mask_heads, count, count, dtype=torch.bool if mask == "bool" else dtype),
        torch.linspace(2, 12, heads).to(device, dtype) if options.get("sinks") else None,
        *(count, options.get("window", 0), 1.0, options.get("softcap", 0.0)),
    )
    first, *long = (each.to(device) for each in examples_like(call, longest))
    narrow = first._replace(width=40, mask=None if first.mask is None else first.mask[..., -40:].contiguous())
    return [first, narrow, *long]


def compare(device):
    # The interpreter has no arithmetic in bfloat16.
    for dtype in (torch.float32, torch.float16, *([torch.bfloat16] if device == "cuda" else [])):
        for case in CASES:
            calls = examples(device, dtype, 4096, **case)
            if device == "cpu":  # the interpreter is slow, so only the smallest case has all 32 splits
                calls = calls[:2] + calls[-1:] * (case is CASES[2])
            for each in calls:
                expected = plain(each)
                tolerance = max(2 * torch.finfo(dtype).eps, 2e-5) * expected.abs().max().item()
                torch.testing.assert_close(launch(each), expected, rtol=0, atol=tolerance)
    print(len(CASES), "match")


def build(kernel, types, known, capability):
    signature = {name: types.get(name, "constexpr" if name in known else "i32") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = ASTSource(kernel, signature, known, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY, (known, compiled.metadata.shared)


def compile_for(capability, every=False):
    """One case for each card, and an 8-bit one. With `every`, all in each dtype, or if it is "real" those models'."""
    dtypes, turn = (torch.bfloat16, torch.float16, torch.float32), (80, 86, 89, 90, 120).index(int(capability))
    turns = [(dtypes[turn % 3], CASES[turn]), (dtypes[0], REAL_HEADS[turn] | {"is_8bit": True})]
    if every:
        turns = product(dtypes[:1], REAL_CASES) if every == "real" else product(dtypes, CASES)
    for dtype, case in turns:
        call, own = examples("cpu", dtype, 1, **case)[0], f"*{TYPES[dtype]}"
        assert suits(*call[:3])
        types = dict.fromkeys(("query", "output"), own) | {"tables": "*i64", "starts": "*i64"}
        types |= dict.fromkeys(("keys", "values"), f"*{TYPES[call.keys.dtype]}")
        types |= {"parts": "*fp32", "log_sums": "*fp32", "scale": "fp32", "softcap": "fp32"}
        types |= {} if call.mask is None else {"mask": f"*{TYPES[call.mask.dtype]}"}
        types |= {} if call.sinks is None else {"sinks": own}
        known = constants(call)
        build(attend, types, known | dict.fromkeys({"mask"} - types.keys()), int(capability))
        sizes = {"HEADS": call.query.shape[2], "SIZE": known["VALUE_SIZE"], "TILE_SIZE": known["TILE_VALUE"]}
        sizes |= {"TILE_SPLITS": MOST_SPLITS} | dict.fromkeys({"sinks"} - types.keys())
        build(merge, types, sizes, int(capability))
    print("it compiles")


if __name__ == "__main__":
    {"compare": compare, "compile": compile_for}[sys.argv[1]](*sys.argv[2:])
