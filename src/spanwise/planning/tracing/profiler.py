"""Finds the footprint of `generate()`, or of a pooling model's forward pass, by tracing or else by estimate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.memo import memo_of
from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.failures import own_line
from spanwise.findings import summary
from spanwise.hardware.attention import AMPERE, Capability
from spanwise.patches import quiet_libraries
from spanwise.planning.blocks import Block
from spanwise.planning.tracing.dummy_inputs import MAX_TILES, DummyInputs
from spanwise.planning.tracing.fake_tensors import TooManyOps
from spanwise.planning.tracing.footprint import Footprint, MemoryUse
from spanwise.planning.tracing.split_points import SplitPoints, find_split_points
from spanwise.planning.tracing.tracer import Scratch, Tracer
from spanwise.utils.memo import Memo
from spanwise.utils.nested import map_leaves
from spanwise.utils.torch_internals import allocation_size

_FEW = 8
_SHORT = 128  # a model that loops over tokens is traced at this length and half of it
_SCALED = f"the model's code loops over tokens, so a trace of {_SHORT} was scaled up"
_SAMPLING_COPIES = 12  # of the last logits, in float32: top-p sorts them, with 64-bit indices
_SLACK = 16 * 1024  # a few dozen tiny tensors, at the allocator's smallest size


class MemoryProfiler:
    def __init__(
        self, checkpoint: Checkpoint, model: Any, blocks: list[Block], scratch: Scratch, dummy_inputs: DummyInputs
    ) -> None:
        self._checkpoint, self._model, self._blocks, self._dummy_inputs = checkpoint, model, blocks, dummy_inputs
        self._dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self._tracer = Tracer(blocks, scratch)
        self._shortcut, self._pools = True, checkpoint.options.pools
        if dummy_inputs.family:
            dummy_inputs.family.prepare(model)
        self._loops_from = float("inf")
        self._footprints: dict[tuple[int, bool], Footprint] = {}

    @property
    def traces(self) -> int:
        return len(self._footprints)

    def footprint(self, context: int, capability: Capability) -> Footprint:
        key = context, capability >= AMPERE  # all that the choice of attention kernel depends on
        if key not in self._footprints:
            found = self._recall_or_measure(context, capability)
            if self._dummy_inputs.images:
                found = found.as_the_engine_reads_pictures(self._checkpoint.options.batch)
            vocabulary = getattr(self._checkpoint.text_config, "vocab_size", None) or 0
            batch = self._checkpoint.options.batch
            sampling = 0 if self._pools else batch * 4 * vocabulary * _SAMPLING_COPIES
            token_types = batch * context * torch.long.itemsize if self._pools else 0
            held = found.non_block.held + token_types + _SLACK
            non_block = replace(found.non_block, working=found.non_block.working + sampling, held=held)
            blocks = tuple(
                use and replace(use, held=use.held + allocation_size(4), shared=use.shared + _SLACK)
                for use in found.blocks
            )
            self._footprints[key] = replace(found, non_block=non_block, blocks=blocks)
        return self._footprints[key]

    def split_points(self, context: int) -> SplitPoints:
        """Find the split points, with a picture if one can be traced, since pictures take code paths of their own."""

        def find(length: int, with_images: bool) -> SplitPoints:
            inputs = self._dummy_inputs.inputs(length, self._dtype, with_images)
            model = self._model if with_images else self._language_model()
            return find_split_points(self._model, self._blocks, lambda: _generate_on_fakes(model, inputs, tokens=2))

        with quiet_libraries.held():
            if self._dummy_inputs.images:
                with suppress(Exception):
                    return find(context - 2, with_images=True)
            return find(_FEW, with_images=False)

    @cached_property
    def _memo(self) -> Memo:
        return memo_of(self._checkpoint).under("footprint", str(self._dtype), self._dummy_inputs.images)

    def _recall_or_measure(self, context: int, capability: Capability) -> Footprint:
        """The estimate that follows a failed trace isn't remembered, since the failure may not last."""
        memo = self._memo.under(context, capability)
        if fields := memo.recall():
            return Footprint.from_fields(*fields)
        with quiet_libraries.held():
            found = self._measure(context, capability)
        if set(found.caveats) <= {_SCALED}:
            memo.keep(astuple(found))
        return found

    def _measure(self, context: int, capability: Capability) -> Footprint:
        if self._dummy_inputs.images:
            with suppress(Exception):
                return self._generate(context, capability, with_images=True)
        try:
            found = self._generate(context, capability, with_images=False)
        except Exception as error:  # a model's code can fail on a fake tensor in any way
            found = self._rule_of_thumb(self._blocks_of(self._language_model()), context, cached=not self._pools)
            reason = "; ".join(filter(None, (summary(error), own_line(error.__cause__ or error))))
            found = found.noting(f"the model's code could not be traced ({reason})")
        return found.combined(self._tower(found, context, capability)) if self._dummy_inputs.images else found

    def _generate(self, length: int, capability: Capability, with_images: bool) -> Footprint:
        if length < self._loops_from:
            inputs = self._dummy_inputs.inputs(length, self._dtype, with_images)
            if inputs is None:
                raise LookupError("the processor made no prompt with pictures")
            model = self._model if with_images else self._language_model()
            run = _forward_on_fakes if self._pools else _generate_on_fakes
            try:
                return self._trace(lambda: run(model, inputs), capability)
            except TooManyOps:
                if length <= _SHORT:
                    raise
                self._loops_from = min(length, 4 * _SHORT)
        half, whole = (self._generate(short, capability, with_images) for short in (_SHORT // 2, _SHORT))
        scaled = half.combined(whole, lambda low, high: high + max(high - low, 0) * (2 * length // _SHORT - 1))
        return scaled.noting(_SCALED)

    def _trace(self, run: Callable[[], Any], capability: Capability) -> Footprint:
        if self._shortcut:
            try:
                return self._tracer.measure(run, capability)
            except TooManyOps:
                raise
            except Exception:  # blocks that read what other blocks have left must all run
                pass
        found = self._tracer.measure(run, capability, shortcut=False)
        self._shortcut = False
        return found

    def _tower(self, text: Footprint, context: int, capability: Capability) -> Footprint:
        """The footprint of the vision tower alone, for a model whose processor is missing or couldn't be traced."""
        caveat = f"no prompt with a picture could be traced, so each is taken as up to {MAX_TILES} tiles"
        for method in ("get_image_features", "extract_feature"):
            with suppress(Exception):
                pixels, encode = self._dummy_inputs.tiles(context, self._dtype), getattr(self._model, method)
                return self._tracer.measure(partial(_encode, encode, pixels), capability).noting(caveat)
        rest = {index for index, use in enumerate(text.blocks) if use is None}
        return self._rule_of_thumb(rest, self._dummy_inputs.images * MAX_TILES * 1024, cached=False).noting(caveat)

    def _language_model(self) -> Any:
        """The model to trace text through: the inner language model, if the model's own code wraps one."""
        inner = getattr(self._model, "language_model", None)
        own_code = not type(self._model).__module__.startswith("transformers.")
        return inner if own_code and hasattr(inner, "generate") else self._model

    def _blocks_of(self, model: nn.Module) -> set[int]:
        inside = set(model.modules())
        return {i for i, block in enumerate(self._blocks) if block.module in inside and "vis" not in block.name}

    def _rule_of_thumb(self, chosen: set[int], length: int, cached: bool) -> Footprint:
        """Estimate the footprint as that of an ordinary transformer with the widths of these blocks' matrices."""
        config, tokens = self._checkpoint.text_config, length * self._checkpoint.options.batch
        heads = getattr(config, "num_attention_heads", None) or 1
        shared_heads = getattr(config, "num_key_value_heads", None) or heads
        uses: list[MemoryUse | None] = [None] * len(self._blocks)
        non_block = MemoryUse()
        for index in chosen:
            shapes = [weight.shape[-2:] for weight in self._blocks[index].module.parameters() if weight.dim() > 1]
            widest, width = max(map(max, shapes), default=0), max(map(min, shapes), default=0)
            hidden = tokens * width * self._dtype.itemsize
            cache = 2 * hidden * shared_heads // heads if cached else 0
            working = 3 * tokens * widest * self._dtype.itemsize + 6 * hidden
            uses[index] = MemoryUse(cache, 0, working, on_main_gpu=2 * hidden, shared=hidden)
            non_block = MemoryUse(working=6 * hidden + cached * tokens * 4 * (getattr(config, "vocab_size", None) or 0))
        return Footprint(non_block, tuple(uses))


def _encode(method: Callable[..., Any], pixels: torch.Tensor) -> None:
    method(pixels.clone())


def _forward_on_fakes(model: Any, inputs: Any) -> Any:
    return getattr(model(**map_leaves(inputs, torch.clone)), "past_key_values", None)


def _generate_on_fakes(model: Any, inputs: Any, tokens: int = 1) -> Any:
    """Generate from a prompt, and return the KV cache. With a prompt of the whole context, both are at their peak."""
    if not hasattr(model, "generate"):  # an encoder or a classifier, in someone's script
        return _forward_on_fakes(model, inputs)
    fakes = map_leaves(inputs, torch.clone)
    settings: dict[str, Any] = {"max_new_tokens": tokens, "min_new_tokens": 0, "do_sample": False, "num_beams": 1}
    if tokens > 1:
        settings["eos_token_id"] = None
    if "decoder_input_ids" in inputs:
        settings["decoder_start_token_id"] = int(inputs["decoder_input_ids"][0, 0])
    with torch.jit.optimized_execution(False):  # TorchScript's fuser would compile kernels for the fake tensors
        output = model.generate(**fakes, **settings, return_dict_in_generate=True)
    return output.get("cache", output.get("past_key_values"))
