"""Checks that `generate()`'s KV cache works across the stages, before any answer depends on it."""

from typing import Any

from spanwise.engine.failures import failure_of
from spanwise.engine.runners.agreement import ATTEMPTS, logits_error, tolerance_for
from spanwise.engine.runners.recording import language_model_of, record
from spanwise.engine.runners.trial import TRIAL_LENGTH, trial_tokens
from spanwise.planning.pipeline import uncuttable

_STEPS = 3


def check_cache_across_stages(model: Any, example: dict[str, Any], name: str, context: int) -> None:
    """Decode a few tokens with the cache, and compare the last logits with those of one prefill of them all."""

    def agrees(variant: int) -> bool:
        tokens = trial_tokens(min(max(context, _STEPS), TRIAL_LENGTH), variant)
        difference = logits_error(*(record(model, example, tokens, steps).logits[-1] for steps in (_STEPS, 1)))
        return difference <= tolerance_for(language_model_of(model), noise=difference)

    try:
        passed = any(map(agrees, range(ATTEMPTS)))
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        found = failure_of(error, debug=False).findings[0]
        if found.cause not in ("split-block", "unexpected"):
            raise
        raise uncuttable(name, found.message) from error
    if not passed:
        raise uncuttable(name, "with its cache spread over them, its logits change")
