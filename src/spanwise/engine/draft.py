"""One answer while it is being written: from each step's logits to events, until it ends."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from spanwise.engine.messages import Event, Failed, Finished, Logprob, Piece, Request
from spanwise.engine.prompts import Prompt, Prompter
from spanwise.engine.sampler import Sampler
from spanwise.engine.text import TextStream
from spanwise.findings import refusal

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class Draft:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        prompter: Prompter,
        settings: Any,
        context: int,
        emit: Callable[[Event], None],
    ) -> None:
        """`settings` is the model's generation config."""
        self.request, self.prompt, self.emit = request, prompt, emit
        self.tokens: list[int] = prompt.inputs["input_ids"][0].tolist()
        self.room = min(request.sampling.max_new_tokens or context, context - prompt.length)
        self.sampler = Sampler(request.sampling, settings, self.tokens)
        self.reused = 0
        self.done = False  # also set from another thread, to cancel
        self._tokenizer = tokenizer = prompter.tokenizer
        if strangers := [token for token in request.sampling.logit_bias if not 0 <= token < len(tokenizer)]:
            raise refusal("usage", f"logit_bias has the token {strangers[0]}, which the tokenizer doesn't.")

        is_chat = not isinstance(request.prompt, str)
        stop = (*request.sampling.stop, *(prompter.stop if is_chat else ()))
        self._text = TextStream(tokenizer, stop, after=() if is_chat else self.tokens[-1:])
        own = getattr(settings, "eos_token_id", None)
        # A stop string that is a special token is never decoded, so it has to be caught as a token.
        special = [tokenizer.convert_tokens_to_ids(text) for text in stop if text in tokenizer.added_tokens_encoder]
        self._end_tokens = {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *special}

    @property
    def written(self) -> int:
        return len(self.tokens) - self.prompt.length

    def advance(self, logits: torch.Tensor, likeliest: int | None = None) -> int:
        token = likeliest if likeliest is not None and self.sampler.takes_the_likeliest else self.sampler.choose(logits)
        self.tokens.append(token)
        if token not in self._end_tokens:
            piece = Piece(self._text.add(token), self._logprob(logits, token))
            if piece.text or piece.logprob:
                self.emit(piece)
        if token in self._end_tokens or self._text.stopped:
            self._finish("stop")
        elif self.written == self.room:
            self._finish("length" if self.room == self.request.sampling.max_new_tokens else "context")
        return token

    def fail(self, failure: Failed) -> None:
        self.done = True
        self.emit(failure)

    def _finish(self, reason: Literal["stop", "length", "context"]) -> None:
        if rest := self._text.finish():
            self.emit(Piece(rest))
        self.done = True
        self.emit(Finished(reason, self.prompt.length, self.written, self.reused))

    def _logprob(self, logits: torch.Tensor, token: int) -> Logprob | None:
        """The model's own, before penalties and temperature."""
        if self.request.sampling.logprobs is None:
            return None
        logprobs = logits.float().log_softmax(0).clamp(min=_LEAST_LOGPROB)
        values, tokens = (part.tolist() for part in logprobs.topk(self.request.sampling.logprobs))
        others = tuple(
            Logprob(self._tokenizer.decode([other]), value) for other, value in zip(tokens, values, strict=True)
        )
        return Logprob(self._tokenizer.decode([token]), float(logprobs[token]), others)
