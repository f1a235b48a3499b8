"""The child process that holds the model."""

import sys
import traceback
import warnings

import torch
import transformers

from spanwise.checkpoint.model import read_checkpoint
from spanwise.checkpoint.processor import load_processor
from spanwise.children import Channel
from spanwise.engine.generation import Writer
from spanwise.engine.messages import Cancel, Failed, Ready, Request
from spanwise.engine.prompts import Prompter
from spanwise.engine.supervisor import Job
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal, summary
from spanwise.machine.gpus import describe_gpus
from spanwise.planning.plan import plan_by_weight
from spanwise.runtime.loading import load_model


def serve(channel: Channel, job: Job) -> None:
    if not job.debug:
        transformers.logging.set_verbosity_error()
        warnings.simplefilter("ignore")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    def cancelled() -> bool:
        try:
            return isinstance(channel.receive(timeout=0), Cancel)
        except TimeoutError:
            return False

    try:
        writer = _load(channel, job)
    except Exception as error:
        channel.send(_failure(error, job))
        return
    while True:
        request = channel.receive()
        if isinstance(request, Request):  # else a Cancel that came after its answer had ended
            try:
                writer.answer(request, channel.send, cancelled)
            except Exception as error:
                channel.send(_failure(error, job))


def _load(channel: Channel, job: Job) -> Writer:
    options = job.options
    checkpoint = read_checkpoint(job.model, options)
    prompter = Prompter(checkpoint.name, load_processor(checkpoint), job.template)
    if job.needs_images and not prompter.takes_images:
        raise refusal("image", f"{checkpoint.name} is a text model, and takes no images.")
    dtype = checkpoint.dtype if options.dtype_name == "auto" else options.dtype_name
    plan = plan_by_weight(checkpoint.skeleton(dtype), dtype, describe_gpus(), options)
    raise_errors(plan.findings)
    for finding in plan.findings:
        channel.send(finding)
    model = load_model(checkpoint, plan)
    places = ", ".join(map(str, dict.fromkeys(plan.device_map.values())))
    channel.send(Ready(f"{plan.dtype} on {'the CPU' if places == 'cpu' else f'GPU {places}'}", prompter.takes_images))
    return Writer(model, prompter, options.context or checkpoint.context_limit or 4096)


def _failure(error: Exception, job: Job) -> Failed:
    if job.debug:
        traceback.print_exception(error)
    if isinstance(error, SpanwiseError):
        return Failed(tuple(error.findings))
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return Failed((Finding("out-of-memory", summary(error), "use a shorter --context, or more GPUs"),))
    if "CUDA error" in str(error):
        return Failed((Finding("device-assert", f"the CUDA context was lost. {summary(error)}"),), fatal=True)
    return Failed((Finding("unexpected", summary(error), "run again with --debug to see where it happened"),))
