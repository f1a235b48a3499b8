"""How the plain path cuts a long call of the model's attention function into parts, and the memory that those take.

Heads and queries don't depend on each other, so the function is called for some key heads and some queries at a time.
"""

from dataclasses import dataclass
from typing import Literal

from spanwise.utils.units import MiB

PART_BYTES = 256 * MiB  # a call that takes no more isn't cut
_MATH_SCORE = 9  # bytes: SDPA's math kernel holds the scores, their softmax and a flag for each

# SDPA with a fused kernel, SDPA without one, or the model's own code, as for sinks.
Kernel = Literal["fused", "math", "eager"]


@dataclass(frozen=True)
class AttentionSize:
    """One layer's attention for one rectangle."""

    rows: int
    queries: int  # in a row
    keys: int  # in a row, with the padding
    heads: int
    key_heads: int
    size: int  # of a head's key and value together
    itemsize: int
    kernel: Kernel
    is_quantized: bool = False  # the KV cache

    @property
    def part(self) -> tuple[int, int]:
        """How many key heads and queries a part has. Keys get half of the memory, unless one head needs more."""
        if self._bytes(self.key_heads, self.queries) <= PART_BYTES:
            return self.key_heads, self.queries
        key_heads = next((n for n in range(self.key_heads, 1, -1) if self._bytes(n, 1) <= PART_BYTES // 2), 1)
        room = max(PART_BYTES - self._key_bytes(key_heads), PART_BYTES // 2)
        return key_heads, min(max(room // self._query_bytes(key_heads), 1), self.queries)

    @property
    def peak(self) -> int:
        """The most bytes that this call or a smaller one takes, beside its queries and two copies of its result."""
        if (whole := self._bytes(self.key_heads, self.queries)) <= PART_BYTES:
            return whole
        return max(PART_BYTES, self._key_bytes(1) + max(PART_BYTES // 2, self._query_bytes(1)))

    def _bytes(self, key_heads: int, queries: int) -> int:
        return self._key_bytes(key_heads) + queries * self._query_bytes(key_heads)

    def _key_bytes(self, key_heads: int) -> int:
        """The keys and values, gathered, and repeated for each query head. Repeating a single head copies nothing."""
        group, is_fused = self.heads // self.key_heads, self.kernel == "fused"
        is_view = group == 1 or (key_heads == 1 and (is_fused or self.rows == 1)) or (is_fused and self.queries == 1)
        each = self.itemsize * (1 + group * (not is_view)) + self.is_quantized + 8 * group * (self.kernel == "math")
        return self.rows * self.keys * (key_heads * self.size * each + 32)  # and the indices that find them

    def _query_bytes(self, key_heads: int) -> int:
        """One query's mask, which SDPA makes additive and pads, and any scores that are written out."""
        score = {"fused": 0, "math": _MATH_SCORE, "eager": 8 + 2 * self.itemsize}[self.kernel]
        return self.rows * self.keys * (1 + 2 * self.itemsize + key_heads * self.heads // self.key_heads * score)
