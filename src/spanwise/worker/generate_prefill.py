"""Prefills a prompt up to the end of its last picture at once, by whatever road the model's own `generate()` takes.

That suits models whose pictures can't be prefilled one at a time. The first forward pass of `generate()` is given a
view of the KV cache. From its second come the positions of the tokens to follow.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from spanwise.engine.batch import Shift
from spanwise.frontend.prompt import Prompt
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.nan_tracker import NanReport
from spanwise.runtime.recording import ORDINARY_TOKEN, force_next, is_per_token
from spanwise.utils.scoped import scoped_value
from spanwise.verify import logits_error
from spanwise.worker.backends.generate import model_inputs
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.cache.views import current_view, view_of
from spanwise.worker.model_runner import ModelRunner, shift_of
from spanwise.worker.request_state import RequestState

_PLACEHOLDER_NAMES = ("image_token_id", "image_token_index", "img_context_token_id")
_AFTER_PICTURE = 2  # tokens: one that closes it, and one of text


class _SeenEnough(Exception):
    pass


@dataclass
class _Seen:
    calls: int = 0
    logits: Tensor | None = None  # of the span's last token
    shift: Shift = ()
    next_logits: Tensor | None = None


class GeneratePrefill:
    def __init__(self, runner: ModelRunner, tolerance: float) -> None:
        self._runner, self._tolerance = runner, tolerance
        self._proven = False
        ids = (
            getattr(owner, name, None) for owner in (runner.model, runner.model.config) for name in _PLACEHOLDER_NAMES
        )
        self._placeholders = torch.tensor([each for each in ids if isinstance(each, int)], dtype=torch.long)

    def span_length(self, prompt: Prompt) -> int:
        """Up to the end of the last picture. If that can't be told, or text may attend both ways, the whole prompt."""
        ids, types = prompt.inputs["input_ids"][0], prompt.inputs.get("token_type_ids")
        in_picture = torch.isin(ids, self._placeholders) if types is None else types[0]
        if not in_picture.any() or not prompt.can_be_cut:
            return prompt.length
        return min(int(in_picture.nonzero().max()) + 1 + _AFTER_PICTURE, prompt.length)

    def prefill(self, span: AttentionMetadata, state: RequestState, nans: NanReport) -> Tensor:
        """The last logits. The first prompt also shows whether a step gives what `generate()` does after a picture."""
        if has_own_processors(self._runner.language_model):
            raise Unbatchable("its generate() adds logits processors of its own")
        [row], length = span.rows, span.count
        inputs = model_inputs(self._runner.model, state.prompt)
        inputs = {name: value[..., :length] if is_per_token(name) else value for name, value in inputs.items()}
        next_step = AttentionMetadata((replace(row, start=length, state_from=row.state_to or 0, state_to=None),), 1)
        with nans.in_place_of_errors():
            seen = self._generate(inputs, span, next_step)
        assert seen.logits is not None
        if seen.next_logits is not None and seen.next_logits.amax().isfinite():
            repeated = replace(next_step, repeats_within=self._tolerance)
            ours = self._runner.forward([[ORDINARY_TOKEN]], repeated, [seen.shift])
            if not logits_error(ours, seen.next_logits) <= self._tolerance:
                raise Unbatchable("its pictures act on later tokens by other ways than its cache")
            self._proven = True
        state.output.position_shift = seen.shift
        return seen.logits

    def _generate(self, inputs: dict[str, Any], span: AttentionMetadata, next_step: AttentionMetadata) -> _Seen:
        runner, seen = self._runner, _Seen()
        views = [view_of(runner.kv_cache, metadata) for metadata in (span, next_step)]

        def before(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            view = views[seen.calls]
            seen.calls += 1
            if seen.calls == 2:
                note_positions(module, args, kwargs)
            current_view.set(view)
            return args, kwargs | {runner.convention.cache_name: view.as_argument()}

        def note_positions(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if seen.calls == 2 and not seen.shift and kwargs.get("position_ids") is not None:
                seen.shift = shift_of(kwargs["position_ids"], span.count)
                if self._proven:
                    raise _SeenEnough

        def after(module: Any, args: Any, output: Any) -> None:
            views[seen.calls - 1].end_step()
            if seen.calls == 2:
                seen.next_logits = output.logits[:, -1]
                raise _SeenEnough
            seen.logits = output.logits[:, -1]
            force_next(output, ORDINARY_TOKEN)

        model = runner.language_model
        table = model.get_input_embeddings()
        decoder = next(module for module in model.modules() if table in module.children())
        with ExitStack() as stack, scoped_value(current_view, None), suppress(_SeenEnough):
            stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
            # Older vision models work their positions out on the way to their decoder.
            stack.enter_context(decoder.register_forward_pre_hook(note_positions, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(after))
            runner.model.generate(**inputs, **plain_decoding(runner.model), max_new_tokens=2, eos_token_id=None)
        if seen.calls < 2:
            raise Unbatchable("its generate() doesn't call its forward pass")
        return seen


def has_own_processors(model: Any) -> bool:
    """They may depend on the pictures, as those do that keep a model's pointing valid."""
    usual = GenerationMixin._get_logits_processor
    return getattr(type(model), "_get_logits_processor", usual) is not usual
