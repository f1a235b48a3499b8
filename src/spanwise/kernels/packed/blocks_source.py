"""Writes a decoder of blocks_decoders.py out as C, which both NVRTC and the CPU's compiler take.

The decoder runs once on `_Value`s, whose arithmetic adds statements in place of computing. The file that follows this
source provides `Octet`, `read_1` to `read_8` and `from_float16`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES, Block, Octet, Table

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "/", "mod": "%"}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}


class _Value:
    """A variable in C."""

    def __init__(self, writer: "_Writer", name: str) -> None:
        self.writer, self._name = writer, name

    def __str__(self) -> str:
        return self._name


def _operator(symbol: str, order: int) -> Callable[[_Value, Any], _Value]:
    return lambda value, other: value.writer.let(f" {symbol} ".join(map(_operand, (value, other)[::order])))


for _name, _symbol in _OPERATORS.items():
    setattr(_Value, f"__{_name}__", _operator(_symbol, 1))
    setattr(_Value, f"__r{_name}__", _operator(_symbol, -1))


def _operand(value: Any) -> str:
    return f"{value}u" if isinstance(value, int) else f"{value}f" if isinstance(value, float) else str(value)


class _Writer(Block):
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}  # by their expressions, so each is computed once
        self.tables: dict[Table, str] = {}

    def let(self, expression: str) -> _Value:
        return _Value(self, self.variables.setdefault(expression, f"v{len(self.variables)}"))

    def read(self, offset: Any, size: int = 1) -> _Value:
        return self.let(f"read_{size}(block + {offset})")

    def float16(self, bits: Any) -> _Value:
        return self.let(f"from_float16({bits})")

    def look_up(self, table: Table, index: Any) -> _Value:
        return self.let(f"{self.tables.setdefault(table, f'table{len(self.tables)}')}[{index}]")

    def joined(self, low: Any, high: Any) -> _Value:
        return self.let(f"{low} | (unsigned long long){high} << 32")


@cache
def decoder_source(block_type: str) -> str:
    """Macros: a block's `COLUMNS` and `BYTES`, and then either `FLOATS`, the dtype of weights that need no decoder, or
    `HAS_MINS` and `DECODER`, which has the tables and the function `decode`."""
    columns, size, decode = BLOCK_TYPES[block_type]
    own = {"FLOATS": str(decode).removeprefix("torch.").upper()} if isinstance(decode, torch.dtype) else _macros(decode)
    return "".join(f"#define {name} {text}\n" for name, text in ({"COLUMNS": columns, "BYTES": size} | own).items())


def _macros(decode: Callable[[Block, Any], Octet]) -> dict[str, str]:
    writer = _Writer()
    codes, scale, least = decode(writer, _Value(writer, "octet"))
    lines = [_table(name, table) for table, name in writer.tables.items()]
    lines += ["INLINE Octet decode(const unsigned char *block, unsigned octet) {"]
    lines += [f"LET {name} = {expression};" for expression, name in writer.variables.items()]
    lines += [f"Octet found = {{{codes}, {scale}, {least or 0}}}; return found; }}"]
    return {"HAS_MINS": str(int(least is not None)), "DECODER": " ".join(lines)}


def _table(name: str, table: Table) -> str:
    entries = table().view("u8")
    kind = "unsigned long long" if entries.max() >> 32 else "unsigned"
    return f"TABLE {kind} {name}[] = {{{', '.join(map(hex, entries.tolist()))}}};"
