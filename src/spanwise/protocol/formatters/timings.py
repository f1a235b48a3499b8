"""llama.cpp's `timings`, from which llama-swap and chat front ends show an answer's speed."""

from spanwise.engine.events import Finished
from spanwise.protocol.formatters.base import Json


def timings_of(finished: Finished) -> Json:
    """`prompt_n` is what the prefix cache didn't have. The first new token comes from prefill, so no rate counts it."""
    computed = finished.prompt_tokens - finished.cached_tokens
    drafted, accepted = finished.acceptance.draft_tokens, finished.acceptance.accepted_tokens
    return {
        "cache_n": finished.cached_tokens,
        **_phase("prompt", computed, computed, finished.prefill_seconds),
        **_phase("predicted", finished.new_tokens, finished.new_tokens - 1, finished.decode_seconds),
        **({"draft_n": drafted, "draft_n_accepted": accepted} if drafted else {}),
    }


def _phase(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    has_rate = timed_tokens > 0 and seconds > 0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed_tokens if has_rate else 0.0,
        f"{name}_per_second": timed_tokens / seconds if has_rate else 0.0,
    }
