"""The sequences that are in flight: letting one in, and taking all of them one step further."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from spanwise.engine.batching.attention import Pool, Run
from spanwise.engine.batching.packed import Chunk, PackedModel
from spanwise.engine.batching.slots import Memory, Pictures, Slots, SlotTable
from spanwise.engine.batching.vision import embed_prompt
from spanwise.engine.draft import Draft
from spanwise.engine.serial import model_inputs
from spanwise.planning.plan import Plan

MOST_SEQUENCES = 64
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

    @property
    def pending(self) -> int:
        return len(self.draft.tokens) - self.computed


class Batcher:
    def __init__(self, model: Any, plan: Plan, context: int, contexts: int) -> None:
        """`contexts` is how many full contexts the pool should hold, if memory allows. Raises `Unbatchable`."""
        self._model, self._packed = model, PackedModel(model, context)
        size = _pool_size(plan, self._packed.trial_pool, context * contexts)
        self._packed.trial_pool.layers.clear()
        self._pool, self._table = Pool(size, self._packed.windows), SlotTable(size)
        self._most_tokens = plan.context  # in one step: what the plan has activations for
        self.context = min(context, size)
        self.running: list[Sequence] = []

    def reserve(self, draft: Draft) -> Sequence | None:
        """Room for a draft, or None if it has to wait. `admit` must follow."""
        if len(self.running) >= min(MOST_SEQUENCES, self._most_tokens):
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
        writing = sorted((each for each in self.running if each.pending == 1), key=lambda each: -each.computed)
        batch = [(each, 1) for each in writing]
        budget = min(SHARED_CHUNK if writing else LONE_CHUNK, self._most_tokens - len(writing))
        for each in self.running:
            if each.pending > 1 and budget > 0:
                batch.append((each, min(each.pending, budget)))
                budget -= batch[-1][1]
        logits = self._packed.step(self._pool, [self._chunk(each, count) for each, count in batch])
        for (each, count), row, likeliest in zip(batch, logits, logits.argmax(-1).tolist(), strict=True):
            each.computed += count
            if not each.pending and not each.draft.done:
                each.embeddings = each.positions = None
                each.draft.advance(row, likeliest)

    def remove(self, sequence: Sequence, remember: bool) -> None:
        self.running.remove(sequence)
        if remember and sequence.computed and sequence.pictures.end >= 0:
            tokens = np.array(sequence.draft.tokens[: sequence.computed])
            self._table.remember(Memory(tokens, sequence.slots[: sequence.computed], sequence.pictures))
        self._table.release(sequence.slots)

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        start, stop = sequence.computed, sequence.computed + count
        run, tokens = Run(sequence.slots[:stop], count), sequence.draft.tokens[start:stop]
        if sequence.embeddings is None or sequence.positions is None:
            return Chunk(run, tokens, torch.arange(start, stop)[None] + sequence.pictures.shift)
        embeddings = sequence.embeddings[start:stop].to(self._packed.model.device)
        return Chunk(run, tokens, sequence.positions[:, start:stop], embeddings)


def _wanted(draft: Draft) -> int:
    """Slots for its tokens so far and some more. An answer's last token is never read, so it needs none."""
    return len(draft.tokens) + min(draft.room - draft.written, ANSWER_ROOM) - 1


def _pool_size(plan: Plan, trial: Pool, wanted: int) -> int:
    """In tokens: what the plan leaves on the tightest device, and never less than the context that it planned for."""
    per_token: Counter[int] = Counter()
    for keys, values in trial.layers.values():
        size = keys[0].nbytes + values[0].nbytes
        per_token[keys.get_device()] += size if keys.get_device() in per_token else 2 * size  # one layer's is gathered
    spare = {share.index: (share.available - share.weights - share.activations) * 19 // 20 for share in plan.gpus}
    spare[-1] = psutil.virtual_memory().available // 2
    fitting = min(spare[device] // size for device, size in per_token.items())
    return max(min(fitting, wanted), plan.context * plan.batch)
