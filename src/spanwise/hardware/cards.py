"""The notation for a machine made of known cards."""

import re
from dataclasses import replace

from spanwise.findings import SpanwiseError, refusal, unknown
from spanwise.hardware.card_table import CARDS, Card
from spanwise.utils.units import GiB, parse_size

MAX_GPUS = 64

_GROUP = re.compile(
    r"(?:(?P<count>\d+)\s*[x*\N{MULTIPLICATION SIGN}])?(?P<card>[^:]*)(?::(?P<memory>.*))?", re.I | re.S
)
_SIZE = re.compile(r"(?:[\s_-]|(?<=[AV]100))([1-9]\d*)\s?G(?:i?B)?\b", re.I)
# Words that don't tell one chip from another.
_FILLER = re.compile(
    r"nvidia|geforce|tesla|generation|blackwell|workstation|server|edition|with|max-q|design|gpu|active|sff|dgxs|-ls$|pcie|sxm\d?|hbm\de?|[\s_-]",
    re.I,
)


def parse_cards(notation: str) -> tuple[Card, ...]:
    """The cards in `"2xRTX4090"`, `"A100,2xT4"` or `"2xRTX4090:400MiB"`."""
    cards: list[Card] = []
    for group in notation.split(","):
        match = _GROUP.fullmatch(group.strip())
        assert match, "the pattern matches any text"
        if (card := known_card(name := match["card"].strip())) is None:
            raise _unknown_card(name)
        if match["memory"] is not None:
            card = replace(card, memory=parse_size(match["memory"]))
        count = int(match["count"] or 1)
        if not 1 <= count <= MAX_GPUS - len(cards):
            raise refusal("usage", f"can't simulate {group.strip()!r}: a machine has from 1 to {MAX_GPUS} GPUs.")
        cards += [card] * count
    return tuple(cards)


def known_card(name: str) -> Card | None:
    """The card for a name such as "A100-40GB", "4070 Ti Super" or "NVIDIA A100-SXM4-80GB"."""
    model, size = _model(name).lower(), _SIZE.search(name)
    known = [
        card
        for card in CARDS
        if _model(card.name).lower() in (f"{kind}{model}" for kind in ("", "rtx", "gtx", "quadro"))
    ]
    if not known:
        return None
    if "pcie" in name.lower():  # such a model may be much slower
        known.sort(key=lambda card: "pcie" not in card.name.lower())
    memory = int(size[1]) * GiB if size else known[0].memory
    advertised = (card for card in known if abs(card.memory - memory) < memory / 12)  # a little of it is set aside
    return next(advertised, replace(known[0], name=name, memory=memory))


def _model(name: str) -> str:
    return _FILLER.sub("", _SIZE.sub("", name))


def _unknown_card(name: str) -> SpanwiseError:
    [finding] = unknown("card", name, dict.fromkeys(_model(card.name) for card in CARDS)).findings
    return SpanwiseError(
        replace(finding, fix=f"{finding.fix}; or a card of its generation with its memory: RTX4090:16GiB")
    )
