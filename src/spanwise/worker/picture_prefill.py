"""Prefills each picture of a prompt in a pass of its own, so that the text around it is chunked and cached like any.

The model's own `forward` gets the picture's pixels, and its tokens with their positions in the whole prompt.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

from torch import Tensor

from spanwise.engine.batch import CacheLocation, CacheSize, Window, pages_for
from spanwise.frontend.prompt import Prompt
from spanwise.kernels.paged.entries import mask_maker
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.nan_tracker import NanReport
from spanwise.runtime.recording import force_next, trial_tokens
from spanwise.utils.scoped import scoped_value
from spanwise.verify import logits_error
from spanwise.worker.backends.generate import in_model_dtype
from spanwise.worker.backends.ragged import mask_unless_plain
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.views import current_view, view_of
from spanwise.worker.generate_prefill import has_own_processors
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.positions import Positions

# From the placeholder token and a number of pictures, a short prompt that has them.
TrialPrompt = Callable[[int, int], Prompt]
TRIAL_ANSWER = trial_tokens(4)


class PicturePrefill:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.placeholder: int = runner.model.config.image_token_id

    def positions(self, prompt: Prompt) -> Positions:
        return Positions.of(self._runner.model, self._runner.convention.text_shift, prompt)

    def prefill(self, prompt: Prompt, positions: Positions, metadata: AttentionMetadata, nans: NanReport) -> Tensor:
        """The last logits of a row that begins with one of the prompt's pictures. Text may follow that."""
        runner, start, stop = self._runner, metadata.past, metadata.past + metadata.count
        picture = next(each for each in prompt.pictures if each.start == start)
        view, tokens = view_of(runner.kv_cache, metadata), prompt.inputs["input_ids"][:, start:stop].tolist()
        step = runner.convention.inputs(tokens, [()], metadata).to(runner.device)
        arguments = runner.convention.arguments(step, metadata, view.as_argument(), runner.is_ragged)
        arguments |= in_model_dtype(runner.model, prompt.inputs_of(picture))
        arguments |= {"position_ids": positions.ids(start, stop)}
        # A mask that lets a picture's tokens see each other looks their types up by their place in the whole sequence.
        arguments |= {name: value[:, :stop] for name, value in prompt.inputs.items() if name.endswith("token_type_ids")}
        maker = partial(mask_unless_plain, start) if runner.is_ragged and start else None
        with nans.in_place_of_errors(), scoped_value(current_view, view), scoped_value(mask_maker, maker):
            logits = runner.model(**arguments).logits
        view.end_step()
        return logits[:, -1]

    def passes_trial(self, prompt: Prompt, tolerance: float) -> bool:
        """Whether a prompt and a few tokens after it get the logits of `generate()`. The KV cache must be empty.

        It goes by the median, since rounding can send one token to other experts, while a fault reaches them all.
        """
        runner, size = self._runner, self._runner.kv_cache.size
        if has_own_processors(runner.language_model) or not prompt.pictures:
            return False
        expected, pages = self._generated(prompt), pages_for(prompt.length + len(TRIAL_ANSWER))
        try:
            runner.resize_cache(CacheSize(dict.fromkeys(size.pages, pages), states=1))
            actual = list(self._stepped(prompt, {window: [*range(pages)] for window in size.pages}))[-len(expected) :]
        finally:
            runner.resize_cache(size)
        return median(map(logits_error, actual, expected)) <= tolerance

    def _generated(self, prompt: Prompt) -> list[Tensor]:
        model, logits = self._runner.model, list[Tensor]()

        def note(module: Any, args: Any, output: Any) -> None:
            logits.append(output.logits[:, -1].cpu())
            force_next(output, TRIAL_ANSWER[(len(logits) - 1) % len(TRIAL_ANSWER)])

        settings = plain_decoding(model) | {"max_new_tokens": len(TRIAL_ANSWER) + 1, "eos_token_id": None}
        with self._runner.language_model.register_forward_hook(note):
            model.generate(**in_model_dtype(model, prompt.inputs), **settings)
        return logits

    def _stepped(self, prompt: Prompt, tables: dict[Window, list[int]]) -> Iterator[Tensor]:
        tokens, positions = prompt.tokens + TRIAL_ANSWER, self.positions(prompt)
        starts = {picture.start for picture in prompt.pictures}
        cuts = {0, *starts, *(picture.stop for picture in prompt.pictures), *range(prompt.length, len(tokens) + 1)}
        for start, stop in itertools.pairwise(sorted(cuts)):
            metadata = AttentionMetadata((CacheLocation(start, tables, state_to=0),), stop - start)
            if start in starts:
                yield self.prefill(prompt, positions, metadata, NanReport()).cpu()
            else:
                yield self._runner.forward([tokens[start:stop]], metadata, [positions.shift_at(start)]).cpu()
