"""The child process that holds the model."""

import sys
import traceback

import torch
import transformers

from spanwise.children import Channel
from spanwise.engine.generation import Writer
from spanwise.engine.messages import Cancel, Failed, Ready, Request
from spanwise.engine.prompts import Prompter
from spanwise.engine.supervisor import Job
from spanwise.findings import Finding, SpanwiseError, refusal, summary
from spanwise.quiet import quiet_libraries
from spanwise.runtime.loading import Loader


def serve(channel: Channel, job: Job) -> None:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with quiet_libraries(not job.debug):
        _serve(channel, job)


def _serve(channel: Channel, job: Job) -> None:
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
    loader = Loader.prepare(job.model, job.options)
    loader.check()
    checkpoint, plan = loader.checkpoint, loader.plan
    if checkpoint.processor is None:
        raise refusal("model-missing", f"{checkpoint.name} has no tokenizer.", "name one: --tokenizer PATH")
    prompter = Prompter(checkpoint.name, checkpoint.processor, job.template, checkpoint.family)
    if job.needs_images and not prompter.takes_images:
        raise refusal("image", f"{checkpoint.name} is a text model, and takes no images.")
    for finding in plan.findings:
        channel.send(finding)
    model = loader.load(channel.send)
    if checkpoint.family:
        checkpoint.family.prepare(model)
    places = ", ".join(map(str, dict.fromkeys(plan.device_map.values())))
    channel.send(Ready(f"{plan.dtype} on {'the CPU' if places == 'cpu' else f'GPU {places}'}", prompter.takes_images))
    return Writer(model, prompter, plan.longest_context or plan.context)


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
