"""The start-up trial: a model is batched only as far as its batched logits are those of its own `generate()`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spanwise.engine.cache.kv_cache import KVCache
from spanwise.engine.cache.spec import Unbatchable, spec_of
from spanwise.engine.runners.agreement import logits_error, tolerance_for
from spanwise.engine.runners.convention import CallConvention
from spanwise.engine.runners.executor import Executor
from spanwise.engine.runners.model_runner import ModelRunner
from spanwise.engine.runners.recording import language_model_of, record
from spanwise.engine.scheduling.metadata import AttentionMetadata, CacheSize, RowMetadata, pages_for

# Two sequences, whose last two tokens are decoded. No head count or head size is likely to be the longer one's length.
LONG, SHORT = [10 + 7 * index % 40 for index in range(23)], [49 - 3 * index for index in range(9)]
_SEQUENCES, _DECODED = (LONG, SHORT), 2
_PAGES = pages_for(len(LONG))


class Trial:
    """Making one runs the essential part, and raises `Unbatchable` or whatever the model's code does."""

    def __init__(self, model: Any, example: dict[str, Any], executor: Executor) -> None:
        inner = language_model_of(model)
        recordings = [record(model, example, tokens, _DECODED + 1) for tokens in _SEQUENCES]
        if any(len(recording.logits) != _DECODED + 1 for recording in recordings):
            raise Unbatchable("its generate() doesn't call its forward pass")
        self._expected = [torch.stack(recording.logits) for recording in recordings]
        spec = spec_of(recordings[0].cache, len(LONG))
        convention = CallConvention(inner, recordings[0].last_call, len(LONG) - 1, spec.has_keys)
        del recordings
        noise = logits_error(record(model, example, LONG, 1).logits[0], self._expected[0][-1])
        self.tolerance = tolerance_for(inner, noise)
        self.is_causal = noise <= self.tolerance  # a prompt's tokens don't attend to later ones
        size = CacheSize(dict.fromkeys(spec.windows, len(_SEQUENCES) * _PAGES), len(_SEQUENCES))
        self.runner = ModelRunner(model, convention, KVCache(spec, size), executor)
        self._read_prompts()
        if not self._decodes():
            raise Unbatchable("padding a sequence in a batch changes its logits")

    def takes_chunks(self) -> bool:
        """Whether a prompt may be read in parts, and beside others."""
        long, short = (len(tokens) - _DECODED for tokens in _SEQUENCES)
        try:
            self._step({0: 0, 1: 0}, 4)
            self._step({0: 4}, long - short)
            return self._agrees(self._step({0: long - short + 4, 1: 4}, short - 4), 0) and self._decodes()
        except (RuntimeError, ValueError, AssertionError, Unbatchable):  # code that expects one token after a prompt
            return False

    def longest_batched(self, context: int) -> int:
        """The longest sequence that may be in a batch. A few models treat all the rows of a wider one otherwise."""
        self._read_prompts()
        length, start = min(context, _rope_limit(self.runner.language_model.config) or context), len(SHORT) - _DECODED
        row = replace(self._row(1, start), state_to=None)
        while length > len(LONG):
            logits = self.runner.forward([[SHORT[start]]], AttentionMetadata((row,), 1, length - start - 1))
            if logits_error(logits[0], self._expected[1][1]) <= self.tolerance:
                break
            length //= 2
        return length

    def _read_prompts(self) -> None:
        for index, tokens in enumerate(_SEQUENCES):
            if (
                not logits_error(self._step({index: 0}, len(tokens) - _DECODED)[0], self._expected[index][0])
                <= self.tolerance
            ):
                raise Unbatchable("its logits change with the cache that it is given")

    def _decodes(self) -> bool:
        starts = [
            {index: len(each) - _DECODED + step for index, each in enumerate(_SEQUENCES)} for step in range(_DECODED)
        ]
        return all(self._agrees(self._step(each, 1), step) for step, each in enumerate(starts, 1))

    def _agrees(self, logits: Tensor, step: int) -> bool:
        return logits_error(logits, torch.stack([each[step] for each in self._expected])) <= self.tolerance

    def _step(self, starts: dict[int, int], count: int) -> Tensor:
        """Read `count` tokens of some of the sequences, each from its start."""
        tokens = [_SEQUENCES[index][start : start + count] for index, start in starts.items()]
        return self.runner.forward(tokens, AttentionMetadata(tuple(self._row(*each) for each in starts.items()), count))

    def _row(self, index: int, start: int) -> RowMetadata:
        table = list(range(index * _PAGES, (index + 1) * _PAGES))
        return RowMetadata(start, dict.fromkeys(self.runner.kv_cache.size.pages, table), {}, index, index)


def _rope_limit(config: Any) -> int | None:
    """The length beyond which the rotary embedding of all rows depends on the longest one."""
    config = config.get_text_config()
    rope = vars(config).get("rope_parameters") or vars(config).get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type"))
    if kind in ("longrope", "su"):
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return config.max_position_embeddings if kind == "dynamic" else None
