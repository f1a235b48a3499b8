"""The footprint of `generate()` at a given context: traced where the model's code allows, estimated where not."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import SpanwiseError, summary
from spanwise.machine.attention import AMPERE, Capability
from spanwise.planning.blocks import Block
from spanwise.planning.footprint import Footprint, Use
from spanwise.planning.ghosts import TooManyOps, deep_map
from spanwise.planning.samples import MOST_TILES, Samples
from spanwise.planning.seams import Seams, find_seams
from spanwise.planning.trace import Scratch, Tracer
from spanwise.quiet import quiet_libraries
from spanwise.torch_internals import allocation_size

_FEW = 8
_SHORT = 128  # a model that loops over tokens is traced at this length and half of it
_SAMPLING_COPIES = 12  # of the last logits, in float32: top-p sorts them, with 64-bit indices
_SLACK = 16 * 1024  # a few dozen tiny tensors, at the allocator's smallest size


class Workload:
    def __init__(
        self, checkpoint: Checkpoint, model: Any, blocks: list[Block], scratch: Scratch, samples: Samples
    ) -> None:
        self._checkpoint, self._model, self._blocks, self._samples = checkpoint, model, blocks, samples
        self._dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self._tracer = Tracer(blocks, scratch)
        self._shortcut = True
        with suppress(SpanwiseError):  # a tokenizer that won't load is reported by the checks
            if checkpoint.family:
                checkpoint.family.prepare(model)
        self._loops_from = float("inf")
        self._known: dict[tuple[int, bool], Footprint] = {}

    def footprint(self, context: int, capability: Capability) -> Footprint:
        key = context, capability >= AMPERE  # all that the choice of attention kernel depends on
        if key not in self._known:
            with quiet_libraries():
                found = self._measure(context, capability)
            vocabulary = getattr(self._checkpoint.text_config, "vocab_size", None) or 0
            sampling = self._checkpoint.options.batch * 4 * vocabulary * _SAMPLING_COPIES
            glue = replace(found.glue, working=found.glue.working + sampling, held=found.glue.held + _SLACK)
            blocks = tuple(
                use and replace(use, held=use.held + allocation_size(4), shared=use.shared + _SLACK)
                for use in found.blocks
            )
            self._known[key] = replace(found, glue=glue, blocks=blocks)
        return self._known[key]

    def seams(self, context: int) -> Seams:
        """With a picture if one can be traced, since that takes paths of its own."""

        def find(length: int, with_images: bool) -> Seams:
            inputs = self._samples.inputs(length, self._dtype, with_images)
            model = self._model if with_images else self._language_model()
            return find_seams(self._model, self._blocks, lambda: _write(model, inputs, tokens=2))

        with quiet_libraries():
            if self._samples.images:
                with suppress(Exception):
                    return find(context - 2, with_images=True)
            return find(_FEW, with_images=False)

    def _measure(self, context: int, capability: Capability) -> Footprint:
        if self._samples.images:
            with suppress(Exception):
                return self._generate(context, capability, with_images=True)
        try:
            found = self._generate(context, capability, with_images=False)
        except Exception as error:  # a model's code can stop at a ghost in any way
            found = self._rule_of_thumb(self._blocks_of(self._language_model()), context, cached=True)
            found = found.noting(f"the model's code could not be traced ({summary(error)})")
        return found.combined(self._tower(found, context, capability)) if self._samples.images else found

    def _generate(self, length: int, capability: Capability, with_images: bool) -> Footprint:
        if length < self._loops_from:
            inputs = self._samples.inputs(length, self._dtype, with_images)
            if inputs is None:
                raise LookupError("the processor made no prompt with pictures")
            model = self._model if with_images else self._language_model()
            try:
                return self._trace(lambda: _write(model, inputs), capability)
            except TooManyOps:
                if length <= _SHORT:
                    raise
                self._loops_from = min(length, 4 * _SHORT)
        half, whole = (self._generate(short, capability, with_images) for short in (_SHORT // 2, _SHORT))
        scaled = half.combined(whole, lambda low, high: high + max(high - low, 0) * (2 * length // _SHORT - 1))
        return scaled.noting(f"the model's code loops over tokens, so a trace of {_SHORT} was scaled up")

    def _trace(self, run: Callable[[], Any], capability: Capability) -> Footprint:
        if self._shortcut:
            try:
                return self._tracer.trace(run, capability)
            except TooManyOps:
                raise
            except Exception:  # blocks that read what other blocks have left must all run
                pass
        found = self._tracer.trace(run, capability, shortcut=False)
        self._shortcut = False
        return found

    def _tower(self, text: Footprint, context: int, capability: Capability) -> Footprint:
        """The vision tower alone, for a model whose processor is missing or couldn't be traced."""
        caveat = f"no prompt with a picture could be traced, so each is taken as up to {MOST_TILES} tiles"
        for method in ("get_image_features", "extract_feature"):
            with suppress(Exception):
                pixels, encode = self._samples.tiles(context, self._dtype), getattr(self._model, method)
                return self._tracer.trace(partial(_encode, encode, pixels), capability).noting(caveat)
        rest = {index for index, use in enumerate(text.blocks) if use is None}
        return self._rule_of_thumb(rest, self._samples.images * MOST_TILES * 1024, cached=False).noting(caveat)

    def _language_model(self) -> Any:
        """A model with its own `generate` around an ordinary language model is traced through that."""
        inner = getattr(self._model, "language_model", None)
        own_code = not type(self._model).__module__.startswith("transformers.")
        return inner if own_code and hasattr(inner, "generate") else self._model

    def _blocks_of(self, model: nn.Module) -> set[int]:
        inside = set(model.modules())
        return {i for i, block in enumerate(self._blocks) if block.module in inside and "vis" not in block.name}

    def _rule_of_thumb(self, chosen: set[int], length: int, cached: bool) -> Footprint:
        """An ordinary transformer with the widths of these blocks' matrices."""
        config, tokens = self._checkpoint.text_config, length * self._checkpoint.options.batch
        heads = getattr(config, "num_attention_heads", None) or 1
        shared_heads = getattr(config, "num_key_value_heads", None) or heads
        uses: list[Use | None] = [None] * len(self._blocks)
        glue = Use()
        for index in chosen:
            shapes = [weight.shape[-2:] for weight in self._blocks[index].module.parameters() if weight.dim() > 1]
            widest, width = max(map(max, shapes), default=0), max(map(min, shapes), default=0)
            hidden = tokens * width * self._dtype.itemsize
            cache = 2 * hidden * shared_heads // heads if cached else 0
            working = 3 * tokens * widest * self._dtype.itemsize + 6 * hidden
            uses[index] = Use(cache, 0, working, at_home=2 * hidden, shared=hidden)
            glue = Use(working=6 * hidden + cached * tokens * 4 * (getattr(config, "vocab_size", None) or 0))
        return Footprint(glue, tuple(uses))


def _encode(method: Callable[..., Any], pixels: torch.Tensor) -> None:
    method(pixels.clone())


def _write(model: Any, inputs: Any, tokens: int = 1) -> Any:
    """The prompt is where `generate()` peaks. A prompt of the whole context also gives the cache at its largest."""
    ghosts = deep_map(inputs, torch.clone)
    if not hasattr(model, "generate"):  # an encoder or a classifier, in someone's script
        return getattr(model(**ghosts), "past_key_values", None)
    settings: dict[str, Any] = {"max_new_tokens": tokens, "min_new_tokens": 0, "do_sample": False, "num_beams": 1}
    if tokens > 1:
        settings["eos_token_id"] = None
    if "decoder_input_ids" in inputs:
        settings["decoder_start_token_id"] = int(inputs["decoder_input_ids"][0, 0])
    output = model.generate(**ghosts, **settings, return_dict_in_generate=True)
    return output.get("cache", output.get("past_key_values"))
