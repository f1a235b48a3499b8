"""The executor of embedding models and rerankers: one forward pass for each input, and no KV cache."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from spanwise.checkpoint.pooling.config import PoolingConfig
from spanwise.checkpoint.pooling.head import Normalize, activation_named
from spanwise.engine.batch import Batch, CacheSize, Output, StepLimits
from spanwise.engine.events import Failed
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence, Span
from spanwise.findings import Finding, summary
from spanwise.frontend.failures import failure_of
from spanwise.frontend.pooling import Input, PoolingInputs
from spanwise.planning.plan import Plan
from spanwise.runtime.nan_tracker import NanReport
from spanwise.verify import is_fatal, relative_error, tolerance_for

MAX_ROWS = 256
_SMALLEST_BUCKET = 32


def load_head(config: PoolingConfig) -> nn.Sequential:
    """The modules that follow pooling."""
    activation = [activation_named(config.activation)] if config.activation else []
    return nn.Sequential(*(module.load() for module in config.head), *activation)


class Pooler:
    """Pooling and the head run on the CPU in float32, so a GPU holds only what the plan has traced."""

    def __init__(
        self,
        model: Any,
        head: nn.Sequential,
        inputs: PoolingInputs,
        plan: Plan,
        notify: Callable[[Finding], None],
        debug: bool = False,
    ) -> None:
        self._model, self._head, self._config, self._dtype, self._debug = model, head, inputs.config, plan.dtype, debug
        self._pad_token = max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT's wrapper
        self._takes_token_types = "token_type_ids" in inspect.signature(base.forward).parameters
        self._inputs: dict[int, Input] = {}  # by the id of their sequence
        self._ids = itertools.count()

        examples, context = inputs.examples(), inputs.context
        self.dimensions = self._embed(examples[:1]).shape[1]
        if reason := self._why_unbatchable(examples):
            notify(Finding("batching", f"this model reads one input at a time, because {reason}.", severity="note"))
        self.limits = StepLimits(
            context=context + 1,
            prefill_tokens=plan.batch * plan.context,
            atomic_tokens=context,
            chunks=False,
            sequences=1 if reason else MAX_ROWS,
        )

    def new_scheduler(self) -> Scheduler:
        return Scheduler(CacheSize(), self.limits)

    def add(self, input: Input) -> Sequence:
        """Make the scheduler's record of an input. Other threads may do this while one runs steps."""
        self._inputs[number := next(self._ids)] = input
        return Sequence(number, input.tokens, max_new_tokens=0, spans=(Span(0, len(input.tokens)),))

    def passes(self, inputs: Iterable[Input]) -> list[list[Input]]:
        """Group inputs of similar length, longest first. With its padding, each group fits in the planned memory."""
        passes, longest_first = [], sorted(inputs, key=lambda each: -len(each.tokens))
        for bucket, group in itertools.groupby(longest_first, self._bucket):
            rows = min(max(self.limits.prefill_tokens // bucket, 1), self.limits.sequences)
            members = list(group)
            passes += [members[start : start + rows] for start in range(0, len(members), rows)]
        return passes

    def execute(self, batch: Batch) -> Callable[[], list[Output]]:
        for number in batch.ended:
            del self._inputs[number]
        return partial(self._run, batch)

    def _bucket(self, input: Input) -> int:
        """Its length, rounded up to a power of two."""
        length = max(len(input.tokens), _SMALLEST_BUCKET)
        return min(1 << (length - 1).bit_length(), self.limits.atomic_tokens)

    @torch.inference_mode()
    def _run(self, batch: Batch) -> list[Output]:
        ids = {self._inputs[row.id]: row.id for row in batch.rows}
        suspects = [[self._inputs[row.id]] for row in batch.rows if row.is_isolated]
        others = self.passes(self._inputs[row.id] for row in batch.rows if not row.is_isolated)
        return [output for inputs in (*suspects, *others) for output in self._outputs(inputs, ids)]

    def _outputs(self, inputs: list[Input], ids: dict[Input, int]) -> list[Output]:
        """The inputs of a pass that raises are run again one by one, so that only the request at fault fails."""
        try:
            results = self._embed(inputs)
        except Exception as error:
            if is_fatal(error):
                raise
            if inputs[1:]:
                return [Output(ids[each], retry="isolated") for each in inputs]
            return [Output(ids[inputs[0]], ending=failure_of(error, self._debug))]
        return [self._output(ids[each], each, result) for each, result in zip(inputs, results, strict=True)]

    def _output(self, number: int, input: Input, result: Tensor) -> Output:
        if not result.isfinite().all():
            return Output(number, ending=Failed((_not_finite(input, self._dtype),)))
        if input.dimensions:
            result = result[: input.dimensions]
            if self._head and isinstance(self._head[-1], Normalize):
                result = self._head[-1](result)
        return Output(number, ending="stop", pooled=result.numpy().astype("<f4").tobytes())

    def _embed(self, inputs: list[Input]) -> Tensor:
        """An embedding or a score for each input."""
        return self._head(self._pool(inputs))[:, : self._config.dimensions]

    def _pool(self, inputs: list[Input]) -> Tensor:
        """What the head is given. Padding is on the right, where it moves no token's position."""
        arguments = {
            "input_ids": _padded([each.tokens for each in inputs], self._pad_token),
            "attention_mask": _padded([[1] * len(each.tokens) for each in inputs]),
        }
        if self._takes_token_types and any(each.token_types for each in inputs):
            arguments["token_type_ids"] = _padded([each.token_types or [0] * len(each.tokens) for each in inputs])
        with NanReport().in_place_of_errors():
            output = self._model(**arguments, return_dict=True)
        if (pool := self._config.pooling) is None:
            return output.logits.float()
        pairs = zip(output.last_hidden_state, inputs, strict=True)
        return torch.stack([pool(states[: len(each.tokens)], each.start) for states, each in pairs])

    def _why_unbatchable(self, examples: list[Input]) -> str | None:
        """Check that padding changes no result. The error is relative to at least 1, as a lone logit may be near 0."""
        alone = torch.cat([self._pool([each]) for each in examples])
        try:
            together = self._pool(examples)
        except Exception as error:
            if is_fatal(error):
                raise
            return f"a batch fails ({summary(error)})"
        difference = relative_error(together, alone, floor=1)
        is_same = difference <= tolerance_for(self._model, noise=0)
        return None if is_same else f"padding changes its results by {difference:.2%}"


def _padded(rows: list[list[int]], value: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def _not_finite(input: Input, dtype: str) -> Finding:
    message = f"the result for input {input.index} is infinite or NaN."
    if dtype == "float16":
        return Finding("fp16-overflow", f"{message} float16 holds numbers only up to 65504.", "--dtype float32")
    return Finding("non-finite", message, "check the checkpoint against its source")
