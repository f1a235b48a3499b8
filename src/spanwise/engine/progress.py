"""How far transformers has come with the weights, read from the progress bar that it would draw."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from transformers.utils import logging

from spanwise.engine.messages import Progress
from spanwise.patching import patched


def reporting_progress(report: Callable[[Progress], None]) -> AbstractContextManager[None]:
    bars = type(logging.tqdm)
    draw = bars.__call__

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        bar = draw(self, *args, **kwargs)
        is_weights = str(kwargs.get("desc")).startswith("Loading") and args and hasattr(args[0], "__len__")
        return _counting(bar, len(args[0]), report) if is_weights else bar

    return patched(bars, __call__=counted)


def _counting(bar: Any, total: int, report: Callable[[Progress], None]) -> Iterator[Any]:
    for done, item in enumerate(bar):
        if done % max(total // 50, 1) == 0:
            report(Progress("loading", done / total))
        yield item
