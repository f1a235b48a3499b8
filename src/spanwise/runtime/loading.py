"""Loads a checkpoint's weights where a plan says. transformers reads the files; Spanwise connects the devices."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from transformers import modeling_utils

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import refusal, summary
from spanwise.patching import SharedPatch, patched
from spanwise.planning.plan import Plan
from spanwise.runtime.placement import apply_map
from spanwise.runtime.routes import safe_copies

_MODERN = not transformers.__version__.startswith("4.")


def load_model(checkpoint: Checkpoint, plan: Plan) -> Any:
    arguments = {
        **({"use_kernels": False} if _MODERN else {}),  # kernels from the Hub make a local folder fail offline
        **checkpoint.model_arguments,
        "dtype" if _MODERN else "torch_dtype": getattr(torch, plan.dtype),
        "device_map": dict(plan.device_map),
    }
    try:
        with safe_copies.held(), _without_dispatch.held():
            model = checkpoint.model_class.from_pretrained(checkpoint.name, **arguments)
            apply_map(model, plan.device_map)
    except torch.cuda.OutOfMemoryError as error:
        message = f"a GPU ran out of memory while {checkpoint.name} was loading. {summary(error)}"
        raise refusal("out-of-memory", message, "see with nvidia-smi whether another program has taken it") from error
    except OSError as error:
        raise refusal("checkpoint-damaged", f"can't read the weights of {checkpoint.name}. {summary(error)}") from error
    return model


@contextmanager
def _leave_dispatch_to_us() -> Iterator[None]:
    """Stop `from_pretrained` before accelerate's dispatch, which adds hooks and moves CPU blocks to `meta`."""
    changes: dict[str, Any] = {
        name: lambda *_, **__: None
        for name in ("accelerate_dispatch", "dispatch_model")
        if hasattr(modeling_utils, name)
    }
    if warm_up := getattr(modeling_utils, "caching_allocator_warmup", None):

        def try_to_warm_up(*args: Any, **kwargs: Any) -> None:
            with suppress(RuntimeError):  # it asks for a negative size on a GPU of under 1.2 GiB
                warm_up(*args, **kwargs)

        changes["caching_allocator_warmup"] = try_to_warm_up
    with patched(modeling_utils, **changes):
        yield


_without_dispatch = SharedPatch(_leave_dispatch_to_us)
