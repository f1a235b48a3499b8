"""The sequences that are in flight: letting one in, and taking all of them one step further."""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from spanwise.engine.batching.attention import Pool, Run
from spanwise.engine.batching.lanes import Lanes
from spanwise.engine.batching.packed import Chunk, PackedModel
from spanwise.engine.batching.slots import Memory, Pictures, Slots, SlotTable
from spanwise.engine.batching.vision import embed_prompt
from spanwise.engine.draft import Draft
from spanwise.engine.serial import model_inputs
from spanwise.planning.plan import Plan

MOST_SEQUENCES = 64  # in one step
# Prompt tokens in one step: few while other answers wait on it, more when none does.
SHARED_CHUNK, LONE_CHUNK = 256, 1024
ANSWER_ROOM = 512  # tokens that an answer is given room for at a time


@dataclass(eq=False)
class Sequence:
    draft: Draft
    slots: Slots
    computed: int
    pictures: Pictures
    embeddings: Tensor | None = None  # of a prompt with pictures, on the CPU, until it has been read
    positions: Tensor | None = None
    in_flight: int = 0  # tokens after the computed ones, in steps that haven't finished

    @property
    def pending(self) -> int:
        return len(self.draft.tokens) - self.computed - self.in_flight


Batch = list[tuple[Sequence, int]]  # with the number of tokens that each puts into a step


class Batcher:
    def __init__(self, model: Any, plan: Plan, context: int, contexts: int, lanes: Lanes) -> None:
        """`contexts` is how many full contexts the pool should hold, if memory allows. Raises `Unbatchable`."""
        self._model, self._packed, self._depth = model, PackedModel(model, context, lanes), lanes.depth
        sizing = self._packed.trial_pool, context * contexts
        size = min([_pool_size(plan, *sizing), *lanes.ask_others(_pool_size, *sizing)])
        self._pool, self._table = Pool(size, self._packed.windows), SlotTable(size)
        self._most_tokens = max(plan.context // lanes.depth, 1)  # in one step: what the plan has activations for
        self._flights: deque[tuple[Batch, Callable[[], Tensor]]] = deque()
        self.context = min(context, size)
        self.running: list[Sequence] = []

    @property
    def busy(self) -> bool:
        return bool(self.running or self._flights)

    def reserve(self, draft: Draft) -> Sequence | None:
        """Room for a draft, or None if it has to wait. `admit` must follow."""
        if len(self.running) >= min(MOST_SEQUENCES, self._most_tokens) * self._depth:
            return None
        messages = () if isinstance(draft.request.prompt, str) else draft.request.prompt
        images = [image for message in messages for image in message.images]
        digests = tuple(hashlib.sha256(image).digest() for image in images[draft.prompt.dropped_images :])
        memory = self._table.recall(draft.tokens, digests)
        slots = self._table.take(memory.slots, _wanted(draft))
        if slots is None:
            return None
        known = len(memory.slots)
        draft.reused = draft.reused if draft.written else known
        seen = memory.pictures.digests == digests and known >= memory.pictures.end
        self.running.append(Sequence(draft, slots, known, memory.pictures if seen else Pictures(digests, -1)))
        return self.running[-1]

    def admit(self, sequence: Sequence) -> None:
        """Runs the vision tower, unless all the pictures are in the part that is reused."""
        draft, digests = sequence.draft, sequence.pictures.digests
        if not digests:
            sequence.pictures = Pictures()
        elif sequence.pictures.end < 0:
            embeddings, positions = embed_prompt(self._model, self._packed.model, model_inputs(self._model, draft))
            rows = len(self._packed.model.get_input_embeddings().weight)
            as_text = self._packed.embed([token if token < rows else 0 for token in draft.tokens])
            length = len(embeddings)  # less than all, for an answer that was set aside
            end = int((embeddings != as_text[:length]).any(-1).nonzero().max()) + 1
            sequence.pictures = Pictures(digests, end, int(positions.max()) + 1 - length)
            later = torch.arange(length, len(as_text)).expand(len(positions), -1) + sequence.pictures.shift
            sequence.embeddings = torch.cat([embeddings, as_text[length:]]).cpu()
            sequence.positions = torch.cat([positions, later], dim=1)

    def make_room(self) -> list[Draft]:
        """For every answer's next token. If the pool is full, the newest are set aside, and returned to wait."""
        set_aside = []
        for sequence in list(self.running):
            while sequence in self.running and len(sequence.slots) < len(sequence.draft.tokens):
                more = self._table.take(sequence.slots[:0], _wanted(sequence.draft) - len(sequence.slots))
                if more is None:
                    set_aside.append(self.running[-1].draft)
                    self.remove(self.running[-1], remember=True)
                else:
                    sequence.slots = np.concatenate([sequence.slots, more])
        return set_aside

    def step(self) -> None:
        """Starts a step, and finishes the oldest when no more can be started."""
        if batch := self._next_batch():
            self._flights.append((batch, self._packed.start(self._pool, [self._chunk(*entry) for entry in batch])))
            for each, count in batch:
                each.in_flight += count
        if self._flights and (not batch or len(self._flights) == self._depth):
            try:
                self._finish(*self._flights.popleft())
            except Exception:
                while self._flights:  # they may rest on what that one didn't write
                    with suppress(Exception):
                        self._flights.popleft()[1]()
                raise

    def _next_batch(self) -> Batch:
        """An even part of the answers, so that the stages of a pipeline all have as much to do, and some prompt."""
        answers = sum(each.pending + each.in_flight == 1 for each in self.running)
        writing = [each for each in self.running if each.pending == 1][: math.ceil(max(answers, 1) / self._depth)]
        batch = [(each, 1) for each in sorted(writing, key=lambda each: -each.computed)]
        budget = min(SHARED_CHUNK if writing or self._depth > 1 else LONE_CHUNK, self._most_tokens - len(writing))
        for each in self.running:
            if each.pending > 1 and budget > 0:
                batch.append((each, min(each.pending, budget)))
                budget -= batch[-1][1]
        return batch

    def _finish(self, batch: Batch, finish: Callable[[], Tensor]) -> None:
        logits = finish()
        for (each, count), row, likeliest in zip(batch, logits, logits.argmax(-1).tolist(), strict=True):
            each.computed, each.in_flight = each.computed + count, each.in_flight - count
            if each.computed == len(each.draft.tokens) and not each.draft.done and each in self.running:
                each.embeddings = each.positions = None
                each.draft.advance(row, likeliest)

    def remove(self, sequence: Sequence, remember: bool) -> None:
        self.running.remove(sequence)
        if remember and sequence.computed and sequence.pictures.end >= 0:
            tokens = np.array(sequence.draft.tokens[: sequence.computed])
            self._table.remember(Memory(tokens, sequence.slots[: sequence.computed], sequence.pictures))
        self._table.release(sequence.slots)

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.computed + sequence.in_flight
        stop = start + count
        run, tokens = Run(sequence.slots[:stop], count), sequence.draft.tokens[start:stop]
        if sequence.embeddings is None or sequence.positions is None:
            return Chunk(run, tokens, torch.arange(start, stop)[None] + sequence.pictures.shift)
        embeddings = sequence.embeddings[start:stop].to(self._packed.model.device)
        return Chunk(run, tokens, sequence.positions[:, start:stop], embeddings)


def _wanted(draft: Draft) -> int:
    """Slots for its tokens so far and some more. An answer's last token is never read, so it needs none."""
    return len(draft.tokens) + min(draft.room - draft.written, ANSWER_ROOM) - 1


def _pool_size(plan: Plan, trial: Pool, wanted: int) -> int:
    """In tokens: what the plan leaves on the tightest device, and never less than the context that it planned for.

    Empties the trial's pool, which shows what a token takes.
    """
    per_token: Counter[int] = Counter()
    for keys, values in trial.layers.values():
        size = keys[0].nbytes + values[0].nbytes
        per_token[keys.get_device()] += size if keys.get_device() in per_token else 2 * size  # one layer's is gathered
    trial.layers.clear()
    spare = {-1: psutil.virtual_memory().available // 2}
    spare |= {share.index: (share.available - share.weights - share.activations) * 19 // 20 for share in plan.gpus}
    fitting = min((spare[device] // size for device, size in per_token.items()), default=wanted)
    return max(min(fitting, wanted), plan.context * plan.batch)
