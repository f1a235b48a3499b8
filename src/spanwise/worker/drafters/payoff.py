"""Whether speculation pays, from how often guesses have come true and how long steps have taken."""

import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from statistics import median_low

_MEMORY = 0.97  # what each further guess leaves of the weight of the earlier ones
_FIRST_RIGHT, _FIRST_MADE = 1.0, 2.0  # before any has been judged
_TIMINGS, _FEWEST_TIMINGS = 5, 2
_HOPED_COST = 0.05  # of a drafted token, as a share of a plain step, until that has been timed
_MARGIN = 1.1


class Payoff:
    def __init__(self) -> None:
        self._guesses: defaultdict[int, tuple[float, float]] = defaultdict(lambda: (_FIRST_RIGHT, _FIRST_MADE))
        self._seconds: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))

    def judge(self, classes: Sequence[int], draft: Sequence[int], actual: Sequence[int]) -> None:
        """A guess after a wrong one says nothing."""
        for kind, guess, token in zip(classes, draft, actual, strict=False):
            right, made = self._guesses[kind]
            self._guesses[kind] = right * _MEMORY + (guess == token), made * _MEMORY + 1
            if guess != token:
                break

    def note_time(self, rows: int, length: int, seconds: float) -> None:
        """Of a step with drafts of `length`, their making included. 0 is a plain one."""
        self._seconds[rows.bit_length(), length].append(seconds)

    def best_length(self, outlooks: Sequence[Sequence[int]], lengths: Sequence[int]) -> int:
        """The length of draft that promises the most tokens a second, or 0."""
        if (plain := self._time(len(outlooks), 0)) is None:
            return 0

        def speed(length: int) -> float:
            accepted = sum(self._expected(classes[:length]) for classes in outlooks) / len(outlooks)
            seconds = self._time(len(outlooks), length) or plain * (1 + _HOPED_COST * length)
            return (1 + accepted) / seconds / (_MARGIN if length else 1)

        return max([0, *lengths], key=speed)

    def _expected(self, classes: Sequence[int]) -> float:
        return sum(accumulate((operator.truediv(*self._guesses[kind]) for kind in classes), operator.mul))

    def _time(self, rows: int, length: int) -> float | None:
        timings = self._seconds[rows.bit_length(), length]
        return median_low(timings) if len(timings) >= _FEWEST_TIMINGS else None
