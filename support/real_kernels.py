"""Serves a model in 4 bits on two simulated cards with broken links, with the real kernels in Triton's interpreter."""

import re
from collections import Counter
from dataclasses import dataclass

import spanwise
from support.servers import serving

_CARDS, _FAULT, _HOURS = "2xRTX4090", "peer-zeros", 4
_KERNELS = [(device, name) for device in ("cuda:0", "cuda:1") for name in ("packed_product", "paged_attention")]


@dataclass
class Outcome:
    plain: list  # tokens
    real: list
    difference: float  # the largest, between their log probabilities
    replayed: Counter  # kernels that graphs ran for the answer, by device and name
    notes: list  # of fast paths that were turned off

    @property
    def has_passed(self):
        decoded = len(self.real) - 1
        ran = decoded > 0 and all(self.replayed[kernel] >= decoded for kernel in _KERNELS)
        return ran and self.real == self.plain and not self.notes


def compare(model, prompt, tokens, context, placement):
    """`placement` has the flags that put blocks on both cards."""
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    request |= {"temperature": 0, "logprobs": True}
    plain = _plain_logprobs(model, request, context)
    flags = ["--quantize=4bit", *placement, f"--context={context}", f"--hang-timeout={_HOURS * 3600}"]
    machine = [f"--simulate={_CARDS}", f"--fault={_FAULT}", "--real-kernels"]
    with serving(model, *flags, *machine, patience=_HOURS * 3600) as server:
        loading = server.log.read_text()
        client = server.client.with_options(timeout=None)
        real = client.chat.completions.create(model="model", **request).choices[0].logprobs.content
        log = server.log.read_text()
    replayed = Counter()
    for device, line in re.findall(r"a graph on (\S+) ran (.*)", log[len(loading) :]):
        replayed.update({(device, name): int(count) for count, name in re.findall(r"(\d+) (\w+)", line)})
    return Outcome(
        [each["token"] for each in plain],
        [each.token for each in real],
        max(abs(ours["logprob"] - theirs.logprob) for ours, theirs in zip(plain, real, strict=False)),
        replayed,
        re.findall(r".*\[(?:fast-path|batching|worker-died|device-assert)\].*", log),
    )


def _plain_logprobs(model, request, context):
    options = {"quantize": "4bit", "gpus": "all", "context": context, "enforce_eager": True}
    with spanwise.simulate(_CARDS, [_FAULT]), spanwise.Engine(model, **options) as engine:
        [result] = engine.generate([request])
    assert "choices" in result, result
    return result["choices"][0]["logprobs"]["content"]
