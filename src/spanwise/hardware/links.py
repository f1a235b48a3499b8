"""Tests the links between GPUs, from a child process. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from spanwise.hardware.check_runner import CheckFailure, CheckRunner

RISK = "Testing the links between the GPUs. On a bad link this can hang a GPU, at worst until a reboot."


@dataclass(frozen=True)
class Link:
    source: int
    target: int
    status: Literal["ok", "corrupt", "hang", "untested"]
    detail: str = ""
    bandwidth: float | None = None  # bytes a second


def probe_links(
    runner: CheckRunner, pairs: Iterable[tuple[int, ...]], busy: Mapping[int, str] | None = None
) -> list[Link]:
    """Test each (source, target) pair of GPUs, but for those with a GPU in `busy`, which says how its use shows."""
    links = []
    for source, target in pairs:
        if signs := [f"GPU {end} is in use ({busy[end]})" for end in (source, target) if busy and end in busy]:
            links.append(Link(source, target, "untested", signs[0]))
            continue
        link = runner.run("spanwise.hardware.link_check:check_link", source, target)
        if isinstance(link, CheckFailure):
            detail = f"a copy hung ({link.reason})" if link.hung else f"a copy failed ({link.reason})"
            link = Link(source, target, "hang" if link.hung else "corrupt", detail)
        links.append(link)
    return links
