"""Checks that `generate()`'s KV cache works across the stages, before any answer depends on it."""

from typing import Any

from spanwise.engine.failures import failure_of
from spanwise.engine.runners.agreement import logits_error, tolerance_for
from spanwise.engine.runners.recording import language_model_of, record
from spanwise.engine.runners.trial import LONG
from spanwise.planning.pipeline import uncuttable

_STEPS = 3


def check_cache_across_stages(model: Any, example: dict[str, Any], name: str, context: int) -> None:
    """Decode a few tokens with the cache, and compare the last logits with those of one prefill of them all."""
    tokens = LONG[: max(context, _STEPS)]
    try:
        cached, uncached = (record(model, example, tokens, steps).logits[-1] for steps in (_STEPS, 1))
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        found = failure_of(error, debug=False).findings[0]
        if found.cause not in ("split-block", "unexpected"):
            raise
        raise uncuttable(name, found.message) from error
    difference = logits_error(cached, uncached)
    if not difference <= tolerance_for(language_model_of(model), noise=difference):
        raise uncuttable(name, "with its cache spread over them, its logits change")
