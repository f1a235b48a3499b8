"""Runs a model that has no weights for two tokens, to learn which of its modules run, and with what arguments."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from spanwise.sharding.layers import is_linear, outputs_of
from spanwise.utils.nested import leaves
from spanwise.utils.override import Override

LARGE = 2**20  # weights, above which a tensor isn't written out
_ROWS, _TOKENS = 2, 7


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Earlier:
    """Stands for a tensor that an earlier call has returned beside its result, as older code does its keys."""

    call: int
    index: int


@dataclass
class Script:
    """The calls of modules that are proved together. A cache is as the first call got it, and the same in all."""

    calls: list[Call] = field(default_factory=list)
    _copies: dict[int, Any] = field(default_factory=dict)
    _originals: list[Any] = field(default_factory=list)  # so that their ids stay theirs

    def add(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        copies = dict(self._copies)
        self.calls.append(Call(name, *deepcopy((args, kwargs), copies)))
        for value in (*args, *kwargs.values()):
            if id(value) in copies and not isinstance(value, Tensor | tuple | list):
                self._stand_in(value, copies[id(value)])

    def add_output(self, output: Any) -> None:
        for index, tensor in enumerate(by_products(output)):
            self._stand_in(tensor, Earlier(len(self.calls) - 1, index))

    def _stand_in(self, original: Any, copy: Any) -> None:
        self._originals.append(original)
        self._copies[id(original)] = copy


def by_products(output: Any) -> list[Tensor]:
    return list(leaves(output[1:])) if isinstance(output, tuple) else []


def with_random_weights(skeleton: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, in which large tensors are views that take next to no memory."""
    copies: dict[int, Any] = {}
    made: dict[Any, Tensor] = {}  # all layers have the same values
    for path, module in skeleton.named_modules():
        for name, tensor in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(tensor, Tensor) and id(tensor) not in copies:
                key = re.sub(r"\d+", "#", path, count=1), name, tensor.shape, tensor.is_meta or id(tensor)
                if (values := made.get(key)) is None:
                    values = made[key] = _random_like(f"{key[0]}.{name}", tensor)
                values = values.detach()
                copies[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    model = deepcopy(skeleton, copies).eval()
    for module in model.modules():
        if "flash" in str(getattr(config := getattr(module, "config", None), "_attn_implementation", "")):
            config._attn_implementation = "eager"  # type: ignore[union-attr]
    return model


def _random_like(name: str, tensor: Tensor) -> Tensor:
    """Scaled so that a layer's outputs are about as large as its inputs."""
    if not tensor.is_floating_point():
        filled = torch.full((), not name.endswith("ids"), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        return filled if tensor.is_meta else tensor.cpu()
    strides = [(1, 3, 101)[min(dim, 2)] for dim in reversed(range(tensor.ndim))]
    is_large = tensor.numel() > LARGE
    count = (
        sum(size * stride for size, stride in zip(tensor.shape, strides, strict=True)) if is_large else tensor.numel()
    )
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    pool = torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")
    pool = pool / math.sqrt(tensor.shape[-1] or 1) if tensor.ndim > 1 else pool * 0.3 + (not name.endswith("bias"))
    return pool.as_strided(tensor.shape, strides) if is_large else pool.view(tensor.shape)


@dataclass
class Rehearsal:
    """Modules of one kind are alike, so only the first that runs has its calls noted, in the script of its group."""

    kinds: Mapping[str, Hashable]
    group_of: Callable[[str], Hashable]
    ran: set[str] = field(default_factory=set)
    scripts: defaultdict[Hashable, Script] = field(default_factory=lambda: defaultdict(Script))
    _first: dict[Hashable, str] = field(default_factory=dict)
    _outputs: dict[Hashable, Any] = field(default_factory=dict)

    def before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.ran.add(name)
        if self._is_noted(name):
            self.scripts[self.group_of(name)].add(name, args, kwargs)

    def after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_noted(name):
            self.scripts[self.group_of(name)].add_output(output)
            self._outputs[self.kinds[name]] = output

    def only_first(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of a recurrent layer, which is slow even without its projections."""
        return forward(*args, **kwargs) if self._is_noted(name) else deepcopy(self._outputs[self.kinds[name]])

    def _is_noted(self, name: str) -> bool:
        return name in self.kinds and self._first.setdefault(self.kinds[name], name) == name


def rehearse(model: nn.Module, kinds: Mapping[str, Hashable], group_of: Callable[[str], Hashable]) -> Rehearsal:
    """Prefill and decode a text. `model` has random weights. Raises if it can't be run on text alone."""
    failures = []
    for run in _ways_to_run(model):
        rehearsal = Rehearsal(kinds, group_of)
        with ExitStack() as changes, torch.no_grad():
            for name, module in model.named_modules():
                changes.enter_context(
                    module.register_forward_pre_hook(partial(rehearsal.before, name), with_kwargs=True)
                )
                changes.enter_context(module.register_forward_hook(partial(rehearsal.after, name)))
                if any(
                    each.numel() > LARGE and (is_linear(module) or each.ndim == 3) for each in module.parameters(False)
                ):
                    changes.enter_context(Override(module, "forward", partial(_without_computing, module)))
                elif name in kinds and _is_large_recurrence(module):
                    changes.enter_context(
                        Override(module, "forward", partial(rehearsal.only_first, name, module.forward))
                    )
            try:
                run()
                return rehearsal
            except Exception as error:
                failures.append(error)
    raise failures[0]


def _is_large_recurrence(module: nn.Module) -> bool:
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves and any(each.numel() > LARGE for each in module.parameters())


def _without_computing(module: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In place of a large linear layer, or of a stack of experts."""
    shape = (*hidden.shape[:-1], outputs_of(module)) if is_linear(module) else hidden.shape
    pool = torch.randn(shape[-1] + math.prod(shape[:-1]), generator=torch.Generator().manual_seed(0), device="cpu")
    return pool.float().unfold(0, shape[-1], 1)[1:].clone(memory_format=torch.contiguous_format).view(shape)


def _ways_to_run(model: Any) -> Iterator[Callable[[], Any]]:
    """Its `generate()`, or else that of a language model inside it, or else a plain call."""
    ids = torch.arange(10, 10 + _ROWS * _TOKENS, device="cpu").view(_ROWS, _TOKENS)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for module in model.modules():
        with suppress(AttributeError):
            if module.can_generate():
                module.generation_config = GenerationConfig(decoder_start_token_id=0, pad_token_id=0)
                yield partial(module.generate, **inputs, max_new_tokens=2, eos_token_id=None)
    yield partial(model, **inputs)
