"""Compares a kernel's products on the first card with the plain path's on the CPU."""

import torch

from spanwise import verify
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.routing import Routing


def on_card(matrix):
    return matrix.to("cuda:0") if isinstance(matrix, torch.Tensor) else matrix.map(on_card)


def random_rows(count, columns, dtype):
    return torch.randn(count, columns).to(getattr(torch, dtype))


def assert_matches(actual, expected):
    assert verify.matches(actual.cpu(), expected.cpu(), actual.dtype), (actual, expected)


def assert_experts_match(kernel, stack, in_float32, inputs):
    """Every token chooses the last expert, which so takes several tiles. None chooses the first."""
    experts = len(stack if isinstance(stack, torch.Tensor) else stack.codes)
    chosen = torch.stack((torch.full((len(inputs),), experts - 1), torch.randint(1, experts - 1, (len(inputs),))), 1)
    actual = kernel.experts_product(on_card(inputs), on_card(stack), Routing(on_card(chosen), experts))
    assert_matches(actual, plain.experts_product(inputs.float(), in_float32, Routing(chosen, experts)))


def assert_skips_absent_experts(kernel, stack, inputs):
    """Every token's first choice is another rank's expert."""
    experts, tokens = len(stack.codes), len(inputs)
    chosen = torch.stack((torch.full((tokens,), experts), torch.randint(experts, (tokens,))), 1)
    actual = kernel.experts_product(on_card(inputs), on_card(stack), Routing(on_card(chosen), experts, is_shard=True))
    assert_matches(actual[1::2], plain.experts_product(inputs.float(), stack, Routing(chosen[:, 1:], experts)))
