"""Finds the reasoning efforts that a chat template knows."""

import re
from collections.abc import Callable, Sequence

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def known_efforts(render: Callable[[str], str], source: str) -> Sequence[str]:
    """`render` gives the prompt for an effort, or "" if the template refuses it.

    Some templates treat an effort that they don't know as their default. That one is told apart by being in the source.
    """
    unknown = render("unheard-of")
    known = [effort for effort in EFFORTS if render(effort) not in ("", unknown)]
    if not (known and unknown):
        return known or EFFORTS
    if defaults := [each for each in EFFORTS if re.search(f"['\"]{each}['\"]", source) and render(each) == unknown]:
        return known + defaults
    return [*known, *EFFORTS[: EFFORTS.index(known[0])], *EFFORTS[EFFORTS.index(known[-1]) + 1 :]]  # it may be any


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Of two that are as near, the higher."""
    wanted = EFFORTS.index(effort)
    return min(known, key=lambda each: (abs(EFFORTS.index(each) - wanted), -EFFORTS.index(each)))
