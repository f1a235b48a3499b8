"""The engine's executor: runs each batch on the model, through the fastest backend that the model has passed."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from spanwise.engine.batch import Batch, CacheSize, Output, Row, StepLimits
from spanwise.engine.block_manager import HostCache
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, refusal
from spanwise.frontend.generation import Generation
from spanwise.planning.pictures import reads_pictures_apart
from spanwise.runtime.generation_config import has_beams
from spanwise.runtime.nan_tracker import NanReport
from spanwise.utils.units import counted
from spanwise.worker.backends.generate import GenerateBackend
from spanwise.worker.backends.padded import Rectangle, rectangles
from spanwise.worker.backends.ragged import packed
from spanwise.worker.batching import Batching, start_batching
from spanwise.worker.budget import fit_whole_prompts
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.forward_pass import ForwardPass
from spanwise.worker.host_cache import CacheBytes, swap
from spanwise.worker.picture_prefill import TrialPrompt
from spanwise.worker.positions import Positions
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.request_state import RequestState
from spanwise.worker.sampler import draw
from spanwise.worker.speculation.speculator import Speculation, start_speculation

_FEW_ROWS = 8


class Worker:
    def __init__(
        self,
        model: Any,
        example: dict[str, Any],
        contexts: int,
        ranks: RankGroup,
        notify: Callable[[Finding], None],
        debug: bool = False,
        speculation: Speculation | None = None,
        host_cache: int | str | None = None,
        trial_prompt: TrialPrompt | None = None,
    ) -> None:
        """Most arguments are those of `start_batching`. `notify` is told of whatever runs more slowly."""
        self._model, self._notify, self._debug = model, notify, debug
        self.generation_config = getattr(model, "generation_config", None)
        self.has_encoder = model.config.is_encoder_decoder
        self.requests: dict[int, RequestState] = {}  # by id
        self.forward_passes = 0  # of batched steps, so far
        self._ids = itertools.count()
        self._batches_pictures = True
        self._finish_previous: Callable[[], object] | None = None  # downloads the tokens of the step in flight
        self.batching: Batching | None = None
        self.served_context, self.limits, warning = ranks.plan.max_context, StepLimits(), None
        try:
            if has_beams(self.generation_config):
                raise Unbatchable("its generation config asks for beam search, with num_beams")
            head = speculation.stored_for(model) if speculation else None
            self.batching = start_batching(model, example, contexts, ranks, trial_prompt, head)
        except Unbatchable as reason:
            if ranks.plan.kv_cache:
                message = f"this model can't have an 8-bit KV cache. It answers with its generate(), because {reason}."
                raise refusal("quantization", message, "leave --kv-cache out") from reason
            self._report("one request at a time", reason)
            cause = "this model answers with its own generate()"
            self.served_context, warning = fit_whole_prompts(ranks, self.served_context, cause)
        self._generate = GenerateBackend(model, debug, ranks.whole_prompts if self.batching else None)
        self.speculator = start_speculation(speculation, self.batching, notify) if speculation else None
        self.host_cache = HostCache()
        if batching := self.batching:
            self._allocate(batching)
            sizes = CacheBytes.of(batching.runner)
            self.host_cache = sizes.host_cache(host_cache, batching.context)
            runs_ahead = batching.runner.device.type == "cuda" and ranks.depth == 1
            self.served_context, warning = batching.served_context, batching.budget.warning
            limits, interval = batching.budget.limits, sizes.snapshot_interval
            self.limits = replace(limits, stages=ranks.depth, runs_ahead=runs_ahead, snapshot_interval=interval)
            self._report_limits(batching)
            if trial_prompt and ranks.plan.images and reads_pictures_apart(model) and not batching.pictures:
                message = (
                    "this model's pictures can't be prefilled one at a time, so the text before them isn't chunked."
                )
                notify(Finding("batching", message, severity="note"))
        if warning:
            notify(warning)

    def new_scheduler(self) -> Scheduler:
        size = self.batching.budget.size if self.batching else CacheSize()
        return Scheduler(size, self.limits, self.speculator, self.host_cache)

    def add(self, generation: Generation) -> Sequence:
        """Take a request, and make the scheduler's record of it. Other threads may do this while one runs steps."""
        number, prompt = next(self._ids), generation.prompt
        state = RequestState(number, generation, self._model, self.generation_config)
        cache_key = hashlib.sha256(prompt.cache_salt.encode(errors="surrogatepass")).digest()
        sequence = Sequence(number, prompt.tokens, generation.max_new_tokens, cache_key, bool(prompt.image_digest))
        sequence.turn_end, sequence.next_to_score = prompt.turn_end, state.next_to_score
        sequence.boundaries = prompt.boundaries
        if self.batching:
            sequence.spans = self.batching.atomic_spans(prompt)
            state.has_pictures_apart = self.batching.takes_pictures_apart(prompt)
            sequence.finds_shift = sequence.has_media and not state.has_pictures_apart
            most = 0 if generation.scores_prompt else self.limits.atomic_tokens  # all its logits wouldn't fit
            is_too_long = any(span.length > most for span in sequence.spans)
            sequence.uses_generate = is_too_long or (sequence.has_media and not self._batches_pictures)
            if state.has_pictures_apart and prompt.pictures[1:]:  # each is processed again, if it isn't cached
                prompt.unload_pictures()
        self.requests[number] = state
        return sequence

    @torch.inference_mode()
    def execute(self, batch: Batch) -> Callable[[], list[Output]]:
        if self._finish_previous:
            self._finish_previous()
            self._finish_previous = None
        for number in batch.ended:
            self._forget(number)
        if batch.swaps and self.batching:
            self._reallocate(self.batching)
            self.batching.runner.ranks.collective_rpc(swap, self.batching.runner.kv_cache, batch.swaps)
        if batch.uses_generate:
            return partial(self._step_generate, self.requests[batch.rows[0].id])
        rows = [self._with_tokens(row) for row in batch.rows if self.requests[row.id].needs(row)]
        if not (rows and self.batching):
            return list
        if self.speculator:
            self._reallocate(self.batching)
            rows = self.speculator.with_drafts(rows)
        outputs = cache(partial(self._finish, self.batching, self._launch(self.batching, rows)))
        self._finish_previous = outputs if self.limits.runs_ahead else None
        return outputs

    def forget_all(self) -> None:
        """Drop every request, whatever state an interrupted step has left it in."""
        self._finish_previous = None
        for number in list(self.requests):
            self._forget(number)

    def _forget(self, number: int) -> None:
        if state := self.requests.get(number):
            self._generate.forget(state)
            del self.requests[number]
        if self.speculator:
            self.speculator.forget(number)

    def _with_tokens(self, row: Row) -> Row:
        return row if row.tokens else replace(row, tokens=self.requests[row.id].tokens[row.location.start : row.stop])

    def _launch(self, batching: Batching, rows: list[Row]) -> list[ForwardPass]:
        """In a pipeline, the steps in flight keep their order because only the last pass of each is left under way."""
        passes: list[ForwardPass] = []
        cuts = self._split_into_passes(batching, rows)
        self.forward_passes += len(cuts)
        for cut in cuts:
            passes.append(forward := ForwardPass(cut, self.requests, batching.fast.sampling or draw, self._debug))
            # Drafts and scores are read from their logits later, when another replay would have written over them.
            may_replay = cut is cuts[-1] or (self.limits.stages == 1 and not cut[0].metadata.keeps_all_logits)
            forward.launch(partial(self._start, batching, forward, may_replay))
            if self.limits.stages == 1:
                forward.start_sampling()
            elif cut is not cuts[-1]:
                forward.wait()
        return passes

    def _split_into_passes(self, batching: Batching, rows: list[Row]) -> list[list[Rectangle]]:
        """The rectangles of each forward pass. A GPU's graphs are preferred to a ragged pass if they take every row."""
        singles, together, limits, fast = [], [], batching.budget.passes, batching.fast
        for row in rows:
            if (scores := bool(self.requests[row.id].next_to_score)) or row.is_atomic or row.is_isolated:
                singles.append([Rectangle((row,), scores)])
            else:
                together.append(row)
        others = rectangles(together, limits, fast.gathers)
        is_on_cpu = batching.runner.device.type == "cpu"  # where a further pass costs more than any graph saves
        if batching.runner.is_ragged and others[1:] and (is_on_cpu or not all(map(fast.shape_for_rows, others))):
            return [*singles, *packed(others, limits)]
        return [*singles, *([rectangle] for rectangle in others)]

    def _start(self, batching: Batching, forward: ForwardPass, may_replay: bool) -> Callable[[], list[torch.Tensor]]:
        self._reallocate(batching)
        [(first, state), *_], [rectangle, *others] = forward.rows, forward.rectangles
        if first.is_atomic and state.prompt.image_digest:
            logits = self._prefill_pictures(batching, rectangle, state, forward.nans)
            return lambda: [logits]
        if any(state.has_pictures_apart for _, state in forward.rows):
            rectangle, *others = (self._with_shifts(batching, each) for each in forward.rectangles)
        is_plain = others or first.is_isolated or not may_replay
        shape = None if is_plain else batching.fast.shape_for_rows(rectangle)
        forward.is_replay = shape is not None
        return batching.runner.start([rectangle, *others], forward.nans, shape)

    def _prefill_pictures(
        self, batching: Batching, rectangle: Rectangle, state: RequestState, nans: NanReport
    ) -> torch.Tensor:
        if not self._batches_pictures:
            raise Unbatchable("it has pictures")
        if batching.pictures and state.has_pictures_apart:
            logits = batching.pictures.prefill(state.prompt, _positions(batching, state), rectangle.metadata, nans)
        else:
            logits = batching.generate_prefill.prefill(rectangle.metadata, state, nans)
        state.prompt.unload_pictures()
        return logits

    def _with_shifts(self, batching: Batching, rectangle: Rectangle) -> Rectangle:
        def shifted(row: Row) -> Row:
            if not (state := self.requests[row.id]).has_pictures_apart:
                return row
            return replace(row, position_shift=_positions(batching, state).shift_at(row.location.start))

        return replace(rectangle, rows=tuple(map(shifted, rectangle.rows)))

    @torch.inference_mode()
    def _finish(self, batching: Batching, passes: list[ForwardPass]) -> list[Output]:
        outputs: list[Output] = []
        for forward in passes:
            rows = [state for row, state in forward.rows if state.needs(row)]
            forward.finish()
            if any(state.graph_gave_nan and state.output.samples for state in rows):
                self._stop_replaying(batching)
            if isinstance(forward.error, Unbatchable) and len(rows) == 1 and rows[0].prompt.image_digest:
                self._stop_batching_pictures(forward.error)
            outputs += (state.take_output() for state in rows)
        if self.speculator:
            has_failed = any(forward.error for forward in passes)
            self.speculator.note_step([row for forward in passes for row, _ in forward.rows], has_failed)
        for note in batching.fast.take_notes():
            self._notify(note)
        return outputs

    def _step_generate(self, state: RequestState) -> list[Output]:
        """`generate()` makes a cache of its own, for which the KV cache gives up its memory."""
        if state.is_done:  # the step was scheduled ahead, and the cache may be in use again
            return []
        if self.batching and self.batching.runner.kv_cache.size != CacheSize():
            self.batching.release()
            if self.batching.runner.kv_cache.is_8bit:
                message = (
                    "a request is answered by the model's generate(), whose KV cache isn't 8-bit, and may not fit."
                )
                self._notify(Finding("quantization", message, severity="note"))
        return self._generate.step(state)

    def _reallocate(self, batching: Batching) -> None:
        """After `generate()` has had the KV cache's memory."""
        if batching.runner.kv_cache.size != batching.budget.size:
            self._allocate(batching)

    def _allocate(self, batching: Batching) -> None:
        depths = self.speculator.depths if self.speculator else ()
        batching.allocate([1, *(1 + depth for depth in depths)])
        if depths and batching.fast.sampling:
            batching.fast.sampling.expect_drafts()
        for note in batching.fast.take_notes(from_all_ranks=True):
            self._notify(note)

    def _stop_replaying(self, batching: Batching) -> None:
        for state in list(self.requests.values()):
            state.graph_gave_nan = False
        batching.fast.stop_replaying("gave NaN where the plain path doesn't")

    def _stop_batching_pictures(self, reason: Unbatchable) -> None:
        if self._batches_pictures:
            self._report("requests with pictures one at a time", reason)
        self._batches_pictures = False

    def _report_limits(self, batching: Batching) -> None:
        if batching.trial.warning:
            self._notify(batching.trial.warning)
        if batching.context < self.served_context:
            beyond = f"requests of {batching.context:,} tokens or more one at a time"
            self._report(beyond, "there the longest sequence of a batch would change the others")
        if batching.budget.rows < _FEW_ROWS:
            message = f"the GPUs have room for only {counted(batching.budget.rows, 'answer')} in a step."
            self._notify(Finding("batching", message, "a shorter --context, a higher --batch or more GPUs", "note"))

    def _report(self, what: str, reason: object) -> None:
        self._notify(Finding("batching", f"this model answers {what}, because {reason}.", severity="note"))


def _positions(batching: Batching, state: RequestState) -> Positions:
    """They are computed in the thread that runs the model, since its code may keep something of them."""
    assert batching.pictures
    state.positions = state.positions or batching.pictures.positions(state.prompt)
    return state.positions
