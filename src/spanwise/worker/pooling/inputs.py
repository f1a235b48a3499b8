"""Tokenizes a request's inputs as sentence-transformers does."""

from dataclasses import dataclass
from typing import Any

from tokenizers import normalizers

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.pooling.model import most_positions
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.engine.request import PoolingRequest
from spanwise.findings import refusal, unknown
from spanwise.worker.pooling.truncation import encode


@dataclass(frozen=True)
class Input:
    index: int  # in its request
    tokens: list[int]
    token_types: list[int] | None = None
    start: int = 0  # the tokens before this one are a prompt that pooling leaves out


class PoolingInputs:
    def __init__(self, checkpoint: Checkpoint, skeleton: Any, planned_context: int) -> None:
        """A text is cut to the model's own limit. If the plan has no room for that much, a longer one is refused."""
        assert checkpoint.pooling
        self._config, self._tokenizer = checkpoint.pooling, checkpoint.require_processor()
        self._vocabulary = embedding_rows(skeleton)
        self._max_length = min(filter(None, (checkpoint.context_limit, most_positions(skeleton))), default=None)
        self.context = min(planned_context, self._max_length or planned_context)
        if self._config.lower_case:
            _make_lower_case(self._tokenizer)

    def process(self, request: PoolingRequest) -> list[Input]:
        prompt = self._prompt(request.options.get("prompt_name"))
        start = self._left_out(prompt)
        inputs = []
        for index, given in enumerate(request.inputs):
            parts: Any = (given,) if isinstance(given, str) else given
            if parts and isinstance(parts[0], str):
                encoded = encode(self._tokenizer, (prompt + parts[0], *parts[1:]), self._max_length)
                inputs.append(Input(index, encoded["input_ids"], encoded.get("token_type_ids"), start))
            else:
                inputs.append(Input(index, list(parts)))
            self._check(inputs[-1])
        return inputs

    def _prompt(self, name: str | None) -> str:
        prompts = self._config.prompts
        if name is None:
            return self._config.default_prompt
        if not prompts:
            raise refusal("usage", "this model has no prompts.", "leave prompt_name out")
        if name not in prompts:
            raise unknown("prompt", name, prompts)
        return prompts[name]

    def _left_out(self, prompt: str) -> int:
        """How many tokens pooling skips: the prompt's, with any special tokens before it."""
        pooling = self._config.pooling
        if not prompt or not pooling or pooling.include_prompt:
            return 0
        tokens = encode(self._tokenizer, (prompt,), self._max_length)["input_ids"]
        return len(tokens) - (tokens[-1] in self._tokenizer.all_special_ids)

    def _check(self, each: Input) -> None:
        name, length = f"input {each.index}", len(each.tokens)
        if length <= each.start:
            raise refusal("usage", f"{name} has no tokens.", "leave empty inputs out")
        if length > self.context:
            can_grow = length <= (self._max_length or length)
            fix = "shorten it" + f", or serve the model with --context {length} or more" * can_grow
            message = f"{name} has {length:,} tokens, and the context holds {self.context:,}."
            raise refusal("context-overflow", message, fix)
        if self._vocabulary and (highest := max(each.tokens)) >= self._vocabulary:
            message = f"{name} has the id {highest}, but the model's ids are 0 to {self._vocabulary - 1}."
            raise refusal("token-range", message, "send text, or the ids of this model's own tokenizer")


def _make_lower_case(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        message = "the model sets do_lower_case, which Spanwise can apply only with a tokenizer.json."
        raise refusal("model-unsupported", message, "name a tokenizer that has one: --tokenizer PATH")
    backend = tokenizer.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
