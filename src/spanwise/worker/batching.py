"""Sets batching up for a loaded model: the trial, the fast paths, the memory budget, and the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanwise.engine.batch import CacheSize
from spanwise.engine.failures import is_fatal
from spanwise.findings import summary
from spanwise.frontend.prompt import Prompt
from spanwise.runtime.recording import language_model_of
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.worker.budget import Budget, Budgeter
from spanwise.worker.cache.spec import Unbatchable
from spanwise.worker.encoder import Encoder
from spanwise.worker.fast_decoding import FastDecoding
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.trial import TRIAL_LENGTH, Trial


@dataclass(frozen=True)
class Batching:
    runner: ModelRunner
    encoder: Encoder
    budget: Budget
    served_context: int
    context: int  # a sequence in a batch is shorter
    trial: Trial
    fast: FastDecoding

    @torch.inference_mode()
    def allocate(self, counts: Sequence[int] = (1,)) -> None:
        """Give the KV cache its memory, and capture graphs for steps with `counts` tokens in a row."""
        self.runner.resize_cache(self.budget.size)
        self.fast.capture(self.budget, self.context, counts)

    def release(self) -> None:
        self.fast.sampling = None
        self.runner.resize_cache(CacheSize())

    @torch.inference_mode()
    def verifies_drafts(self) -> bool:
        return self.trial.decodes_in(2, count=4)

    def head_length(self, prompt: Prompt) -> int:
        """How many of a prompt's first tokens must be read in one step. Others with that head can go on from it."""
        pictures = self.encoder.head_length(prompt) if prompt.image_digest else 0
        return pictures if self.budget.limits.chunks else max(pictures, prompt.length - self.trial.is_causal)


@torch.inference_mode()
def start_batching(model: Any, example: dict[str, Any], contexts: int, ranks: RankGroup) -> Batching:
    """`example` has the inputs of a text prompt. The cache holds `contexts` full ones at most. Raises `Unbatchable`."""
    if hasattr(model, "active_peft_config"):
        raise Unbatchable("its adapter works on each prompt as a whole")
    if language_model_of(model).config.is_encoder_decoder:
        raise Unbatchable("it has an encoder")
    if ranks.plan.context <= TRIAL_LENGTH:
        raise Unbatchable("its context is tiny")
    _ask_for_dynamic_cache(model)
    try:
        trial = Trial(model, example, ranks)
        chunks, budgeter = trial.takes_chunks(), Budgeter(trial.runner, contexts)
        if chunks:
            trial.try_ragged()
        longest = trial.longest_batched(budgeter.served_context)
        fast = FastDecoding(trial, is_allowed=not model.forward.config.enforce_eager)
        memo = trial.memo.under(fast.gathers)
        budget = budgeter.divide(longest, chunks, bool(ranks.plan.images) or not chunks, fast.gathers, memo)
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        if isinstance(error, Unbatchable | torch.cuda.OutOfMemoryError) or is_fatal(error):
            raise
        raise Unbatchable(f"its code fails in a batch ({summary(error)})") from error
    encoder = Encoder(trial.runner, trial.tolerance)
    return Batching(trial.runner, encoder, budget, budgeter.served_context, longest, trial, fast)


def _ask_for_dynamic_cache(model: Any) -> None:
    """Training often leaves `use_cache` off in a checkpoint. In transformers 4, a window needs the cache named."""
    for owner in (model, language_model_of(model)):
        if settings := getattr(owner, "generation_config", None):
            settings.use_cache = True
            if TRANSFORMERS_5:
                settings.cache_implementation = None
