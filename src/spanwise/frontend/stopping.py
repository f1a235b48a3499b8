"""The tokens and strings that end an answer."""

from collections.abc import Iterable
from typing import Any

from spanwise.frontend.input_processor import InputProcessor
from spanwise.engine.request import Request


class Stops:
    """Those of one request: its own, and unless it has `ignore_eos`, the model's and the template's."""

    def __init__(self, request: Request, input_processor: InputProcessor, generation_config: Any) -> None:
        params, tokenizer, special = request.sampling, input_processor.tokenizer, input_processor.special_tokens
        own = () if params.ignore_eos else _own_stop_strings(request, input_processor, generation_config)
        self.strings = (*params.stop, *own)
        self.tokens = {*params.stop_token_ids, *_single_tokens(tokenizer, self.strings)}
        if not params.ignore_eos:
            self.tokens |= end_tokens(tokenizer, generation_config, ())
        # Those that stay in the answer's text.
        self.kept_strings: tuple[str, ...] = ()
        self.kept_tokens: set[int] = set()
        if params.include_stop_str_in_output:
            self.kept_strings = (*params.stop, *(text for text in own if text in special.values()))
            self.kept_tokens = self.tokens - (special.keys() if params.skip_special_tokens else set())


def end_tokens(tokenizer: Any, generation_config: Any, stop: Iterable[str]) -> set[int]:
    """The model's EOS tokens, and those that spell one of these stop strings."""
    model_eos = getattr(generation_config, "eos_token_id", None)
    tokens = {*(model_eos if isinstance(model_eos, list) else [model_eos]), tokenizer.eos_token_id}
    return {token for token in tokens if token is not None} | _single_tokens(tokenizer, stop)


def _single_tokens(tokenizer: Any, stop: Iterable[str]) -> set[int]:
    """A stop string that is a special token is never decoded, so it has to be caught as a token."""
    added = tokenizer.added_tokens_encoder if stop else {}
    return {added[text] for text in stop if text in added}


def _own_stop_strings(request: Request, input_processor: InputProcessor, generation_config: Any) -> tuple[str, ...]:
    """The model's and the template's. A constrained answer may have them in a string, so only their tokens end it."""
    stated = getattr(generation_config, "stop_strings", None) or ()
    stop = (stated,) if isinstance(stated, str) else tuple(stated)
    if request.is_chat:
        stop += (*input_processor.stop, *(input_processor.output_format.calls.stop if request.output.tools else ()))
    if request.output.is_constrained:
        stop = tuple(text for text in stop if text in input_processor.special_tokens.values())
    return stop
