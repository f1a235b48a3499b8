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

_FEW = 8
_SHORT = 128  # a model that loops over tokens is traced at this length and half of it
_SCALED = f"the model's code loops over tokens, so a trace of {_SHORT} was scaled up"
_SAMPLING_BYTES = 48  # for each logit: a dozen copies in float32, since top-p sorts them with 64-bit indices
_UNKNOWN_PICTURE = 1024  # tokens, where no processor says


class MemoryProfiler:
    def __init__(
        self, checkpoint: Checkpoint, model: Any, blocks: list[Block], scratch: Scratch, dummy_inputs: DummyInputs
    ) -> None:
        self._checkpoint, self._model, self._blocks, self._dummy_inputs = checkpoint, model, blocks, dummy_inputs
        self._dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self.tracer, self._pools = Tracer(blocks, scratch), checkpoint.options.pools
        if dummy_inputs.family:
            dummy_inputs.family.prepare(model)
        self._loops_from = float("inf")
        self._footprints: dict[tuple[int, bool], Footprint] = {}
        self._pictures: dict[tuple[int, bool], Footprint] = {}

    @property
    def traces(self) -> int:
        return len(self._footprints) + len(self._pictures)

    def footprint(self, context: int, capability: Capability) -> Footprint:
        key = context, capability >= AMPERE  # all that the choice of attention kernel depends on
        if key not in self._footprints:
            found = self._recall_or_measure(context, capability)
            batch = self._checkpoint.options.batch
            tokens = batch * context
            blocks = tuple(use and replace(use, per_token=(use.cache - use.state) // tokens) for use in found.blocks)
            found = replace(found, blocks=blocks)
            if self._dummy_inputs.images:
                found = found.in_one_step(batch)
            sampling, token_types = (0, tokens * torch.long.itemsize) if self._pools else (self.sampling(batch), 0)
            self._footprints[key] = found.with_margins(sampling, token_types)
        return self._footprints[key]

    def sampling(self, rows: int) -> int:
        """The bytes that it takes to sample a token for each of these rows."""
        return rows * (getattr(self._checkpoint.text_config, "vocab_size", None) or 0) * _SAMPLING_BYTES

    def picture(self, context: int, capability: Capability) -> Footprint:
        """Of a prompt that has next to nothing but its pictures."""
        length = self._dummy_inputs.picture_length(context) or min(context, _UNKNOWN_PICTURE)
        if (key := (length, capability >= AMPERE)) not in self._pictures:
            self._pictures[key] = replace(self._measure(length, capability), picture_tokens=length)
        return self._pictures[key]

    def has_picture_mask(self, context: int) -> bool:
        return self._dummy_inputs.marks_pictures(context)

    def of_prompt(self, inputs: dict[str, Any], capability: Capability) -> Footprint:
        """Of a request's own inputs. If they can't be traced, of a prompt that is as long."""
        with quiet_libraries.held(), suppress(Exception):
            found = self.tracer.measure_with_fallback(lambda: _generate_on_fakes(self._model, inputs), capability)
            return found.with_margins(self.sampling(1))
        return self.footprint(inputs["input_ids"].shape[1], capability)

    def text_example(self) -> dict[str, Any]:
        """The inputs of one short prompt."""
        inputs = self._dummy_inputs.inputs(_FEW, self._dtype, with_images=False) or {}
        return {name: value[:1] for name, value in inputs.items()}

    def split_points(self, context: int) -> SplitPoints:
        """Find the split points, with a picture if one can be traced, since pictures take code paths of their own."""

        def find(length: int, with_images: bool) -> SplitPoints:
            inputs = self._dummy_inputs.inputs(length, self._dtype, with_images)
            model = self._model if with_images else self._language_model()
            return find_split_points(self._model, self._blocks, lambda: _generate_on_fakes(model, inputs, tokens=2))

        with quiet_libraries.held():
            if self._dummy_inputs.images:
                with suppress(Exception):
                    length = self._dummy_inputs.picture_length(context - 2) or 0
                    return find(min(length + _FEW, context - 2), with_images=True)
            return find(_FEW, with_images=False)

    @cached_property
    def memo(self) -> Memo:
        return memo_of(self._checkpoint).under("footprint", str(self._dtype), self._dummy_inputs.images)

    def _recall_or_measure(self, context: int, capability: Capability) -> Footprint:
        """The estimate that follows a failed trace isn't remembered, since the failure may not last."""
        memo = self.memo.under(context, capability)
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
                return self.tracer.measure_with_fallback(lambda: run(model, inputs), capability)
            except TooManyOps:
                if length <= _SHORT:
                    raise
                self._loops_from = min(length, 4 * _SHORT)
        half, whole = (self._generate(short, capability, with_images) for short in (_SHORT // 2, _SHORT))
        scaled = half.combined(whole, lambda low, high: high + max(high - low, 0) * (2 * length // _SHORT - 1))
        return scaled.noting(_SCALED)

    def _tower(self, text: Footprint, context: int, capability: Capability) -> Footprint:
        """The footprint of the vision tower alone, for a model whose processor is missing or couldn't be traced."""
        caveat = f"no prompt with a picture could be traced, so each is taken as up to {MAX_TILES} tiles"
        for method in ("get_image_features", "extract_feature"):
            with suppress(Exception):
                pixels, encode = self._dummy_inputs.tiles(context, self._dtype), getattr(self._model, method)
                return self.tracer.measure(partial(_encode, encode, pixels), capability, True).noting(caveat)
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
