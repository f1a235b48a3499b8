"""Writes one answer with the model's own `generate()`."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from spanwise.engine.messages import Event, Finished, Request, Sampling
from spanwise.engine.prompts import Prompter
from spanwise.engine.text import TextStream
from spanwise.findings import Finding
from spanwise.runtime.ferry import map_tensors
from spanwise.units import counted


class Writer:
    def __init__(self, model: Any, prompter: Prompter, context: int) -> None:
        self.model, self.prompter, self.context = model, prompter, context

    def answer(self, request: Request, emit: Callable[[Event], None], cancelled: Callable[[], bool]) -> None:
        sampling = request.sampling
        prompt = self.prompter.fit(request.messages, self.context, sampling.max_new_tokens)
        if prompt.dropped_turns:
            dropped = counted(prompt.dropped_turns, "turn")
            message = (
                f"the context of {self.context:,} tokens is full, so the model no longer sees the oldest {dropped}."
            )
            emit(Finding("context-overflow", message, severity="note"))
        if prompt.dropped_images:
            emit(
                Finding("image", "this model takes one picture at a time, so it sees only the newest.", severity="note")
            )
        room = min(sampling.max_new_tokens, self.context - prompt.length)
        stop = (*sampling.stop, *self.prompter.stop)
        end_tokens = self._end_tokens(stop)
        watch = _Watch(TextStream(self.prompter.tokenizer, stop), end_tokens, emit, cancelled)
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        self.model.generate(
            **map_tensors(prompt.inputs, lambda t: t.to(self.model.dtype) if t.is_floating_point() else t),
            **_generate_arguments(sampling),
            **({"eos_token_id": end_tokens, "pad_token_id": end_tokens[0]} if end_tokens else {}),
            max_new_tokens=room,
            num_beams=1,
            stopping_criteria=StoppingCriteriaList([watch]),
        )
        if rest := watch.text.finish():
            emit(rest)
        reason: Any = watch.reason or ("length" if room == sampling.max_new_tokens else "context")
        emit(Finished(reason, prompt.length, watch.count))

    def _end_tokens(self, stop: tuple[str, ...]) -> list[int]:
        """The model's, the tokenizer's, and any stop string that is a special token and so is never decoded."""
        tokenizer = self.prompter.tokenizer
        own = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        special = [index for index, token in tokenizer.added_tokens_decoder.items() if str(token) in stop]
        tokens = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *special]
        return [token for token in dict.fromkeys(tokens) if token is not None]


class _Watch(StoppingCriteria):
    """Sees each token as it is chosen."""

    def __init__(
        self, text: TextStream, end_tokens: list[int], emit: Callable[[Event], None], cancelled: Callable[[], bool]
    ) -> None:
        self.text, self.end_tokens, self.emit, self.cancelled = text, end_tokens, emit, cancelled
        self.count = 0
        self.reason: Any = None

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        if self.reason is None:
            self.count += 1
            token = int(input_ids[0, -1])
            if token not in self.end_tokens and (piece := self.text.add(token)):
                self.emit(piece)
            if token in self.end_tokens or self.text.stopped:
                self.reason = "stop"
            elif self.cancelled():
                self.reason = "cancelled"
        return input_ids.new_full((1,), self.reason is not None, dtype=torch.bool)


def _generate_arguments(sampling: Sampling) -> dict[str, Any]:
    shaping = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
    arguments = {name: value for name, value in shaping.items() if value is not None}
    if sampling.temperature is not None and sampling.temperature < 1e-5:
        arguments = {"do_sample": False}
    elif arguments:
        arguments["do_sample"] = True
    if sampling.repetition_penalty is not None:
        arguments["repetition_penalty"] = float(sampling.repetition_penalty)
    return arguments
