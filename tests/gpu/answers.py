"""Requests to an engine, and the comparison of its answers with `generate()` in float32 on the CPU.

Rounding may tip a near-tie, so tokens are never compared: `generate()` is made to choose the engine's.
"""

import random
from dataclasses import dataclass

import torch

import spanwise
from spanwise.config import SamplingParams
from spanwise.engine.events import Finished, TokenDelta
from spanwise.engine.request import Request
from spanwise.quantization.layers.experts import is_experts

# Shares of the logits' standard deviation. Unrelated logits differ by more than 1.
TOLERANCES = {"bfloat16": 0.1, "float16": 0.02}
_GREEDY = {"temperature": 0, "logprobs": 20}


@dataclass(frozen=True)
class Answer:
    request: Request
    events: list

    @property
    def logprobs(self):
        assert isinstance(self.events[-1], Finished), self.events[-1]
        logprobs = [event.logprob for event in self.events if isinstance(event, TokenDelta) and event.logprob]
        assert len(logprobs) == self.request.sampling.max_new_tokens
        return logprobs


def request_of(length, new_tokens, **sampling):
    prompt = " ".join(map(str, random.Random(length).choices(range(3, 500), k=length)))
    return Request(prompt, SamplingParams(new_tokens, **_GREEDY | sampling))


def mixed_requests():
    """They cross pages and windows, and end one after the other, so that steps of five rows to one are padded."""
    return [request_of(*size) for size in ((3, 8), (12, 9), (30, 10), (45, 11), (150, 14))]


def worst_error(answers, folder, **options):
    """The error of the worst step. With experts each answer's worst is left out, since rounding may pick another."""
    model, _ = spanwise.load(folder, **options, device_map="cpu", dtype="float32", enforce_eager=True)
    rank = 2 if any(map(is_experts, model.modules())) else 1
    return float(torch.stack([_errors(model, answer).topk(rank).values[-1] for answer in answers]).max())


def assert_right(answers, folder, dtype, remark, **options):
    error = worst_error(answers, folder, **options)
    remark(f"error {error:.2g} of {TOLERANCES[dtype]} allowed")
    assert error <= TOLERANCES[dtype], "the logits are not those of generate()"


@torch.no_grad()
def _errors(model, answer):
    """For each step, the root mean square of the differences among the likeliest tokens."""
    prompt, logprobs = torch.tensor([list(map(int, answer.request.prompt.split()))]), answer.logprobs
    output = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=len(logprobs),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, ids: [int(logprobs[len(ids) - prompt.shape[1]].token)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    errors = []
    for step, expected in zip(logprobs, torch.cat(output.logits).log_softmax(-1), strict=True):
        named = [step, *step.alternatives]
        differences = torch.tensor([each.logprob for each in named]) - expected[[int(each.token) for each in named]]
        errors.append(differences.square().mean().sqrt() / expected.std())
    return torch.stack(errors).nan_to_num(torch.inf)
