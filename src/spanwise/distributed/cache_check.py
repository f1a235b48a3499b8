"""Checks that `generate()`'s KV cache works across the stages, before any answer depends on it."""

from typing import Any

from spanwise.frontend.failures import failure_of
from spanwise.planning.pipeline import uncuttable
from spanwise.runtime.cache_check import cache_agrees


def check_cache_across_stages(model: Any, example: dict[str, Any], name: str, context: int) -> None:
    try:
        passed = cache_agrees(model, example, context)
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        found = failure_of(error, debug=False).findings[0]
        if found.cause not in ("split-block", "remote-code", "unexpected"):
            raise
        raise uncuttable(name, found.message) from error
    if not passed:
        raise uncuttable(name, "with its cache spread over them, its logits change")
