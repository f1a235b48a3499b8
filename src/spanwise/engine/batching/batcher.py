"""The running sequences: gives them slots in the KV cache, and builds each step's batch from them."""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from spanwise.engine.batching.attention import KVCache, QuerySpan
from spanwise.engine.batching.executor import Executor
from spanwise.engine.batching.model_runner import Chunk, ModelRunner
from spanwise.engine.batching.slots import ImageSpan, PrefixEntry, SlotManager, Slots
from spanwise.engine.batching.vision import embed_prompt
from spanwise.engine.failures import is_fatal
from spanwise.engine.sampler import sample
from spanwise.engine.sequence import Sequence
from spanwise.engine.serial import model_inputs
from spanwise.planning.plan import Plan
from spanwise.runtime.nan_tracker import NanReport

MAX_SEQUENCES = 64  # in one step
# Prefill tokens in one step: few while other sequences are decoding, more when none is.
PREFILL_CHUNK, IDLE_PREFILL_CHUNK = 256, 1024
DECODE_RESERVE = 512  # slots that a sequence is given at a time for tokens to come


@dataclass(eq=False)
class RunningSequence:
    """A sequence that has slots in the KV cache. The first `computed` of them hold keys and values."""

    sequence: Sequence
    slots: Slots
    computed: int
    image_span: ImageSpan
    embeddings: Tensor | None = None  # of a prompt with pictures, on the CPU, until its prefill ends
    positions: Tensor | None = None
    in_flight: int = 0  # tokens after the computed ones, in steps that haven't finished
    suspect: bool = False  # it was in a step that raised, and hasn't had one of its own since

    @property
    def pending(self) -> int:
        """The tokens that are still to be put into a step: one when decoding, more during prefill."""
        return len(self.sequence.tokens) - self.computed - self.in_flight


Batch = list[tuple[RunningSequence, int]]  # with the number of tokens that each puts into a step
Failure = tuple[Sequence, Exception]


class Batcher:
    def __init__(self, model: Any, plan: Plan, served_context: int, kv_cache_contexts: int, executor: Executor) -> None:
        """Size the KV cache for `kv_cache_contexts` full contexts, if memory allows. Raises `Unbatchable`."""
        self._model, self._runner, self._depth = model, ModelRunner(model, served_context, executor), executor.depth
        sizing = self._runner.trial_cache, served_context * kv_cache_contexts
        size = min([_kv_cache_size(plan, *sizing), *executor.collective_rpc(_kv_cache_size, *sizing)])
        self._kv_cache, self._slots = KVCache(size, self._runner.windows), SlotManager(size)
        self._max_tokens = max(plan.context // executor.depth, 1)  # in one step: what the plan has activations for
        self._in_flight: deque[tuple[Batch, Callable[[], Tensor], NanReport]] = deque()
        self.served_context = min(served_context, size)
        self.running: list[RunningSequence] = []

    @property
    def busy(self) -> bool:
        return bool(self.running or self._in_flight)

    def reserve(self, sequence: Sequence) -> RunningSequence | None:
        """Allocate a sequence's slots, sharing a cached prefix. None if it has to wait; otherwise call `admit` next."""
        if len(self.running) >= min(MAX_SEQUENCES, self._max_tokens) * self._depth:
            return None
        messages = () if isinstance(sequence.request.prompt, str) else sequence.request.prompt
        images = [image for message in messages for image in message.images]
        digests = tuple(hashlib.sha256(image).digest() for image in images[sequence.prompt.dropped_images :])
        prefix = self._slots.match_prefix(sequence.tokens, digests)
        slots = self._slots.allocate(prefix.slots, _slots_wanted(sequence))
        if slots is None:
            return None
        known = len(prefix.slots)
        sequence.cached_tokens = sequence.cached_tokens if sequence.num_generated else known
        seen = prefix.image_span.digests == digests and known >= prefix.image_span.end
        self.running.append(
            RunningSequence(sequence, slots, known, prefix.image_span if seen else ImageSpan(digests, -1))
        )
        return self.running[-1]

    def admit(self, entry: RunningSequence) -> None:
        """Run the vision tower on a sequence's pictures, unless they are all within its cached prefix."""
        sequence, digests = entry.sequence, entry.image_span.digests
        if not digests:
            entry.image_span = ImageSpan()
        elif entry.image_span.end < 0:
            embeddings, positions = embed_prompt(self._model, self._runner.model, model_inputs(self._model, sequence))
            rows = len(self._runner.model.get_input_embeddings().weight)
            as_text = self._runner.embed([token if token < rows else 0 for token in sequence.tokens])
            length = len(embeddings)  # only the prompt's, if the sequence was preempted while decoding
            end = int((embeddings != as_text[:length]).any(-1).nonzero().max()) + 1
            entry.image_span = ImageSpan(digests, end, int(positions.max()) + 1 - length)
            later = torch.arange(length, len(as_text)).expand(len(positions), -1) + entry.image_span.shift
            entry.embeddings = torch.cat([embeddings, as_text[length:]]).cpu()
            entry.positions = torch.cat([positions, later], dim=1)

    def reserve_decode_slots(self) -> list[Sequence]:
        """Give each sequence a slot for its next token. If none is free, preempt the newest, and return those."""
        preempted = []
        for entry in list(self.running):
            while entry in self.running and len(entry.slots) < len(entry.sequence.tokens):
                more = self._slots.allocate(entry.slots[:0], _slots_wanted(entry.sequence) - len(entry.slots))
                if more is None:
                    preempted.append(self.running[-1].sequence)
                    self.remove(self.running[-1], cache_prefix=True)
                else:
                    entry.slots = np.concatenate([entry.slots, more])
        return preempted

    def step(self) -> list[Failure]:
        """Start a forward pass. When as many are in flight as the executor allows, finish the oldest and sample.

        Returns the sequences that have failed, each with its error.
        """
        batch, nans = self._next_batch(), NanReport()
        try:
            if batch:
                finish = self._runner.start(self._kv_cache, [self._chunk(*entry) for entry in batch], nans)
                self._in_flight.append((batch, finish, nans))
                for each, count in batch:
                    each.in_flight += count
            if self._in_flight and (not batch or len(self._in_flight) == self._depth):
                batch, finish, nans = self._in_flight.popleft()
                return list(self._sample(batch, finish(), nans))
        except Exception as error:
            if is_fatal(error):
                raise
            return self._take_back(batch, error)
        return []

    def _take_back(self, batch: Batch, error: Exception) -> list[Failure]:
        """Undo a step that has raised. Unless it had only one sequence, each tries alone, to show whose error it is."""
        while self._in_flight:  # later steps may need keys that the failed one didn't write
            with suppress(Exception):
                self._in_flight.popleft()[1]()
        for each in self.running:
            each.in_flight = 0
        for each, _ in batch:
            each.suspect = True
        return [(batch[0][0].sequence, error)] if len(batch) == 1 else []

    def _next_batch(self) -> Batch:
        """Choose decoding sequences, an equal share for each pipeline stage, and then chunks of prefill."""
        running = [each for each in self.running if each.suspect][:1] or self.running
        decodes = sum(each.pending + each.in_flight == 1 for each in running)
        decoding = [each for each in running if each.pending == 1][: math.ceil(max(decodes, 1) / self._depth)]
        batch = [(each, 1) for each in sorted(decoding, key=lambda each: -each.computed)]
        budget = min(
            PREFILL_CHUNK if decoding or self._depth > 1 else IDLE_PREFILL_CHUNK, self._max_tokens - len(decoding)
        )
        for each in running:
            if each.pending > 1 and budget > 0:
                batch.append((each, min(each.pending, budget)))
                budget -= batch[-1][1]
        return batch

    def _sample(self, batch: Batch, logits: Tensor, nans: NanReport) -> Iterator[Failure]:
        """Give a token to each sequence that the step has read to its end. Yields those that fail instead."""
        due = {
            row: each
            for row, (each, count) in enumerate(batch)
            if each.computed + count == len(each.sequence.tokens) and not each.sequence.done and each in self.running
        }
        states = [each.sequence.sampling for each in due.values()]
        samples = sample(logits if len(due) == len(batch) else logits[list(due)], states) if due else []
        for each, count in batch:
            each.computed, each.in_flight, each.suspect = each.computed + count, each.in_flight - count, False
        for each, chosen in zip(due.values(), samples, strict=True):
            each.embeddings = each.positions = None
            try:
                if chosen is None:
                    raise nans.explain()
                each.sequence.append(chosen)
            except Exception as error:
                yield each.sequence, error

    def remove(self, entry: RunningSequence, cache_prefix: bool) -> None:
        """Free a sequence's slots. With `cache_prefix`, its keys and values stay in the prefix cache."""
        self.running.remove(entry)
        if cache_prefix and entry.computed and entry.image_span.end >= 0:
            tokens = np.array(entry.sequence.tokens[: entry.computed])
            self._slots.cache_prefix(PrefixEntry(tokens, entry.slots[: entry.computed], entry.image_span))
        self._slots.release(entry.slots)

    def _chunk(self, entry: RunningSequence, count: int) -> Chunk:
        start = entry.computed + entry.in_flight
        stop = start + count
        span, tokens = QuerySpan(entry.slots[:stop], count), entry.sequence.tokens[start:stop]
        if entry.embeddings is None or entry.positions is None:
            return Chunk(span, tokens, torch.arange(start, stop)[None] + entry.image_span.shift)
        embeddings = entry.embeddings[start:stop].to(self._runner.model.device)
        return Chunk(span, tokens, entry.positions[:, start:stop], embeddings)


def _slots_wanted(sequence: Sequence) -> int:
    """Slots for a sequence's tokens and some to come. Its last token is never fed back, so it needs none."""
    return len(sequence.tokens) + min(sequence.max_new_tokens - sequence.num_generated, DECODE_RESERVE) - 1


def _kv_cache_size(plan: Plan, trial: KVCache, wanted: int) -> int:
    """The slots that fit in what the plan leaves free on the fullest device, and at least the planned context.

    The bytes of a slot are measured from `trial`, the start-up check's KV cache, which this then frees.
    """
    per_token: Counter[int] = Counter()
    for keys, values in trial.layers.values():
        size = keys[0].nbytes + values[0].nbytes
        # A device's first layer counts twice, since attention gathers a copy of one layer.
        per_token[keys.get_device()] += size if keys.get_device() in per_token else 2 * size
    trial.layers.clear()
    spare = {-1: psutil.virtual_memory().available // 2}
    spare |= {
        allocation.index: (allocation.available - allocation.weights - allocation.activations) * 19 // 20
        for allocation in plan.gpus
    }
    fitting = min((spare[device] // size for device, size in per_token.items()), default=wanted)
    return max(min(fitting, wanted), plan.context * plan.batch)
