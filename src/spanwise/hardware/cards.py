"""The cards that Spanwise knows by name, and the notation for a machine made of them."""

import re
from dataclasses import dataclass, replace

from spanwise.findings import refusal, unknown
from spanwise.utils.units import MiB, parse_size

MAX_GPUS = 64


@dataclass(frozen=True)
class Card:
    name: str
    memory: int
    capability: tuple[int, int]
    unified: bool = False  # its memory is the host's


CARDS = {
    "GTX1080Ti": Card("NVIDIA GeForce GTX 1080 Ti", 11264 * MiB, (6, 1)),
    "P40": Card("Tesla P40", 24576 * MiB, (6, 1)),
    "P100": Card("Tesla P100-PCIE-16GB", 16384 * MiB, (6, 0)),
    "V100": Card("Tesla V100-PCIE-32GB", 32768 * MiB, (7, 0)),
    "V100-16GB": Card("Tesla V100-PCIE-16GB", 16384 * MiB, (7, 0)),
    "T4": Card("Tesla T4", 15360 * MiB, (7, 5)),
    "RTX2080Ti": Card("NVIDIA GeForce RTX 2080 Ti", 11264 * MiB, (7, 5)),
    "RTX3060": Card("NVIDIA GeForce RTX 3060", 12288 * MiB, (8, 6)),
    "RTX3080": Card("NVIDIA GeForce RTX 3080", 10240 * MiB, (8, 6)),
    "RTX3090": Card("NVIDIA GeForce RTX 3090", 24576 * MiB, (8, 6)),
    "A10": Card("NVIDIA A10", 23028 * MiB, (8, 6)),
    "A40": Card("NVIDIA A40", 46068 * MiB, (8, 6)),
    "A5000": Card("NVIDIA RTX A5000", 24564 * MiB, (8, 6)),
    "A6000": Card("NVIDIA RTX A6000", 49140 * MiB, (8, 6)),
    "A100": Card("NVIDIA A100 80GB PCIe", 81920 * MiB, (8, 0)),
    "A100-40GB": Card("NVIDIA A100-PCIE-40GB", 40960 * MiB, (8, 0)),
    "L4": Card("NVIDIA L4", 23034 * MiB, (8, 9)),
    "L40S": Card("NVIDIA L40S", 46068 * MiB, (8, 9)),
    "RTX4080": Card("NVIDIA GeForce RTX 4080", 16376 * MiB, (8, 9)),
    "RTX4090": Card("NVIDIA GeForce RTX 4090", 24564 * MiB, (8, 9)),
    "H100": Card("NVIDIA H100 80GB HBM3", 81559 * MiB, (9, 0)),
    "H200": Card("NVIDIA H200", 143771 * MiB, (9, 0)),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", 32607 * MiB, (12, 0)),
    "GB10": Card("NVIDIA GB10", 124610 * MiB, (12, 1), unified=True),
}

_GROUP = re.compile(
    r"(?:(?P<count>\d+)\s*[x*\N{MULTIPLICATION SIGN}])?(?P<card>[^:]*)(?::(?P<memory>.*))?", re.I | re.S
)


def parse_cards(notation: str) -> tuple[Card, ...]:
    """The cards in `"2xRTX4090"`, `"A100,2xT4"` or `"2xRTX4090:400MiB"`."""
    by_name = {_plain(name): card for name, card in CARDS.items()}
    cards: list[Card] = []
    for group in notation.split(","):
        match = _GROUP.fullmatch(group.strip())
        assert match, "the pattern matches any text"
        card = by_name.get(_plain(match["card"]))
        if card is None:
            raise unknown("card", match["card"].strip(), CARDS)
        if match["memory"] is not None:
            card = replace(card, memory=parse_size(match["memory"]))
        count = int(match["count"] or 1)
        if not 1 <= count <= MAX_GPUS - len(cards):
            raise refusal("usage", f"can't simulate {group.strip()!r}: a machine has from 1 to {MAX_GPUS} GPUs.")
        cards += [card] * count
    return tuple(cards)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
