"""Takes the clock out of speculation, for tests."""

from spanwise.utils.scoped import patched
from spanwise.worker.speculation.speculator import Payoff


def fixed_depth(depth):
    """Within this, each step that can have drafts has the deepest of the drafter's depths up to `depth`."""

    def best_length(self, groups_by_row, lengths):
        return max((each for each in lengths if each <= depth), default=0) * any(groups_by_row)

    return patched(Payoff, best_length=best_length)
