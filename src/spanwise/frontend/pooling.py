"""The front end of embedding models and rerankers: each input becomes a sequence that is all prefill."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from tokenizers import normalizers

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.pooling.model import most_positions
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.engine.batch import Output
from spanwise.engine.events import Accepted, Event, Failed, Finished, Pooled, Started
from spanwise.engine.request import AnyRequest, PoolingRequest
from spanwise.engine.sequence import Sequence
from spanwise.findings import refusal, unknown
from spanwise.frontend.failures import failure_of

_EXAMPLES = ("A bridge of several spans carries the road across the river, and each rests on two piers.", "A ford")


@dataclass(frozen=True, eq=False)
class Input:
    index: int  # in its request
    tokens: list[int]
    token_types: list[int] | None = None
    start: int = 0  # the tokens before this one are a prompt that pooling leaves out
    dimensions: int | None = None  # to which its embedding is shortened


class PoolingInputs:
    """Tokenizes a request's inputs as sentence-transformers does."""

    def __init__(self, checkpoint: Checkpoint, skeleton: Any, planned_context: int) -> None:
        """A text is cut to the model's own limit. If the plan has no room for that much, a longer one is refused."""
        assert checkpoint.pooling
        self.config, self._tokenizer = checkpoint.pooling, checkpoint.require_processor()
        self._vocabulary = embedding_rows(skeleton)
        self._max_length = min(filter(None, (checkpoint.context_limit, most_positions(skeleton))), default=None)
        self.context = min(planned_context, self._max_length or planned_context)
        if self.config.lower_case:
            _make_lower_case(self._tokenizer)

    def process(self, request: PoolingRequest) -> list[Input]:
        prompt = self._prompt(request.options.get("prompt_name"))
        start, dimensions = self._left_out(prompt), request.options.get("dimensions")
        inputs = []
        for index, given in enumerate(request.inputs):
            parts: Any = (given,) if isinstance(given, str) else given
            if parts and isinstance(parts[0], str):
                encoded = encode(self._tokenizer, (prompt + parts[0], *parts[1:]), self._max_length)
                inputs.append(Input(index, encoded["input_ids"], encoded.get("token_type_ids"), start, dimensions))
            else:
                inputs.append(Input(index, list(parts), dimensions=dimensions))
            self._check(inputs[-1], min(self.context, request.context or self.context))
        return inputs

    def examples(self) -> list[Input]:
        """A long input and a short one, each with the special tokens that the model expects."""
        rows = self._tokenizer(list(_EXAMPLES), truncation=True, max_length=self.context)["input_ids"]
        return [Input(index, tokens) for index, tokens in enumerate(rows)]

    def _prompt(self, name: str | None) -> str:
        prompts = self.config.prompts
        if name is None:
            return self.config.default_prompt
        if not prompts:
            raise refusal("usage", "this model has no prompts.", "leave prompt_name out")
        if name not in prompts:
            raise unknown("prompt", name, prompts)
        return prompts[name]

    def _left_out(self, prompt: str) -> int:
        """How many tokens pooling skips: the prompt's, with any special tokens before it."""
        pooling = self.config.pooling
        if not prompt or not pooling or pooling.include_prompt:
            return 0
        tokens = encode(self._tokenizer, (prompt,), self._max_length)["input_ids"]
        return len(tokens) - (tokens[-1] in self._tokenizer.all_special_ids)

    def _check(self, each: Input, context: int) -> None:
        name, length = f"input {each.index}", len(each.tokens)
        if length <= each.start:
            raise refusal("usage", f"{name} has no tokens.", "leave empty inputs out")
        if length > context:
            can_grow = length <= (self._max_length or length)
            fix = "shorten it" + f", or serve the model with --context {length} or more" * can_grow
            message = f"{name} has {length:,} tokens, and the context holds {context:,}."
            raise refusal("context-overflow", message, fix)
        if self._vocabulary and (highest := max(each.tokens)) >= self._vocabulary:
            message = f"{name} has the id {highest}, but the model's ids are 0 to {self._vocabulary - 1}."
            raise refusal("token-range", message, "send text, or the ids of this model's own tokenizer")


class Embedder(Protocol):
    """What the front end needs of the pooler."""

    dimensions: int

    def passes(self, inputs: Iterable[Input]) -> list[list[Input]]: ...

    def add(self, input: Input) -> Sequence: ...


@dataclass(eq=False)
class _Job:
    """An open request."""

    emit: Callable[[Event], None]
    passes: deque[list[Input]]  # that haven't been queued yet
    prompt_tokens: int
    queued: dict[int, tuple[Sequence, Input]] = field(default_factory=dict)  # by the sequence's id
    has_started: bool = False
    is_done: bool = False

    def start(self, cached_tokens: int) -> None:
        if not self.has_started:
            self.has_started = True
            self.emit(Started())


class PoolingFrontend:
    """A request has one forward pass's inputs in the scheduler at a time, so a large one holds no other up."""

    def __init__(self, inputs: PoolingInputs, pooler: Embedder, queue: Callable[..., None], debug: bool) -> None:
        """`queue` hands sequences to the scheduler."""
        self._inputs, self._pooler, self._queue, self._debug = inputs, pooler, queue, debug
        self._jobs: dict[int, _Job] = {}  # by the id of each queued sequence

    def add(self, request: AnyRequest, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Tokenize a request and queue it, or emit why not. Returns the function that cancels it."""
        try:
            inputs = self._inputs.process(self._checked(request))
        except Exception as error:
            emit(failure_of(error, self._debug))
            return lambda: None
        job = _Job(emit, deque(self._pooler.passes(inputs)), sum(len(each.tokens) for each in inputs))
        emit(Accepted())
        self._advance(job)
        return partial(self._end, job)

    def take(self, output: Output) -> None:
        if output.retry or not (job := self._jobs.pop(output.id, None)):
            return
        _, input = job.queued.pop(output.id)
        if isinstance(output.ending, Failed):
            self._end(job)
            job.emit(output.ending)
            return
        job.emit(Pooled(input.index, output.pooled))
        if not job.queued:
            self._advance(job)

    def _checked(self, request: AnyRequest) -> PoolingRequest:
        if not isinstance(request, PoolingRequest):
            raise refusal("usage", "this model only embeds or reranks.", "ask one that writes text")
        if (asked := request.options.get("dimensions") or 0) > self._pooler.dimensions:
            message = f"dimensions is {asked:,}, and this model's embeddings have {self._pooler.dimensions:,}."
            raise refusal("usage", message, "leave dimensions out")
        return request

    def _advance(self, job: _Job) -> None:
        """Queue the next pass's inputs, or finish the request."""
        if not job.passes:
            job.emit(Finished("stop", job.prompt_tokens, 0))
            return
        sequences = []
        for input in job.passes.popleft():
            sequences.append(sequence := self._pooler.add(input))
            sequence.on_start, job.queued[sequence.id], self._jobs[sequence.id] = job.start, (sequence, input), job
        if job.is_done:  # it was cancelled meanwhile
            self._end(job)
        self._queue(*sequences)

    def _end(self, job: _Job) -> None:
        """Any thread may call this."""
        job.is_done = True
        for sequence, _ in list(job.queued.values()):
            sequence.stop()
            self._jobs.pop(sequence.id, None)


def _make_lower_case(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        message = "the model sets do_lower_case, which Spanwise can apply only with a tokenizer.json."
        raise refusal("model-unsupported", message, "name a tokenizer that has one: --tokenizer PATH")
    backend = tokenizer.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def encode(tokenizer: Any, texts: tuple[str, ...], max_length: int | None) -> dict[str, list[int]]:
    """Tokenize a text or a pair of texts, and truncate it as transformers' "longest_first" does.

    A fast tokenizer isn't asked to cut a pair. It would join each piece that it cuts from one text with each from the
    other, which for two long texts takes gigabytes.
    """
    is_pair = len(texts) == 2
    batch = [texts if is_pair else texts[0]]  # outside a batch, an empty second text would be taken for none
    if not (max_length and is_pair and tokenizer.is_fast):
        encoded = tokenizer(batch, truncation=bool(max_length), max_length=max_length)
        return {name: rows[0] for name, rows in encoded.items()}
    encoded = tokenizer(batch, verbose=False)
    kept = _kept(encoded.sequence_ids(0), max_length, from_end=tokenizer.truncation_side == "left")
    return {name: [rows[0][position] for position in kept] for name, rows in encoded.items()}


def _kept(owners: list[int | None], max_length: int, from_end: bool) -> list[int]:
    """The positions of the tokens that stay. `owners` has each token's text, 0 or 1, or None for a special token."""
    special, first, second = ([at for at, owner in enumerate(owners) if owner == each] for each in (None, 0, 1))
    shorter, longer = sorted((first, second), key=len)
    if from_end:
        shorter, longer = shorter[::-1], longer[::-1]
    room = max(max_length - len(special), 0)
    shorter = shorter[: room // 2]
    return sorted(special + shorter + longer[: room - len(shorter)])
