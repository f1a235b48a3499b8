"""From a model's name to a model on its GPUs: read the checkpoint, plan, and load as planned."""

import logging
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any

import torch

from spanwise.checkpoint.assistant import require_standalone
from spanwise.checkpoint.draft import read_draft
from spanwise.checkpoint.fingerprint import check_unchanged
from spanwise.checkpoint.hub import access_failure
from spanwise.checkpoint.model import Checkpoint, read_checkpoint
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.checkpoint.newer import is_newer, too_new
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.checkpoint.unmatched import other_config
from spanwise.compat.dtypes import building_in
from spanwise.compat.failures import blaming_own_code, own_code_failure
from spanwise.compat.own_code import is_own_code
from spanwise.config import LoadOptions
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal, summary
from spanwise.hardware.attention import requested_attention
from spanwise.hardware.check_runner import CheckRunner
from spanwise.hardware.gpus import Gpu, describe_gpus
from spanwise.hardware.links import RISK, probe_links
from spanwise.hardware.occupancy import busy_gpus
from spanwise.kernels.sinks import attend_in_parts
from spanwise.patches import (
    divert_weights,
    experts_for_adapters,
    no_adapter_lookup,
    no_casting_notice,
    no_dispatch,
    no_mmap,
    own_code_support,
    safe_copies,
    skip_weights,
)
from spanwise.planning.blocks import blocks_by_name, named_tensors, place_of
from spanwise.planning.choices import saying_which_fit
from spanwise.planning.experts import automatic_experts, choose_experts_kernel
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.parallelism import Parallelism, layouts
from spanwise.planning.pipeline import OTHER_RANK
from spanwise.planning.plan import Plan
from spanwise.planning.planner import Planner
from spanwise.planning.tracing.engine_profiler import Engine
from spanwise.planning.whole_prompts import WholePrompts
from spanwise.quantization.formats.base import Tensors
from spanwise.quantization.layers.experts import is_fused_experts, is_packed
from spanwise.quantization.layers.fast_paths import enable_fast_paths
from spanwise.quantization.loading import PackedLoading
from spanwise.quantization.packed import PackedCheckpoint
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.selection import checked_recipe
from spanwise.runtime.adapters import load_adapter
from spanwise.runtime.arguments import from_pretrained_arguments
from spanwise.runtime.cache_check import check_own_code, turn_cache_off
from spanwise.runtime.config import RuntimeConfig
from spanwise.runtime.load_report import checking_keys
from spanwise.runtime.mtp import read_head
from spanwise.runtime.placement import apply_map, device_in, main_device_of
from spanwise.runtime.streamed_experts import stream_experts
from spanwise.runtime.verification import compare_with_plan
from spanwise.sharding.loading import ShardLoading, require_sliceable
from spanwise.utils.scoped import scoped_value

_log = logging.getLogger("spanwise")
_MISSHAPEN = re.compile("ignore_mismatched_sizes|automatic conversion of the weights|Trying to set a tensor of shape")

# True during a load. `protect` then leaves `from_pretrained` and `model.to` alone: those calls are not the program's.
loading = ContextVar("loading", default=False)

# While transformers builds a model it changes the whole process (the default dtype, weight tying), and then changes it
# back. Two threads that did so at once would each restore what the other had set.
one_load_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Loader:
    """A checkpoint with its plan. Call `check`, then `load`."""

    checkpoint: Checkpoint
    plan: Plan
    needs: MemoryNeeds
    engine: Engine | None = None  # that the plan is for
    whole_prompts: WholePrompts | None = None  # where the plan is for chunks

    @classmethod
    def prepare(
        cls,
        name_or_path: str | os.PathLike[str],
        options: LoadOptions,
        model_class: Any = None,
        gpus: Sequence[Gpu] | None = None,
        with_remedies: bool = True,
        engine: Engine | None = None,
    ) -> "Loader":
        """Read a checkpoint's config and headers, and plan it for these GPUs, or else for this machine's.

        Without an `engine`, the plan is for the model's own `generate()`.
        """
        with _advising_built_in(name_or_path, options), _inspecting(options, model_class):
            machine = describe_gpus() if gpus is None else gpus
            with saying_which_fit(machine, options):
                checkpoint = read_checkpoint(name_or_path, options, model_class)
            if engine:
                require_standalone(checkpoint)
            return cls.for_gpus(checkpoint, machine, with_remedies, engine)

    @staticmethod
    def read(name_or_path: str, options: LoadOptions) -> Checkpoint:
        """The first half of `prepare`, for a pipeline's rank, which doesn't know all the GPUs yet."""
        with _inspecting(options):
            return read_checkpoint(name_or_path, options)

    @classmethod
    def for_gpus(
        cls, checkpoint: Checkpoint, gpus: Sequence[Gpu], with_remedies: bool = True, engine: Engine | None = None
    ) -> "Loader":
        with _inspecting(checkpoint.options):
            plan, problem = Planner(checkpoint, gpus, engine).plan(with_remedies)
        whole = WholePrompts(
            replace(problem, needs=problem.needs.without_chunks()), plan, partial(_tracing, checkpoint.options)
        )
        return cls(checkpoint, plan, problem.needs, engine, whole if plan.prefill_chunk else None)

    @classmethod
    def for_plan(cls, checkpoint: Checkpoint, gpus: Sequence[Gpu], plan: Plan) -> "Loader":
        """For a rank, whose part of the plan rank 0 has made."""
        with _inspecting(checkpoint.options):
            return cls(checkpoint, plan, Planner(checkpoint, gpus).needs(plan.dtype))

    def for_draft(self) -> "Loader | None":
        """The loader of the draft model, if there is one, within the memory that this plan gives it."""
        if not self.checkpoint.options.draft_model:
            return None
        with _inspecting(self.checkpoint.options):
            draft = read_draft(self.checkpoint, self.plan.context, self.plan.dtype)
        main = next((gpu for gpu in self.plan.gpus[:1] if gpu.index >= 0), None)
        machine = [replace(gpu, free=sys.maxsize) for gpu in describe_gpus() if main and gpu.index == main.index]
        limited = replace(draft.options, max_memory=main.draft if main else None)
        return self.for_gpus(replace(draft, options=limited), machine, engine=self.engine)

    def layouts(self, gpus: Sequence[Gpu], users: int) -> list[Parallelism]:
        """The ways in which its engine fits on these GPUs, with the default first."""
        assert self.engine
        with _inspecting(self.checkpoint.options):
            return layouts(self.checkpoint, gpus, self.engine, users)

    def check(self) -> None:
        """Raise `SpanwiseError` if anything stands in the way of loading."""
        raise_errors(self.plan.findings)
        if any(finding.cause == "weights-missing" for finding in self.plan.findings):
            message = (
                f"{self.checkpoint.name} has no weights: no model.safetensors, pytorch_model.bin or index of shards."
            )
            raise refusal("weights-missing", message, "copy them into that folder")

    def load(self, notify: Callable[[Finding], object] = _log.warning, generates: bool = False) -> Any:
        """Load the weights, install the hooks, and compare with the plan. Returns what `from_pretrained` does.

        transformers reads each weight from its file straight to the device that the plan's device map names.
        A model whose KV cache is wrong is refused, unless it has `use_cache=False` and no engine `generates`.
        If the plan has a shard, the model is that rank's, and runs once `connect_model` has been called.
        """
        checkpoint, plan = self.checkpoint, self.plan
        recast = checkpoint.options.dtype == "auto" and plan.dtype != checkpoint.dtype
        config = RuntimeConfig(
            plan.attention,
            getattr(torch, plan.dtype) if recast else None,
            self.test_links(notify),
            enforce_eager=checkpoint.options.enforce_eager,
        )
        checkpoint.download()
        shard = self._shard_loading()
        with _advising_built_in(checkpoint.name, checkpoint.options), self._loading(shard), self._explaining_failures():
            arguments = from_pretrained_arguments(checkpoint, plan, self.needs)
            with checking_keys(checkpoint, self.needs.model, self.needs.matches, self._is_on_other_rank) as check:
                location = None if checkpoint.gguf else checkpoint.source.location
                loaded = checkpoint.model_class.from_pretrained(location, **arguments)
            model, *loading_info = loaded if isinstance(loaded, tuple) else (loaded,)
            if checkpoint.gguf:  # PEFT writes it into an adapter
                model.name_or_path = model.config.name_or_path = checkpoint.name
            raise_errors(unmatched := check(model))
            cut = shard.selections if shard else {}
            wrapper = load_adapter(model, checkpoint, cut) if checkpoint.adapter else None
            _detach_from_files(model)
            check_unchanged(checkpoint)
            apply_map(model, plan.device_map, config, wrapper=wrapper)
        findings = list(compare_with_plan(model, plan, self.needs, cut))
        raise_errors(findings)
        findings += (each for each in unmatched if each.cause not in {known.cause for known in plan.findings})
        if not config.enforce_eager:
            findings += (*enable_fast_paths(model), *stream_experts(model, plan))
        for each in findings:
            notify(each)
        if plan.attention != "eager":
            attend_in_parts(model)
        if isinstance(stored := self.needs.quantization, PackedCheckpoint) and not stored.is_expanded:
            model.config.quantization_config = stored.format.settings  # for a program that reads it
        if any(is_fused_experts(module) and is_packed(module) for module in model.modules()):
            weakref.finalize(model, experts_for_adapters.hold())
        for layer in automatic_experts(model) if plan.experts_kernel else ():
            layer.config._experts_implementation_internal = plan.experts_kernel
        _unset_generation_pad_token(model)
        if checkpoint.options.from_pretrained.get("use_cache") is False and not generates:
            turn_cache_off(model)
        elif finding := self._check_own_code(model):
            # A script's auto class has moved `use_cache=False` into the config.
            is_unwanted = checkpoint.class_is_given and getattr(checkpoint.config, "use_cache", True) is False
            if finding.severity == "error" and is_unwanted:
                turn_cache_off(model)
            else:
                raise_errors([finding])
                notify(finding)
        model = model if wrapper is None else wrapper
        return (model, *loading_info) if checkpoint.model_arguments.get("output_loading_info") else model

    def load_head(self, model: Any, notify: Callable[[Finding], object] = _log.warning) -> MtpHead:
        """Load the MTP head onto the main device, after the `model`. Any failure is raised as a `SpanwiseError`.

        It gets no hooks, since it is on one device, and the engine calls it under the model's guard.
        """
        checkpoint, options = self.checkpoint, self.checkpoint.options
        try:
            with one_load_at_a_time, scoped_value(loading, True), safe_copies.held():
                head = read_head(checkpoint, self.needs.model, main_device_of(self.plan.device_map))
                _detach_from_files(head)
        except SpanwiseError:
            raise
        except Exception as error:  # a damaged file can fail in any way
            raise refusal("speculation", f"its MTP head can't be loaded. {summary(error)}") from error
        head.config._attn_implementation_internal = model.get_decoder().config._attn_implementation
        for note in () if options.enforce_eager else enable_fast_paths(head):
            notify(note)
        if kernel := choose_experts_kernel(head, options):
            head.config._experts_implementation_internal = kernel
        return head

    def _check_own_code(self, model: Any) -> Finding | None:
        is_whole = OTHER_RANK not in self.plan.device_map.values() and not self.plan.shard
        wanted = is_whole and is_own_code(type(model)) and not self.checkpoint.pooling
        found = check_own_code(model, self.checkpoint, self.plan.context) if wanted else None
        return found and _with_built_in_advice(found, self.checkpoint.name, self.checkpoint.options)

    @contextmanager
    def _loading(self, shard: ShardLoading | None) -> Iterator[None]:
        """What must be in force while the model is built and its weights are read."""
        checkpoint, plan = self.checkpoint, self.plan
        no_casting_notice.hold()
        with (
            one_load_at_a_time,
            _supporting_own_code(checkpoint.options, checkpoint.model_class),
            _building_with(plan.attention, checkpoint.options),
            building_in(plan.dtype),
            scoped_value(loading, True),
            safe_copies.held(),
            no_dispatch.held(),
            no_adapter_lookup.held() if checkpoint.adapter else nullcontext(),
            no_mmap.held() if "cpu" in plan.device_map.values() else nullcontext(),
            self._skipping(),
            self._diverting(shard),
        ):
            yield

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        name, saved_with = self.checkpoint.name, self.checkpoint.config.transformers_version
        before = self._out_of_memory_count()
        try:
            yield
        except SpanwiseError:
            raise
        except Exception as error:
            # transformers reports running out of memory while it merges experts as a failed conversion.
            disguised = "conversion" in str(error) and self._out_of_memory_count() > before
            if disguised or isinstance(error, torch.cuda.OutOfMemoryError):
                message = f"a GPU ran out of memory while {name} was loading. {summary(error)}"
                fix = "see with nvidia-smi whether another program took it"
                raise refusal("out-of-memory", message, fix) from error
            if finding := access_failure(error, name) or own_code_failure(error, saved_with):
                raise SpanwiseError(finding) from error
            if isinstance(error, ImportError):
                raise refusal("package-missing", f"{name} needs another package. {summary(error)}") from error
            if isinstance(error, OSError):
                raise refusal("checkpoint-damaged", f"can't read the weights of {name}. {summary(error)}") from error
            if is_newer(saved_with):
                raise SpanwiseError(too_new(f"it can't load the weights. {summary(error)}", saved_with)) from error
            if _MISSHAPEN.search(str(error)):
                message = f"the weights of {name} don't have the shapes that its config calls for. {summary(error)}"
                fix = f"copy the weights again, or {other_config(self.checkpoint)}"
                raise refusal("checkpoint-damaged", message, fix) from error
            raise

    def _out_of_memory_count(self) -> int:
        return sum(torch.cuda.memory_stats(gpu.index).get("num_ooms", 0) for gpu in self.plan.gpus if gpu.index >= 0)

    def test_links(self, notify: Callable[[Finding], object]) -> frozenset[tuple[int, int]]:
        """With `links="direct"`, the (source, target) pairs of GPUs between which copies arrive intact."""
        indices = list(dict.fromkeys(gpu.index for gpu in self.plan.gpus))  # ranks may share a card
        if self.checkpoint.options.links != "direct" or len(indices) < 2:
            return frozenset()
        busy = {} if self.checkpoint.options.include_busy else busy_gpus(indices)
        if len(indices) - len(busy) > 1:
            notify(Finding("peer-copy", RISK, severity="note"))
        with closing(CheckRunner()) as runner:
            links = probe_links(runner, permutations(indices, 2), busy)
        if failed := [f"{link.source}->{link.target}: {link.detail}" for link in links if link.status != "ok"]:
            message = "\n".join(["these links didn't pass, so their tensors go through the host:", *failed])
            fix = "spanwise doctor says more" + "; --include-busy tests GPUs that are in use" * bool(busy)
            notify(Finding("peer-copy", message, fix, "warning"))
        return frozenset((link.source, link.target) for link in links if link.status == "ok")

    def _shard_loading(self) -> ShardLoading | None:
        if not (shard := self.plan.shard):
            return None
        require_sliceable(self.checkpoint, self.needs.quantization)
        return ShardLoading(self.checkpoint, shard, self._recipe_for, *self._devices())

    def _diverting(self, shard: ShardLoading | None) -> AbstractContextManager[None]:
        """Take from transformers what it can't load: shards, packed layers, and a GGUF file's tensors."""
        checkpoint = self.checkpoint
        stored = checkpoint.gguf.tensors if checkpoint.gguf else None
        if shard or self.needs.recipe:
            own = shard or PackedLoading(self._recipe_for, *self._devices())
            return divert_weights.applied(checkpoint.model_class, own.divert, own.finish, stored)
        if stored is None:
            return nullcontext()
        return divert_weights.applied(checkpoint.model_class, _all_tensors, lambda *_: None, stored)

    def _recipe_for(self, model: Any, tensors: Tensors) -> Recipe:
        checkpoint, planned = self.checkpoint, self.needs.recipe
        if planned is None or checkpoint.gguf or _shapes(tensors) == _shapes(checkpoint.headers.tensors):
            return planned or Recipe({})
        return checked_recipe(checkpoint.holding(tensors), model, blocks_by_name(model))

    def _devices(self) -> tuple[Callable[[str], torch.device], torch.device]:
        """That of each module or tensor, and the main one."""
        return partial(device_in, self.plan.device_map), main_device_of(self.plan.device_map)

    def _skipping(self) -> AbstractContextManager[None]:
        skipped = {match.stored_name for match in self.needs.library_tensors if self._is_on_other_rank(match.names[0])}
        return skip_weights.applied(skipped, self._is_on_other_rank, self.checkpoint.headers.optional_files)

    def _is_on_other_rank(self, name: str) -> bool:
        return place_of(name, self.plan.device_map) == OTHER_RANK


@contextmanager
def _inspecting(options: LoadOptions, model_class: Any = None) -> Iterator[None]:
    """What must be in force while a model's config is read, or a copy without weights is built.

    "flash" counts as "auto" here, because only the plan decides whether flash_attn can be used.
    """
    with (
        one_load_at_a_time,
        _supporting_own_code(options, model_class),
        _building_with(options.attention.replace("flash", "auto"), options),
        blaming_own_code(),
    ):
        yield


@contextmanager
def _tracing(options: LoadOptions) -> Iterator[None]:
    """For a trace after the planning, which may be within a step of the engine."""
    with _inspecting(options), torch.inference_mode(False):
        yield


@contextmanager
def _advising_built_in(name: str | os.PathLike[str], options: LoadOptions) -> Iterator[None]:
    try:
        yield
    except SpanwiseError as error:
        error.findings = [_with_built_in_advice(finding, name, options) for finding in error.findings]
        error.args = tuple(error.findings)
        raise


def _with_built_in_advice(finding: Finding, name: str | os.PathLike[str], options: LoadOptions) -> Finding:
    """Where a model's own code fails, advise transformers' code for it, if a plan with that finds nothing wrong."""
    if options.trust_remote_code and finding.cause in ("remote-code", "version-mismatch"):
        with suppress(SpanwiseError):
            others = Loader.prepare(name, replace(options, trust_remote_code=False)).plan.findings
            if not any(each.severity == "error" or each.cause == "checkpoint-damaged" for each in others):
                return replace(finding, fix="leave out --trust-remote-code: transformers' own code fits these weights")
    return finding


def _supporting_own_code(options: LoadOptions, model_class: Any) -> AbstractContextManager[None]:
    wanted = options.trust_remote_code or options.attention == "flash" or (model_class and is_own_code(model_class))
    return own_code_support.held() if wanted else nullcontext()


def _building_with(attention: str, options: LoadOptions) -> AbstractContextManager[None]:
    """Say which attention the model's constructors should choose. A block on the CPU can't use FlashAttention."""
    return scoped_value(requested_attention, "eager" if options.may_use_cpu else attention)


def _all_tensors(model: Any, tensors: Tensors) -> dict[str, Callable[[], torch.Tensor]]:
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _detach_from_files(model: Any) -> None:
    """Copy the CPU's weights that are still mapped from their file, which would change them if it were overwritten."""
    for _, tensor in named_tensors(model):
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _unset_generation_pad_token(model: Any) -> None:
    """`generate()` looks the pad token up for each finished row of a batch, so it must be in the embedding table."""
    settings, rows = getattr(model, "generation_config", None), embedding_rows(model)
    if settings and rows and (settings.pad_token_id or 0) >= rows:
        settings.pad_token_id = None
