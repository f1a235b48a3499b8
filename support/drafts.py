"""Holds a tiny engine's answers with drafts that are partly right against its answers without any."""

import itertools
import random
from collections import defaultdict

import torch

from spanwise.utils.scoped import patched
from spanwise.worker.speculation.drafters import NgramDrafter
from support.engines import as_inputs
from support.speculation import fixed_depth

_SETTINGS = {"temperature": 0}, {"temperature": 0.8, "seed": 3}
_RIGHT = 0.75  # the share of draft tokens
_PREEMPTS_EVERY = 5  # steps


def assert_drafts_change_nothing(engine, prompts, length=12, depths=(3, 7, 3, 0)):
    """Greedy and seeded tokens and logprobs, for an engine that drafts with n-grams. Its steps take `depths` in turn.

    With drafts, sequences are preempted now and then. Each text prompt has a follow-up, which goes on from the snapshot
    at the end of its answer, wherever in a draft that was.
    """
    assert engine.worker.speculator, [note.message for note in engine.notes]
    engine.scheduler.empty_cache()
    plain, expected, _ = _conversations(engine, prompts, length, [0])
    engine.scheduler.empty_cache()
    chance = random.Random(0)

    def propose(self, sequences, locations, depth):
        def draft(sequence):
            right = plain[(sequence.id - plain[0].id) % len(plain)].tokens[len(sequence.tokens) :] + [5] * depth
            return [token if chance.random() < _RIGHT else 5 + (token == 5) for token in right[:depth]]

        return [*map(draft, sequences)]

    with patched(NgramDrafter, propose=propose, confidence_groups=lambda self, sequence: [0] * max(depths)):
        drafted, logprobs, accepted = _conversations(engine, prompts, length, depths, preempts=True)
    assert [each.tokens for each in drafted] == [each.tokens for each in plain], "other tokens"
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=2e-4)
    assert len(accepted) > 2, f"steps gave only {accepted} tokens: {engine.notes}"
    states = engine.scheduler.blocks.states
    assert not (states and any(states.users)), "a state slot wasn't returned"


def _conversations(engine, prompts, length, depths, preempts=False):
    """The sequences, their logprobs, and the numbers of tokens that one step gave a sequence."""
    logprobs, accepted, steps = defaultdict(list), set(), enumerate(itertools.cycle(depths), 1)

    def answer(prompts):
        settings = itertools.cycle(_SETTINGS)
        sequences = [engine.add(each, length + n, logprobs=0, **next(settings)) for n, each in enumerate(prompts)]
        while engine.core.busy:
            step, depth = next(steps)
            with fixed_depth(depth):
                outputs = engine.core.step()
            for output in outputs:
                assert not output.retry and output.ending in (None, "length"), output
                logprobs[output.id] += [sample.logprob for sample in output.samples]
                accepted.update([len(output.samples)] if output.samples else [])
            for newest in engine.scheduler.running[1:][-1:] if preempts and step % _PREEMPTS_EVERY == 0 else ():
                if newest.tokens_to_come > newest.rows_in_flight * (1 + max(depths)):  # or it might leave no snapshot
                    engine.scheduler._preempt(newest)
        return sequences

    firsts = answer(prompts)
    texts = [each for each in firsts if not each.has_media]
    follow_ups = answer([as_inputs([*each.tokens, 7, 8]) for each in texts])
    if engine.worker.limits.chunks:  # or else a prompt is read as a whole
        assert [each.cached_tokens for each in follow_ups] == [len(each.tokens) - 1 for each in texts], "no prefix hit"
    sequences = [*firsts, *follow_ups]
    return sequences, [torch.tensor(logprobs[each.id]) for each in sequences], accepted
