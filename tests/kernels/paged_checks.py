"""Calls of paged attention for the tests. As a script, it checks that the Triton kernel spills no registers:

PYTHONPATH=. python tests/kernels/paged_checks.py                # the variants that come nearest to it
PYTHONPATH=. python tests/kernels/paged_checks.py 86 89 90 120   # all, for these cards
"""

import sys
from itertools import product

import torch

from spanwise.kernels.kv_quantization import quantize
from spanwise.kernels.paged.call import MOST_SPLITS, PagedCall
from spanwise.kernels.paged.examples import examples_like

CASES = (
    {"heads": 8, "key_heads": 2, "size": 128, "mask": "bool"},
    {"heads": 4, "key_heads": 2, "size": 256, "mask": "additive", "softcap": 50.0, "count": 19},
    {"heads": 3, "key_heads": 1, "size": 64, "window": 9, "sinks": True, "count": 4},
    {"heads": 2, "key_heads": 2, "size": 80, "value_size": 24, "mask": "bool", "mask_heads": 2, "count": 33},
    {"heads": 2, "key_heads": 1, "size": 512, "mask": "bool"},
    {"heads": 4, "key_heads": 1, "size": 256, "is_8bit": True, "window": 9, "count": 19},
    {"heads": 2, "key_heads": 2, "size": 80, "value_size": 12, "is_8bit": True, "mask": "bool", "sinks": True},
)
REAL_HEADS = {
    "gpt-oss-20b": {"heads": 64, "key_heads": 8, "size": 64, "sinks": True},
    "llama-70b": {"heads": 64, "key_heads": 8, "size": 128},
    "qwen3.5-27b": {"heads": 24, "key_heads": 4, "size": 256},
    "qwen3.5-35b-a3b": {"heads": 16, "key_heads": 2, "size": 256},
    "gemma4-31b, sliding": {"heads": 32, "key_heads": 16, "size": 256, "window": 1024},
    "gemma4-31b, full": {"heads": 32, "key_heads": 4, "size": 512},
}
_NEAREST = (  # a card, a head size, the tokens in a row, the mask, and whether the cache has 8 bits
    (86, 128, 33, "additive", False),
    (89, 256, 33, "bool", True),
    (90, 256, 1, None, False),
    (120, 256, 33, None, False),
    (120, 64, 33, "bool", True),
    (120, 512, 1, "additive", True),
)
_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.uint8: "u8"}
_TYPES |= {torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"}


def call_of(dtype, heads, key_heads, size, count=1, value_size=0, mask=None, mask_heads=1, **options):
    """It has the shapes and dtypes for which a kernel is compiled, and no contents."""

    def empty(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype)

    pages = [empty(1, 16, key_heads, each) for each in (size, value_size or size)]
    return PagedCall(
        empty(1, count, heads, size),
        *(map(quantize, pages) if options.get("is_8bit") else pages),
        *(empty(1, 1, dtype=torch.long), empty(1, dtype=torch.long)),
        mask and empty(1, mask_heads, count, count, dtype=torch.bool if mask == "bool" else dtype),
        torch.linspace(2, 12, heads).to(dtype) if options.get("sinks") else None,
        *(count, options.get("window", 0), 1.0, options.get("softcap", 0.0)),
    )


def examples(dtype, longest, **case):
    """On the CPU: rows of unequal lengths, the same with only their last keys, and one for each number of splits."""
    first, *long = examples_like(call_of(dtype, **case), longest)
    narrow = first._replace(width=80, mask=None if first.mask is None else first.mask[..., -80:].contiguous())
    return [first, narrow, *long]


def for_decode(case):
    """The nearest case that the kernel in CUDA C takes."""
    return case | {"count": min(case.get("count", 1), 8), "value_size": -(-case.get("value_size", 0) // 8) * 8}


def long_row(dtype, device, length, **case):
    """One sequence of `length` tokens, each page of which is another."""
    call, pages = call_of(dtype, **case).to(device), -(-length // 16)
    keys, values = torch.randn(2, pages, 16, case["key_heads"], case["size"], dtype=dtype, device=device)
    return call._replace(
        query=torch.randn_like(call.query),
        keys=quantize(keys) if call.is_8bit else keys,
        values=quantize(values) if call.is_8bit else values,
        tables=torch.randperm(pages, device=device)[None],
        starts=call.starts + length - call.query.shape[1],
        width=length,
        scale=case["size"] ** -0.5,
    )


def compile_triton(call, capability, merges=False):
    """What Triton makes of `attend`, or of `merge`, for a card such as 86."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from spanwise.kernels.paged.triton_kernel import attend, merge, settings

    known, kernel = settings(call), merge if merges else attend
    options = {name: known.pop(name) for name in list(known) if name not in attend.arg_names}
    if merges:
        known, options = {"SIZE": call.value_size, "TILE_SIZE": known["TILE_VALUE"], "MOST_SPLITS": MOST_SPLITS}, {}
    given = call._asdict() | {"mask": call.mask_numbers, "output": call.query}
    types = {name: f"*{_TYPES[each.dtype]}" for name, each in given.items() if isinstance(each, torch.Tensor)}
    types |= {"parts": "*fp32", "log_sums": "*fp32", "scale": "fp32", "softcap": "fp32"}
    known |= {name: None for name in kernel.arg_names if given.get(name, 0) is None}
    signature = {name: types.get(name, "constexpr" if name in known else "i32") for name in kernel.arg_names}
    pointers = (each for each in kernel.params if signature[each.name][0] == "*")
    aligned = {(each.num,): [["tt.divisibility", 16]] for each in pointers if not each.do_not_specialize_on_alignment}
    return triton.compile(ASTSource(kernel, signature, known, aligned), GPUTarget("cuda", capability, 32), options)


def check_spills(variants):
    from support.sass import of_triton

    by_size = {case["size"]: case for case in reversed(REAL_HEADS.values())}
    for card, size, count, mask, is_8bit in variants:
        call = call_of(torch.bfloat16, **by_size[size], count=count, mask=mask, is_8bit=is_8bit)
        code = of_triton(compile_triton(call, card))
        print(
            f"sm_{card}, size {size}, {count} tokens, {mask or 'no'} mask, {8 if is_8bit else 16} bits:",
            f"{code.registers} registers, {code.spilled} bytes spilled, {code.shared // 1024} KiB shared,",
            f"{len(code.loops[0])} instructions in the loop",
            flush=True,
        )
        assert not code.spilled
        assert code.shared <= (227 if card == 90 else 99) * 1024
    assert not of_triton(compile_triton(call, card, merges=True)).spilled


if __name__ == "__main__":
    every = product(map(int, sys.argv[1:]), (64, 128, 256, 512), (1, 33), (None, "additive", "bool"), (False, True))
    check_spills(every if sys.argv[1:] else _NEAREST)
