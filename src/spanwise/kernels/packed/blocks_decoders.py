"""The GGUF types whose rows stay as the file has them, mostly of under four bits. A new one is one function here.

A decoder turns an octet of a block, which is eight neighbouring weights, into numbers. It uses only a `Block` and
arithmetic, so it runs on tensors as the plain path, and blocks_source.py writes it out as C for GPUs and for the CPU.
Integers are unsigned there and signed here: none may become negative, and a shifted 64-bit word needs a mask.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Table = Callable[[], np.ndarray]  # makes its int64 entries
_ONES = 0x0101010101010101  # one in each byte


class Octet(NamedTuple):
    """A weight is `code * scale - min`."""

    codes: Any  # eight signed bytes in a 64-bit word
    scale: Any
    min: Any = None


class Block:
    """What a decoder can do. This class does it to many blocks at once, in PyTorch."""

    def __init__(self, data: Tensor) -> None:
        self._data = data

    def read(self, offset: Any, size: int = 1) -> Any:
        """The integer in 1, 2, 4 or 8 bytes. Those of several bytes are at even offsets."""
        places = (torch.arange(size, device=self._data.device)[:, None] + offset).T
        found = self._data.index_select(-1, places.flatten())
        if size > 1:
            found = found.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[size])
        return found if size == 8 else found.long().bitwise_and_(256**size - 1)

    def float16(self, bits: Any) -> Any:
        return bits.short().view(torch.float16).float()

    def look_up(self, table: Table, index: Any) -> Any:
        return _in_host_memory(table, pinned=index.is_cuda).to(index.device, non_blocking=True)[index]

    def joined(self, low: Any, high: Any) -> Any:
        """Two 32-bit words as one of 64."""
        return low | high << 32


class BlockType(NamedTuple):
    columns: int
    size: int  # in bytes
    decode: Callable[[Block, Any], Octet] | torch.dtype  # a dtype if the weights are stored as floats

    def expand(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """The weights of rows of blocks. Each is rounded only once."""
        if isinstance(self.decode, torch.dtype):
            return data.contiguous().view(self.decode).to(dtype, copy=True)
        octets = torch.arange(self.columns // 8, device=data.device)
        codes, scales, mins = self.decode(Block(data.reshape(-1, self.size)), octets)
        values = codes.contiguous().view(torch.int8).unflatten(-1, (-1, 8)).to(dtype)
        if mins is None:
            values.mul_(scales[..., None])
        else:
            torch.addcmul(-mins[..., None], values, scales[..., None], out=values)
        return values.view(*data.shape[:-1], data.shape[-1] // self.size * self.columns)


@cache
def _in_host_memory(table: Table, pinned: bool) -> Tensor:
    """A GPU copies from pinned memory without a wait, in a graph too."""
    entries = torch.from_numpy(table())
    return entries.pin_memory() if pinned else entries


def _words(rows: Any) -> np.ndarray:
    """Rows of four or eight small numbers, each as the bytes of an integer."""
    rows = np.ascontiguousarray(rows, np.int8)
    return rows.view(f"<u{rows.shape[-1]}").astype(np.int64).flatten()


def _grid(name: str) -> Table:
    def entries() -> np.ndarray:
        from gguf import quants

        kind = getattr(quants, name)
        kind.init_grid()
        return _words(kind.grid)

    return entries


_IQ1, _IQ2_XXS, _IQ2_XS, _IQ2_S = map(_grid, ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S"))
_IQ3_XXS, _IQ3_S = map(_grid, ("IQ3_XXS", "IQ3_S"))


def _eight_bits() -> np.ndarray:
    """For each byte, a word with one of its bits in each byte."""
    return _words(np.arange(256)[:, None] >> np.arange(8) & 1)


def _seven_bits() -> np.ndarray:
    """The same for seven bits, with an eighth that makes their sum even."""
    return _eight_bits()[[bits | bits.bit_count() % 2 << 7 for bits in range(128)]]


def _signed(sizes: Any, negative: Any) -> Any:
    """No size is 0, so nothing is carried from one byte to the next."""
    return (sizes ^ negative * 255) + negative


def _nibble(block: Block, start: int, number: Any) -> Any:
    return block.read(start + number // 2) >> number % 2 * 4 & 15


def _two_bits(block: Block, start: int, octet: Any) -> Any:
    """Each 32 bytes hold 128 columns, with the first 32 in their lowest bits."""
    return block.read(start + octet // 16 * 32 + octet % 4 * 8, 8) >> octet // 4 % 4 * 2 & 3 * _ONES


def _scale(block: Block, offset: int = 0) -> Any:
    return block.float16(block.read(offset, 2))


def _q1_0(block: Block, octet: Any) -> Octet:
    return Octet(block.look_up(_eight_bits, block.read(2 + octet)) * 2, scale := _scale(block), scale)


def _q2_0(block: Block, octet: Any) -> Octet:
    def spread(byte: Any) -> Any:
        return (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303

    codes = block.joined(spread(block.read(2 + 2 * octet)), spread(block.read(3 + 2 * octet)))
    return Octet(codes, scale := _scale(block), scale)


def _q2_k(block: Block, octet: Any) -> Octet:
    factors = block.read(octet // 2)
    return Octet(_two_bits(block, 16, octet), _scale(block, 80) * (factors & 15), _scale(block, 82) * (factors >> 4))


def _q3_k(block: Block, octet: Any) -> Octet:
    group, unit = octet // 2, _scale(block, 108)
    low = block.read(96 + group % 8) >> group // 8 * 4 & 15
    high = block.read(104 + group % 4) >> group // 4 * 2 & 3
    scale = unit * (low | high << 4) - unit * 32.0
    third_bits = block.read(octet % 4 * 8, 8) >> octet // 4 & _ONES
    return Octet(_two_bits(block, 32, octet) | third_bits << 2, scale, scale * 4.0)


def _ternary_places() -> np.ndarray:
    """For each four columns of TQ1_0: 256 times the power of three that brings their digits to the top, plus their
    offset. Runs of 32, 16 and 4 bytes hold 5, 5 and 4 digits in each byte."""
    runs = (range(0, 32, 4), 5), (range(32, 48, 4), 5), ([48], 4)
    return np.array([256 * 3**digit + at for run, digits in runs for digit in range(digits) for at in run], np.int64)


def _tq1_0(block: Block, octet: Any) -> Octet:
    def digits(quartet: Any) -> Any:
        place = block.look_up(_ternary_places, quartet)
        word = block.read(place & 255, 4)
        even, odd = (((word >> shift & 0xFF00FF) * (place >> 8) & 0xFF00FF) * 3 & 0x3000300 for shift in (0, 8))
        return even >> 8 | odd

    return Octet(block.joined(digits(2 * octet), digits(2 * octet + 1)), scale := _scale(block, 52), scale)


def _tq2_0(block: Block, octet: Any) -> Octet:
    return Octet(_two_bits(block, 0, octet), scale := _scale(block, 64), scale)


def _iq1(block: Block, index: Any, scale: Any, is_lower: Any) -> Octet:
    """A point of the grid, moved up or down by an eighth."""
    return Octet(block.look_up(_IQ1, index), scale, scale * is_lower * 0.25 - scale * 0.125)


def _iq1_s(block: Block, octet: Any) -> Octet:
    shared = block.read(34 + octet // 4 * 2, 2)
    index = block.read(2 + octet) | (shared >> octet % 4 * 3 & 7) << 8
    return _iq1(block, index, _scale(block) * (2 * (shared >> 12 & 7) + 1), shared >> 15)


def _iq1_m(block: Block, octet: Any) -> Octet:
    tops = [block.read(48 + 2 * number, 2) >> 12 for number in range(4)]
    unit = block.float16(tops[0] | tops[1] << 4 | tops[2] << 8 | tops[3] << 12)
    factor, extra = block.read(48 + octet // 8 * 2, 2) >> octet // 2 % 4 * 3 & 7, _nibble(block, 32, octet)
    return _iq1(block, block.read(octet) | (extra & 7) << 8, unit * (2 * factor + 1), extra >> 3)


def _iq2_xxs(block: Block, octet: Any) -> Octet:
    shared = block.read(6 + octet // 4 * 8, 4)
    sizes = block.look_up(_IQ2_XXS, block.read(2 + octet // 4 * 8 + octet % 4))
    negative = block.look_up(_seven_bits, shared >> octet % 4 * 7 & 127)
    return Octet(_signed(sizes, negative), _scale(block) * 0.125 * (2 * (shared >> 28) + 1))


def _iq2_xs(block: Block, octet: Any) -> Octet:
    own = block.read(2 + 2 * octet, 2)
    codes = _signed(block.look_up(_IQ2_XS, own & 511), block.look_up(_seven_bits, own >> 9))
    return Octet(codes, _scale(block) * 0.125 * (2 * _nibble(block, 66, octet // 2) + 1))


def _iq2_s(block: Block, octet: Any) -> Octet:
    index = block.read(2 + octet) | (block.read(66 + octet // 4) >> octet % 4 * 2 & 3) << 8
    codes = _signed(block.look_up(_IQ2_S, index), block.look_up(_eight_bits, block.read(34 + octet)))
    return Octet(codes, _scale(block) * 0.125 * (2 * _nibble(block, 74, octet // 2) + 1))


def _iq3_xxs(block: Block, octet: Any) -> Octet:
    own, shared = block.read(2 + 2 * octet, 2), block.read(66 + octet // 4 * 4, 4)
    sizes = block.joined(block.look_up(_IQ3_XXS, own & 255), block.look_up(_IQ3_XXS, own >> 8))
    negative = block.look_up(_seven_bits, shared >> octet % 4 * 7 & 127)
    return Octet(_signed(sizes, negative), _scale(block) * 0.25 * (2 * (shared >> 28) + 1))


def _iq3_s(block: Block, octet: Any) -> Octet:
    own, ninth_bits = block.read(2 + 2 * octet, 2), block.read(66 + octet // 4) >> octet % 4 * 2
    first, second = own & 255 | (ninth_bits & 1) << 8, own >> 8 | (ninth_bits & 2) << 7
    sizes = block.joined(block.look_up(_IQ3_S, first), block.look_up(_IQ3_S, second))
    negative = block.look_up(_eight_bits, block.read(74 + octet))
    return Octet(_signed(sizes, negative), _scale(block) * (2 * _nibble(block, 106, octet // 4) + 1))


BLOCK_TYPES = {
    "Q1_0": BlockType(128, 18, _q1_0),
    "Q2_0": BlockType(64, 18, _q2_0),
    "Q2_K": BlockType(256, 84, _q2_k),
    "Q3_K": BlockType(256, 110, _q3_k),
    "TQ1_0": BlockType(256, 54, _tq1_0),
    "TQ2_0": BlockType(256, 66, _tq2_0),
    "IQ1_S": BlockType(256, 50, _iq1_s),
    "IQ1_M": BlockType(256, 56, _iq1_m),
    "IQ2_XXS": BlockType(256, 66, _iq2_xxs),
    "IQ2_XS": BlockType(256, 74, _iq2_xs),
    "IQ2_S": BlockType(256, 82, _iq2_s),
    "IQ3_XXS": BlockType(256, 98, _iq3_xxs),
    "IQ3_S": BlockType(256, 110, _iq3_s),
    # For the part of a layer that a file leaves unquantized.
    "F16": BlockType(32, 64, torch.float16),
    "BF16": BlockType(32, 64, torch.bfloat16),
    "F32": BlockType(32, 128, torch.float32),
}
