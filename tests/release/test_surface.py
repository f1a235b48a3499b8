"""A program that was written against a release keeps working."""

from pathlib import Path

import pytest

from release import surface

pytestmark = pytest.mark.transformers4

RELEASES = [Path(__file__).with_name(commit) for commit in ("919b184", "0411e12")]


@pytest.mark.parametrize(
    "part",
    [
        surface.library,
        surface.flags,
        pytest.param(surface.command_output, marks=pytest.mark.slow),
        pytest.param(surface.routes, marks=pytest.mark.slow),
    ],
)
def test_nothing_that_was_released_is_gone(part):
    present = set(part())
    for release in RELEASES:
        released = set((release / f"{part.__name__}.txt").read_text().splitlines())
        assert released
        assert sorted(released - present) == []
