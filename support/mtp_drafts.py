"""Compares an engine's MTP drafts with a plain evaluation of the head over each whole sequence, with no cache."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from spanwise.utils.scoped import patched
from spanwise.worker.speculation.mtp import MtpDrafter
from spanwise.worker.speculation.mtp_graphs import NAME, DraftPasses


@dataclass(frozen=True)
class Draft:
    prompt: int  # its sequence's id
    before: list  # the sequence's tokens
    tokens: list
    logits: torch.Tensor  # of each pass


@contextmanager
def recorded_drafts(answers=()):
    """Yields the list of drafts. A random head is always wrong, so each is verified with a part of the right answer.

    `answers` has the tokens of whole sequences. None, one, two and so on of them take the place of the draft's first.
    """
    drafts, logits, propose, run, turns = [], [], MtpDrafter.propose, DraftPasses.__call__, itertools.count()

    def noting_logits(self, *arguments):
        result = run(self, *arguments)  # the hidden state follows them
        logits.append(result[:, : -arguments[-1].shape[-1]].to("cpu", torch.float32, copy=True))
        return result

    def noting(self, sequences, locations, depth):
        logits.clear()
        proposed = propose(self, sequences, locations, depth)
        for sequence, tokens, own in zip(sequences, proposed, torch.stack(logits, dim=1), strict=True):
            drafts.append(Draft(sequence.id, before := sequence.tokens.copy(), tokens.copy(), own))
            whole = next((each for each in answers if each[: len(before)] == before), [])
            right = whole[len(before) :][: next(turns) % (depth + 1)]
            tokens[: len(right)] = right
        return proposed

    with patched(MtpDrafter, propose=noting), patched(DraftPasses, __call__=noting_logits):
        yield drafts


def replays_drafts(batching):
    """Whether a graph of the drafter's has been proved."""
    graphs = batching.runner.kv_cache.graphs.steps
    return any(graph and graph.is_proved for (name, _), graph in graphs.items() if name == NAME)


@torch.no_grad()
def plain_logits(model, head, draft, inputs=None):
    """Those of each of the draft's passes, given its earlier tokens. `inputs` are those of a prompt with pictures."""
    ids, seen = torch.tensor([draft.before]), {}
    further = {name: value for name, value in (inputs or {}).items() if name not in ("input_ids", "attention_mask")}
    for name in (name for name in further if name.endswith("token_type_ids")):
        further[name] = torch.nn.functional.pad(further[name], (0, ids.shape[1] - further[name].shape[1]))
    decoder, (tap, side) = model.get_decoder(), head.tap(model)
    with (
        tap.register_forward_hook(lambda _, args, out: seen.update(hidden=args[0] if side == "input" else out)),
        decoder.register_forward_pre_hook(lambda _, args, named: seen.update(named), with_kwargs=True),
    ):
        model(input_ids=ids, **further, use_cache=False)
    embed, logits = model.get_input_embeddings(), []
    embeds = embed(ids) if seen.get("inputs_embeds") is None else seen["inputs_embeds"]
    positions = torch.arange(ids.shape[1])[None] if seen.get("position_ids") is None else seen["position_ids"]
    hidden, embeds, positions = seen["hidden"][:, :-1], embeds[:, 1:], positions[..., :-1]
    for token in draft.tokens:
        output, carried = head(hidden, embeds, positions)
        logits.append(model.get_output_embeddings()(output[0, -1]))
        hidden, embeds = torch.cat([hidden, carried[:, -1:]], 1), torch.cat([embeds, embed(torch.tensor([[token]]))], 1)
        positions = torch.cat([positions, positions[..., -1:] + 1], -1)
    return torch.stack(logits)
