"""Watches the model's own `generate()`, to learn how it calls the forward pass and what logits it gets."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.runtime.generation_config import plain_decoding
from spanwise.verify import logits_error

ORDINARY_TOKEN = 10  # in any vocabulary
CACHE_NAMES = ("cache", "past_key_values")
_NUDGED_EVERY = 8  # which moves an embedding about as far as one rounding of all its numbers


@dataclass
class Recording:
    logits: list[Tensor] = field(default_factory=list)  # of each step
    last_call: dict[str, Any] = field(default_factory=dict)  # the forward pass's keyword arguments
    cache: Any = None


def is_per_token(name: str) -> bool:
    """Whether one of a prompt's inputs is known to have an entry for each token."""
    return name in ("input_ids", "attention_mask", "position_ids") or name.endswith("token_type_ids")


def trial_tokens(length: int, variant: int = 0) -> list[int]:
    return [ORDINARY_TOKEN + (length + variant + 7 * index) % 40 for index in range(length)]


def language_model_of(model: Any) -> Any:
    """The module that has the language head: the model itself, or the language model inside it."""
    inner = getattr(model, "language_model", None)
    return inner if hasattr(inner, "generate") else model


def forcing(token: int, scores: Tensor) -> Tensor:
    """Scores like these, from which `generate()` can choose only `token`."""
    forced = torch.full_like(scores, -math.inf)
    forced[0, token] = 0
    return forced


def force_next(output: Any, token: int) -> None:
    """Replace a forward pass's logits. A logits processor would do, but some models' `generate()` drops them."""
    output.logits = forcing(token, output.logits[:, -1])[:, None]


def record(
    model: Any, example: dict[str, Any], tokens: list[int], steps: int, outer: bool = False, **settings: Any
) -> Recording:
    """Generate for `steps` steps, the last of which reads the last of `tokens`. The others are the prompt.

    `example` has the inputs of some text prompt, whose further entries, such as token types, this prompt gets too.
    The language model's calls are recorded. With `outer`, they are made by any model that is wrapped around it.
    `settings` are for `generate()`.
    """
    recording, length, inner = Recording(), len(tokens) - steps + 1, language_model_of(model)
    caller = model if outer else inner
    further = {name: value for name, value in example.items() if caller is model and is_per_token(name)}
    inputs = {name: value[:, -1:].repeat_interleave(length, dim=1) for name, value in further.items()}
    inputs |= {"input_ids": torch.tensor([tokens[:length]]), "attention_mask": torch.ones(1, length, dtype=torch.long)}

    def note(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        recording.logits.append(output.logits[0, -1].float().cpu())
        recording.last_call = kwargs
        recording.cache = next((each[name] for each in (output, kwargs) for name in CACHE_NAMES if name in each), None)
        force_next(output, tokens[min(length + len(recording.logits), len(tokens)) - 1])

    with inner.register_forward_hook(note, with_kwargs=True):
        caller.generate(**inputs, **plain_decoding(model), **settings, max_new_tokens=steps, eos_token_id=None)
    return recording


def rounding_noise(model: Any, example: dict[str, Any], tokens: list[int]) -> float:
    """How far rounding alone moves the logits of one prefill. No KV cache has a part in it.

    A change in the last bit of some embeddings makes every later result round its own way, as other kernels would.
    """

    def nudge(module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        nudged = output.clone()
        nudged[..., ::_NUDGED_EVERY] *= 1 + torch.finfo(output.dtype).eps
        return nudged

    plain = record(model, example, tokens, 1).logits[0]
    with ExitStack() as hooks:
        for table in (each for each in language_model_of(model).modules() if isinstance(each, nn.Embedding)):
            hooks.enter_context(table.register_forward_hook(nudge))
        return logits_error(record(model, example, tokens, 1).logits[0], plain)
