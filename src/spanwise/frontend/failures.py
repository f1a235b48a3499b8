"""Turns an exception in the worker into a `Failed` event."""

import re
import traceback

import torch

from spanwise.compat.failures import own_code_failure
from spanwise.engine.events import Failed
from spanwise.findings import Finding, SpanwiseError, findings_of, summary
from spanwise.verify import is_fatal

# CUDA's words for a kernel that went astray. PyTorch's own kernels check their indices, and trip an assert instead.
_GPU_FAULT = re.compile(
    "illegal memory access|illegal instruction|misaligned address|invalid program counter|unspecified launch failure"
)


def failure_of(error: Exception, debug: bool, lost: bool = False) -> Failed:
    if debug:
        traceback.print_exception(error)
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return Failed((Finding("out-of-memory", summary(error), "use a shorter --context, or more GPUs"),), lost)
    if is_fatal(error):
        lost_context = Finding("device-assert", f"the CUDA context was lost. {summary(error)}")
        findings = error.findings if isinstance(error, SpanwiseError) else [lost_context]
        return Failed(tuple(findings), lost, crash="gpu-fault" if _GPU_FAULT.search(str(error)) else "other")
    own = None if isinstance(error, SpanwiseError) else own_code_failure(error)
    return Failed((own,) if own else tuple(findings_of(error)), lost)
