"""Checks that `generate()`'s KV cache works across the ranks, before any answer depends on it."""

from collections.abc import Callable
from typing import Any

from spanwise.findings import SpanwiseError
from spanwise.frontend.failures import failure_of
from spanwise.planning.pipeline import uncuttable
from spanwise.runtime.cache_check import cache_agrees


def check_cache_across_stages(
    model: Any,
    example: dict[str, Any],
    name: str,
    context: int,
    refuse: Callable[[str, str], SpanwiseError] = uncuttable,
) -> None:
    """`refuse` makes the error from the model's name and the reason."""
    try:
        passed = cache_agrees(model, example, context)
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        found = failure_of(error, debug=False).findings[0]
        if found.cause not in ("split-block", "remote-code", "unexpected"):
            raise
        raise refuse(name, found.message) from error
    if not passed:
        raise refuse(name, "with its cache spread over the ranks, its logits change")
