"""What tuning needs to know of a model and the GPUs before anything loads. Runs in a child process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from spanwise.checkpoint.fingerprint import stamps
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.processor import tokenizer_of
from spanwise.checkpoint.tasks import require_generation
from spanwise.config import LoadOptions
from spanwise.diagnostics.bench.job import Meter, Send, Stage, Workload
from spanwise.diagnostics.bench.prompts import word_tokens
from spanwise.diagnostics.bench.report import Placement
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.frontend.failures import failure_of
from spanwise.hardware.gpus import Gpu, describe_gpus
from spanwise.hardware.occupancy import busy_gpus
from spanwise.llm_engine import plan_engine
from spanwise.patches import quiet_libraries
from spanwise.planning.gpu_selection import allowed
from spanwise.planning.parallelism import Parallelism
from spanwise.runtime.loader import Loader
from spanwise.tuning.choices import Identity, Layout
from spanwise.tuning.report import Survey
from spanwise.utils import memo


def survey(send: Send, meter: Meter | None, config: EngineConfig, workload: Workload, users: int) -> None:
    """Sends a `Survey`, after a finding for each GPU that is left out."""
    with _planning(config):
        send(Stage("planning", loads=True))
        require_generation(config.model, config.options)
        machine, options = _without_busy_gpus(config.options, send)
        loader = plan_engine(config.model, options, gpus=machine)
        loader.check()
        checkpoint, plan = loader.checkpoint, loader.plan
        words = word_tokens(tokenizer_of(checkpoint.require_processor()))
        checkpoint.download()  # so that no layout is charged for it
        workload, placement = workload.within(plan.context), Placement(plan.dtype, plan.quantization, ())
        default, *others = (_described(each, workload, users) for each in loader.layouts(machine, users))
        if len(machine) < len(describe_gpus()):  # or the default might choose a busy one
            options = replace(options, gpus=[gpu.index for gpu in plan.gpus])
        send(
            Survey(_identity(checkpoint), options, (replace(default, changes={}), *others), workload, placement, words)
        )


def identify(send: Send, meter: Meter | None, config: EngineConfig) -> None:
    with _planning(config):
        send(_identity(Loader.read(config.model, config.options)))


def check_fit(send: Send, meter: Meter | None, config: EngineConfig) -> None:
    """Raises if the model wouldn't load this way in the memory that is free now."""
    with _planning(config):
        plan_engine(config.model, config.options, config.stages, with_remedies=False).check()


@contextmanager
def _planning(config: EngineConfig) -> Iterator[None]:
    with nullcontext() if config.debug else quiet_libraries.held(), torch.no_grad(), memo.remembering():
        try:
            yield
        except Exception as error:
            raise SpanwiseError(*failure_of(error, config.debug).findings) from error


def _identity(checkpoint: Checkpoint) -> Identity:
    cards = [(gpu.name, gpu.capability, gpu.total) for gpu in describe_gpus()]
    processor = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    is_on_cpu = not cards or checkpoint.options.may_use_cpu
    return Identity(stamps(checkpoint), memo.digest(memo.label(), cards, is_on_cpu and processor))


def _without_busy_gpus(options: LoadOptions, send: Send) -> tuple[list[Gpu], LoadOptions]:
    """Timing would slow another program down, and be slowed by it. Returns the GPUs to use, and options for them."""
    machine: Sequence[Gpu] = describe_gpus()
    usable = [] if options.device_map == "cpu" else [gpu.index for gpu in allowed(machine, options)]
    if not (busy := {} if options.include_busy else busy_gpus(usable)):
        return list(machine), options
    fix, idle = "wait, or add --include-busy", [index for index in usable if index not in busy]
    if not idle:
        raise refusal("tuning", "; ".join(f"GPU {index} is in use: {sign}" for index, sign in busy.items()) + ".", fix)
    for index, sign in busy.items():
        send(Finding("tuning", f"GPU {index} is left out, since {sign}.", fix, "warning"))
    own = options if options.chooses_gpus else replace(options, gpus=idle)
    return [gpu for gpu in machine if gpu.index not in busy], own


def _described(layout: Parallelism, workload: Workload, users: int) -> Layout:
    estimate, replicas = None, len(layout.groups)
    if rates := layout.rates:
        prefill = users * workload.prompt_tokens / (rates.prefill * min(replicas, users))
        decode = users * workload.new_tokens / (rates.many_users if users > 1 else rates.one_user)
        estimate = users * workload.new_tokens / (prefill + decode)
    return Layout(layout.name, layout.changes, layout.stages, replicas, estimate)
