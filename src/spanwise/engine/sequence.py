"""The state of one answer while it is generated."""

from collections.abc import Callable
from typing import Any, Literal

from spanwise.engine.detokenizer import Detokenizer
from spanwise.engine.events import Event, Failed, Finished, Logprob, TokenDelta
from spanwise.engine.input_processor import InputProcessor
from spanwise.engine.prompt import Prompt
from spanwise.engine.request import Request
from spanwise.engine.sampler import Sample, SamplingState
from spanwise.findings import refusal


class Sequence:
    """A prompt's tokens and those generated so far. It emits the request's events."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        input_processor: InputProcessor,
        generation_config: Any,
        served_context: int,
        emit: Callable[[Event], None],
    ) -> None:
        """`emit` sends an event to the client."""
        self.prompt, self.emit = prompt, emit
        self.tokens: list[int] = prompt.inputs["input_ids"][0].tolist()
        self.max_new_tokens = min(request.sampling.max_new_tokens or served_context, served_context - prompt.length)
        self.sampling = SamplingState(request.sampling, generation_config, self.tokens)
        self.cached_tokens = 0
        self.head = 0  # how many of the first tokens must be read in one step, as those up to a picture's end must
        self.position_shift: tuple[int, ...] = ()  # of later tokens, if a picture has fewer positions than tokens
        self.runs_alone = False
        self.failed = False
        self.done = False
        self._tokenizer = tokenizer = input_processor.tokenizer
        if unknown_tokens := [token for token in request.sampling.logit_bias if not 0 <= token < len(tokenizer)]:
            raise refusal("usage", f"logit_bias has the token {unknown_tokens[0]}, which the tokenizer doesn't.")

        is_chat = not isinstance(request.prompt, str)
        stop = (*request.sampling.stop, *(input_processor.stop if is_chat else ()))
        self._detokenizer = Detokenizer(tokenizer, stop, preceding=() if is_chat else self.tokens[-1:])
        model_eos = getattr(generation_config, "eos_token_id", None)
        # A stop string that is a special token is never decoded, so it has to be caught as a token.
        special = [tokenizer.convert_tokens_to_ids(text) for text in stop if text in tokenizer.added_tokens_encoder]
        self._end_tokens = {
            *(model_eos if isinstance(model_eos, list) else [model_eos]),
            tokenizer.eos_token_id,
            *special,
        }

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt.length

    def append(self, sample: Sample) -> None:
        """Take the next token, emit its text, and finish if the answer has ended."""
        token = sample.token
        self.tokens.append(token)
        self.sampling.generated[token] += 1
        if token not in self._end_tokens:
            delta = TokenDelta(self._detokenizer.add(token), self._logprob_of(sample))
            if delta.text or delta.logprob:
                self.emit(delta)
        if token in self._end_tokens or self._detokenizer.stopped:
            self._finish("stop")
        elif self.num_generated == self.max_new_tokens:
            self._finish("length" if self.max_new_tokens == self.sampling.params.max_new_tokens else "context")

    def cancel(self) -> None:
        """Any thread may call this."""
        self.done = True

    def fail(self, failure: Failed) -> None:
        if not self.done:
            self.emit(failure)
        self.done = self.failed = True

    def _finish(self, reason: Literal["stop", "length", "context"]) -> None:
        if rest := self._detokenizer.finish():
            self.emit(TokenDelta(rest))
        self.done = True
        self.emit(Finished(reason, self.prompt.length, self.num_generated, self.cached_tokens))

    def _logprob_of(self, sample: Sample) -> Logprob | None:
        if sample.logprob is None:
            return None
        others = tuple(Logprob(self._tokenizer.decode([token]), value) for token, value in sample.alternatives)
        return Logprob(self._tokenizer.decode([sample.token]), sample.logprob, others)
