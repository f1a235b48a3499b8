"""Takes the clock out of speculation, for tests."""

from contextlib import contextmanager

from spanwise.utils.scoped import patched
from spanwise.worker.speculation.depth import DepthPolicy


@contextmanager
def fixed_depth(depth):
    """Within this, each step that can have drafts has the deepest of the drafter's depths up to `depth`."""

    def choose(self, groups, depths):
        return max((each for each in depths if each <= depth), default=0) * any(groups.values())

    with patched(DepthPolicy, choose=choose, own_depth=lambda self, sequence, groups: len(groups)):
        yield
