"""Sets batching up for a loaded model: the trial, the fast paths, the memory budget, and the KV cache."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch

from spanwise import verify
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.engine.batch import CacheSize, Shift, pages_for
from spanwise.engine.block_manager import window_pages
from spanwise.engine.sequence import Span
from spanwise.findings import Finding, summary
from spanwise.frontend.prompt import Prompt
from spanwise.kernels.paged.ranked import runs_on
from spanwise.planning.pictures import reads_pictures_apart
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.runtime.recording import language_model_of
from spanwise.utils.units import counted
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.verify import is_fatal
from spanwise.worker.backends.padded import Rectangle
from spanwise.worker.backends.ragged import HAS_ATTENTION_INTERFACE
from spanwise.worker.budget import Budget, Budgeter
from spanwise.worker.cache import paged_attention
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.kv_cache import KVCache, Unbatchable
from spanwise.worker.cpu_linear import replace_float32_linears
from spanwise.worker.fusion import fuse_small_ops
from spanwise.worker.generate_prefill import GeneratePrefill
from spanwise.worker.graphs import pool, sampling
from spanwise.worker.graphs.cpu import CpuGraphPool
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.sampling import SamplingGraphs
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.mtp_layer import HeadLayer, HiddenStates, Tap
from spanwise.worker.picture_prefill import TRIAL_ANSWER, PicturePrefill, TrialPrompt
from spanwise.worker.rank_group import RankGroup, rpc
from spanwise.worker.replacements import Replacements
from spanwise.worker.step_graphs import Shape, shapes_for
from spanwise.worker.trial import TRIAL_LENGTH, WRONG_LOGITS, Trial

_CPU_GRAPH_TOKENS = 16  # in a step. With more, the model's Python is a small part of it
_EAGER_STEPS = 32  # of one shape on the CPU, in which a graph saves about what its capture and its check cost


class FastDecoding:
    """Turns paged attention and CUDA graphs on, each once it has given the trial's logits on these GPUs.

    A model's first start captures all the graphs of plain steps. A later one captures the smallest, and the others on
    demand. Those for steps with draft tokens are always captured on demand, but not in a pipeline: a capture would
    write over its other stages' pages, and over the steps in flight.
    """

    def __init__(self, trial: Trial, is_allowed: bool) -> None:
        self._trial, self._runner = trial, trial.runner
        self._may_capture = is_allowed and trial.runner.device.type == "cuda"
        self._notes: list[Finding] = []
        if is_allowed and not self._may_capture and any(gpu.index >= 0 for gpu in trial.runner.ranks.plan.gpus):
            self._notes.append(verify.turned_off(pool.NAME, "these GPUs", "needs the embeddings on one of them"))
        self.gathers = True  # a decode step copies keys out of their pages
        self.sampling: SamplingGraphs | None = None
        self._postponed: set[Shape] = set()
        self._draft_shapes: list[Shape] = []
        if self._may_capture:
            trial.prepare_proofs()
        if is_allowed and HAS_ATTENTION_INTERFACE:
            self._try_paged_attention()

    @property
    def prefill_gathers(self) -> bool:
        """Only the Triton kernel is for prefill too."""
        return self.gathers or any(self._runner.ranks.collective_rpc(_gathers_in_prefill, self._runner.kv_cache))

    @property
    def in_use(self) -> set[tuple[str, str]]:
        """Each fast path's name, with a device of this process."""
        attention, graphs = self._runner.kv_cache.paged_attention, self._runner.graphs.values()
        used = {(pool.NAME, str(device)) for programs in graphs for device in programs[0].program.devices}
        used |= self._runner.replacements.in_use
        return used | (attention.in_use if attention else set()) | (self.sampling.in_use if self.sampling else set())

    def take_notes(self, from_all_ranks: bool = False) -> list[Finding]:
        """What has been turned off since the last call."""
        ranks, owners = self._runner.ranks, (self._runner.kv_cache, self._runner.replacements)
        by_rank = ranks.collective_rpc(_take_notes, *owners) if from_all_ranks else [_take_notes(None, *owners)]
        notes, self._notes = self._notes, []
        return [*(note for rank in by_rank for note in rank), *notes]

    def capture(self, budget: Budget, context: int, counts: Sequence[int], samples: bool) -> None:
        """For steps of `counts` tokens in a row. The KV cache must be empty, since the checks write to it."""
        runner = self._runner
        if not self._may_capture or context <= TRIAL_LENGTH + 1:
            return
        runner.ranks.collective_rpc(_open_pool, runner.kv_cache, budget.graph_room)
        graphs = runner.kv_cache.graphs
        if not graphs:  # they are blamed for a crash
            return
        self.gathers |= any(runner.ranks.collective_rpc(_has_lost_kernel, runner.kv_cache))
        pads_freely = not self.gathers and (runner.is_ragged or runner.ranks.depth == 1)  # a mask goes to every stage
        shapes = shapes_for(budget.rows, counts, context, pads_freely, has_masks=not runner.is_ragged)
        self._draft_shapes = shapes_for(budget.rows, [1], context, not self.gathers, has_masks=True)
        early = [shape for shape in shapes if shape.count == 1 or runner.ranks.depth > 1]
        have_passed = self._trial.memo.under("graphs", [*map(astuple, early)], self.gathers)
        self._postponed, smallest = set(shapes), shapes[0]
        failure = self._capture(graphs, smallest) if have_passed.recall() else None
        if not runner.graphs:
            for shape in sorted(early, key=lambda shape: shape.size, reverse=True):
                # If the smallest fails as well, the cause is the model's code, and no other shape is tried.
                failure = self._capture(graphs, shape) or failure
                if not runner.graphs and shape != smallest:
                    failure = self._capture(graphs, smallest) or failure
                if not runner.graphs:
                    self.stop_replaying(failure or WRONG_LOGITS)
                    return
        have_passed.keep(True)
        if samples and not verify.is_barred(sampling.NAME, runner.device):
            vocabulary, postpones = self._trial.vocabulary, not self._postponed.isdisjoint(early)
            self.sampling = SamplingGraphs(graphs, runner.device, vocabulary, budget.rows, postpones)
        self._note_eager_blocks()

    def shape_for(self, metadata: AttentionMetadata, shifts: Iterable[Shift] = ()) -> Shape | None:
        """The smallest graph that can take this step. If that was postponed, it is captured and checked now."""
        shifts, graphs = list(shifts), self._runner.kv_cache.graphs
        while graphs and (shape := self._runner.shape_for(metadata, shifts, self._postponed)):
            if shape not in self._postponed:
                return shape
            with self._trial.keeping_cache():
                self._capture(graphs, shape)
        return None

    def shape_for_rows(self, rectangle: Rectangle) -> Shape | None:
        return self.shape_for(rectangle.metadata, (row.position_shift for row in rectangle.rows))

    def draft_shape(self, metadata: AttentionMetadata) -> Shape | None:
        """The shape of the graph that a drafter's pass on this KV cache should have, if any."""
        return min((shape for shape in self._draft_shapes if self._may_capture and shape.holds(metadata)), default=None)

    def awaits_graph(self, rows: int, count: int) -> bool:
        """Whether steps of this size run eagerly only until they have been common."""
        return False

    def stop_replaying(self, failure: str) -> None:
        if self._may_capture and (graphs := self._runner.kv_cache.graphs):
            graphs.turn_off(pool.NAME, failure)
        self._runner.graphs, self.sampling, self._may_capture, self._postponed = {}, None, False, set()

    def _capture(self, graphs: GraphPool, shape: Shape) -> str | None:
        """Capture and check a shape that hasn't been tried. Returns its failure, which costs only that shape.

        Wrong logits cost them all: every graph is recorded the same way, so the others may have passed by chance.
        """
        if shape not in self._postponed:
            return None
        self._postponed.remove(shape)
        if failure := graphs.attempt(pool.NAME, shape.rows, partial(self._check_graph, shape)):
            self._runner.graphs.pop(shape, None)
        if failure == WRONG_LOGITS:
            self.stop_replaying(WRONG_LOGITS + ", here or in a later stage" * (self._runner.ranks.depth > 1))
        return failure

    def _check_graph(self, shape: Shape) -> str | None:
        self._trial.capture(shape)
        is_right = self._trial.decodes_in(shape.rows, shape.count, shape)
        if is_right and shape.count > 1 and shape.rows == 1 and self._runner.kv_cache.size.states:
            is_right = self._trial.takes_states_back(shape.count, shape)
        return None if is_right else WRONG_LOGITS

    def _try_paged_attention(self) -> None:
        runner, kv_cache = self._runner, self._runner.kv_cache
        if not any(runner.ranks.collective_rpc(_set_paged_attention, kv_cache, True)):
            self.gathers = bool(kv_cache.pages)
            return

        def check() -> str | None:
            """In the first decode step each layer compares the kernel with its own code. The second uses it alone."""
            is_right, self.gathers = self._trial.decodes_in(2), kv_cache.has_gathered
            return None if is_right else WRONG_LOGITS

        devices = list(kv_cache.paged_attention.devices) if kv_cache.paged_attention else []
        if failure := verify.run_check(paged_attention.NAME, devices, check):
            self._notes += [*self.take_notes(True), verify.turned_off(paged_attention.NAME, runner.device, failure)]
            self.gathers = True
            runner.ranks.collective_rpc(_set_paged_attention, kv_cache, False)
        elif not (self.gathers or runner.is_ragged):
            self._try_deferring_masks()

    def _try_deferring_masks(self) -> None:
        """Every layer's keys reach the kernel untouched. If its mask does too, a plain one need never be made."""
        runner, trial = self._runner, self._trial
        runner.defers_masks = True
        try:
            runner.defers_masks = trial.decodes_in(2) and trial.decodes_in(2, count=4)
        except Exception as error:  # code that uses its mask itself fails in any way
            if is_fatal(error):
                raise
            runner.defers_masks = False

    def _note_eager_blocks(self) -> None:
        eager = next(iter(self._runner.graphs.values()))[0].program.eager
        names = [name for name, module in self._runner.model.named_modules() if module in eager]
        if names and not self._runner.ranks.plan.cpu_weights:
            which = names[0] + f" and {counted(len(names) - 1, 'other module')}" * (len(names) > 1)
            message = f"the code of {which} waits for the GPU, so it runs eagerly between the graphs."
            self._notes.append(Finding("fast-path", message, severity="note"))


class CpuDecoding(FastDecoding):
    """Without a GPU, padding rows would cost time. So each batch size gets a graph of its own, once it has been common.

    Only steps that read their keys in place have one, as only their time doesn't depend on the padded length.
    """

    def __init__(self, trial: Trial, is_allowed: bool) -> None:
        super().__init__(trial, is_allowed)
        self._may_capture = is_allowed and trial.runner.is_ragged and trial.runner.ranks.depth == 1
        self._steps: Counter[Shape] = Counter()
        self._draft_passes: Counter[Shape] = Counter()
        self._context = 0

    def capture(self, budget: Budget, context: int, counts: Sequence[int], samples: bool) -> None:
        self._steps, self._context = Counter(), context
        if self._may_capture and context > TRIAL_LENGTH + 1 and not verify.is_barred(pool.NAME, self._runner.device):
            self._runner.ranks.collective_rpc(_open_cpu_pool, self._runner.kv_cache)

    def shape_for(self, metadata: AttentionMetadata, shifts: Iterable[Shift] = ()) -> Shape | None:
        runner, shape = self._runner, Shape(len(metadata.rows), metadata.count, self._context)
        graphs, is_small = runner.kv_cache.graphs, shape.rows * shape.count <= _CPU_GRAPH_TOKENS
        if self.gathers or not (
            graphs and self._may_capture and is_small and runner.shape_for(metadata, shifts, [shape])
        ):
            return None
        self._steps[shape] += 1
        if self._steps[shape] == _EAGER_STEPS:
            self._postponed.add(shape)
            with self._trial.keeping_cache():
                if (failure := self._capture(graphs, shape)) and not runner.graphs:
                    self.stop_replaying(failure)
        return shape if shape in runner.graphs else None

    def awaits_graph(self, rows: int, count: int) -> bool:
        return self._may_capture and 0 < self._steps[Shape(rows, count, self._context)] < _EAGER_STEPS

    def draft_shape(self, metadata: AttentionMetadata) -> Shape | None:
        shape = Shape(len(metadata.rows), 1, self._context)
        self._draft_passes[shape] += 1
        is_common = self._draft_passes[shape] >= _EAGER_STEPS and shape.rows <= _CPU_GRAPH_TOKENS
        may_capture = self._may_capture and self._runner.ranks.shards == 1  # other ranks have parts of the output layer
        return shape if may_capture and not self.gathers and is_common and shape.holds(metadata) else None


def _devices_of(kv_cache: KVCache) -> set[torch.device]:
    return {pages.device for pages in kv_cache.pages.values()}


@rpc
def _set_paged_attention(plan: Plan, kv_cache: KVCache, is_on: bool) -> bool:
    own = _devices_of(kv_cache) if is_on else ()
    devices = {device for device in own if runs_on(device) and not verify.is_barred(paged_attention.NAME, device)}
    longest = plan.max_context
    kv_cache.paged_attention = paged_attention.PagedAttention(devices, longest) if devices else None
    return bool(devices)


@rpc
def _gathers_in_prefill(plan: Plan, kv_cache: KVCache) -> bool:
    return bool(kv_cache.paged_attention and not kv_cache.paged_attention.prefills)


@rpc
def _has_lost_kernel(plan: Plan, kv_cache: KVCache) -> bool:
    """Whether paged attention has failed a proof since the start."""
    return bool(kv_cache.paged_attention and kv_cache.paged_attention.devices != _devices_of(kv_cache))


@rpc
def _open_cpu_pool(plan: Plan, kv_cache: KVCache) -> None:
    kv_cache.graphs = CpuGraphPool()


@rpc
def _open_pool(plan: Plan, kv_cache: KVCache, room: dict[GpuAllocation, int]) -> None:
    own = {gpu.index: room[gpu] for gpu in plan.gpus if gpu in room}
    for_one_token = {gpu.index: gpu.graphs for gpu in plan.gpus}
    is_barred = any(verify.is_barred(pool.NAME, torch.device("cuda", index)) for index in own)
    kv_cache.graphs = GraphPool(own, for_one_token) if own and not is_barred else None


@rpc
def _take_notes(plan: Plan | None, kv_cache: KVCache, replacements: Replacements) -> list[Finding]:
    attention = kv_cache.paged_attention
    sources = replacements.verifier, attention and attention.verifier, kv_cache.graphs
    return [note for source in sources if source for note in source.take_notes()]


@dataclass(frozen=True)
class Batching:
    """The runner, the memory budget and the fast paths of a model that has passed the trial."""

    runner: ModelRunner
    pictures: PicturePrefill | None  # if it has passed its trial
    generate_prefill: GeneratePrefill  # for the pictures that it can't take
    budget: Budget
    served_context: int
    context: int  # a sequence in a batch is shorter
    trial: Trial
    fast: FastDecoding
    head: HiddenStates | None = None  # what each step stores for an MTP head, or for another reader of hidden states

    @torch.inference_mode()
    def allocate(self, counts: Sequence[int] = (1,), samples: bool = True) -> None:
        """Give the KV cache its memory, and capture graphs for steps of `counts` tokens a row, and for sampling."""
        self.runner.resize_cache(self.budget.size)
        self.fast.capture(self.budget, self.context, counts, samples)

    def release(self) -> None:
        self.fast.sampling = None
        self.runner.resize_cache(CacheSize())

    @torch.inference_mode()
    def prove_verifying(self) -> None:
        """Raise `Unbatchable`, unless steps with draft tokens, and those after them, give the plain logits."""
        has_states = bool(self.budget.size.states)
        if not (self.budget.limits.chunks or has_states):  # a recurrent layer takes drafts by its decode path
            raise Unbatchable("this model reads only one token at a time after its prompt")
        if self.budget.size.states == 1:
            raise Unbatchable("there is no room for a second recurrent state, which a draft token needs")
        try:
            if not self.trial.decodes_in(2, count=4):
                raise Unbatchable("this model doesn't give the right logits for several new tokens at once")
            if has_states and not self.trial.takes_states_back():
                raise Unbatchable("this model's recurrent state is wrong after a rejected draft token")
        except Exception as error:  # code that expects one token after a prompt fails in any way
            if isinstance(error, Unbatchable) or is_fatal(error):
                raise
            raise Unbatchable(f"this model's code fails on draft tokens ({summary(error)})") from error

    def takes_pictures_apart(self, prompt: Prompt) -> bool:
        """Whether each of its pictures can have a step of its own. A window's pages must hold it beside the window."""
        if not (self.pictures and prompt.pictures and prompt.pictures[-1].stop < prompt.length):
            return False
        largest, pools = max(picture.stop - picture.start for picture in prompt.pictures), self.budget.size.pages
        most = pages_for(self.context)
        return all(pages >= min(window_pages(window, largest), most) for window, pages in pools.items() if window)

    def atomic_spans(self, prompt: Prompt) -> tuple[Span, ...]:
        """The parts of a prompt that must each be prefilled in one step."""
        if self.takes_pictures_apart(prompt):
            return tuple(Span(picture.start, picture.stop, picture.digest) for picture in prompt.pictures)
        stop = self.generate_prefill.span_length(prompt) if prompt.image_digest else 0
        stop = stop if self.budget.limits.chunks else max(stop, prompt.length - self.trial.is_causal)
        return (Span(0, stop, prompt.image_digest),) if stop else ()


@torch.inference_mode()
def start_batching(
    model: Any,
    example: dict[str, Any],
    contexts: int,
    ranks: RankGroup,
    trial_prompt: TrialPrompt | None = None,
    head: MtpHead | Tap | None = None,
) -> Batching:
    """`example` has the inputs of a text prompt. The cache holds `contexts` full ones at most. Raises `Unbatchable`.

    With a `head`, or only the place where its hidden states are read, each step also stores what that drafts from.
    """
    if hasattr(model, "active_peft_config"):
        raise Unbatchable("its adapter works on each prompt as a whole")
    if language_model_of(model).config.is_encoder_decoder:
        raise Unbatchable("it has an encoder")
    if ranks.plan.context <= TRIAL_LENGTH:
        raise Unbatchable("its context is tiny")
    _ask_for_dynamic_cache(model)
    try:
        trial = Trial(model, example, ranks)
        if chunks := trial.takes_chunks():
            trial.try_ragged()
        pictures = _try_pictures(trial, trial_prompt) if chunks and trial_prompt else None
        if ranks.plan.kv_cache:
            trial.quantize_cache(chunks)
        stored = _store_for(head, trial) if head else None
        budgeter = Budgeter(trial.runner, contexts)
        decoding = FastDecoding if any(gpu.index >= 0 for gpu in ranks.plan.gpus) else CpuDecoding
        fast = decoding(trial, is_allowed=not model.forward.config.enforce_eager)
        memo = trial.memo.under(fast.gathers, fast.prefill_gathers, sorted(trial.runner.replacements.in_use))
        budgeter.fit_context(chunks, fast.prefill_gathers, memo)
        longest = trial.longest_batched(budgeter.served_context)
        has_atomic_spans = bool(ranks.plan.images) or not chunks
        budget = budgeter.divide(longest, chunks, has_atomic_spans, fast.gathers, fast.prefill_gathers, memo)
    except Exception as error:  # a model that isn't an ordinary decoder fails in any way
        if isinstance(error, Unbatchable | torch.cuda.OutOfMemoryError) or is_fatal(error):
            raise
        raise Unbatchable(f"its code fails in a batch ({summary(error)})") from error
    by_generate = GeneratePrefill(trial.runner, trial.tolerance)
    return Batching(trial.runner, pictures, by_generate, budget, budgeter.served_context, longest, trial, fast, stored)


def _store_for(head: MtpHead | Tap, trial: Trial) -> HiddenStates:
    """Add a head's tensors to the KV cache, by a step that writes them. If that fails, the cache stays as it was."""
    runner, kv_cache = trial.runner, trial.runner.kv_cache
    if isinstance(head, tuple):
        stored = HiddenStates(head)
    else:
        fuse_small_ops(head, runner.replacements)
        replace_float32_linears(head, runner.replacements)
        stored = HeadLayer(runner.language_model, head, len(runner.convention.text_shift))
    own = dict(kv_cache.pages), dict(kv_cache.states)
    trial.prefill_example()
    if stored.failure:
        kv_cache.pages, kv_cache.states = own
    else:
        trial.memo = trial.memo.under(type(stored).__name__)  # its steps take more memory
    return stored


def _try_pictures(trial: Trial, trial_prompt: TrialPrompt) -> PicturePrefill | None:
    """The trial has two pictures, if there is room for `generate()` to take them at once."""
    runner, plan = trial.runner, trial.runner.ranks.plan
    if not (plan.images and trial.is_causal and reads_pictures_apart(runner.model)):
        return None
    pictures = PicturePrefill(runner)

    def passes() -> bool:
        for count in range(min(plan.images, 2), 0, -1):
            prompt = trial_prompt(pictures.placeholder, count)
            if prompt.length + len(TRIAL_ANSWER) < plan.context:
                with suppress(torch.cuda.OutOfMemoryError) if count > 1 else nullcontext():
                    return pictures.passes_trial(prompt, trial.tolerance)
        return False

    try:
        return pictures if trial.memo.under("pictures", min(plan.images, 2)).get(passes) else None
    except Exception as error:  # code that expects its pictures in the first step fails in any way
        if is_fatal(error):
            raise
        return None


def _ask_for_dynamic_cache(model: Any) -> None:
    """Training often leaves `use_cache` off in a checkpoint. In transformers 4, a window needs the cache named."""
    for owner in (model, language_model_of(model)):
        if settings := getattr(owner, "generation_config", None):
            settings.use_cache = True
            if TRANSFORMERS_5:
                settings.cache_implementation = None
