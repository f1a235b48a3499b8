"""Everything that a model's own code needs around it, from its import for as long as it lives."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from spanwise.compat.kernels.branches import steered_branches
from spanwise.compat.kernels.routing import reroute, routed_kernels
from spanwise.compat.legacy.classes import adapted_subclasses, is_foreign
from spanwise.compat.legacy.configs import adapt_config
from spanwise.compat.legacy.helpers import restored_helpers
from spanwise.compat.legacy.models import adapt_model
from spanwise.patching import SharedPatch


@contextmanager
def _prepare() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(routed_kernels())
        stack.enter_context(steered_branches())
        stack.enter_context(restored_helpers())
        stack.enter_context(adapted_subclasses(PretrainedConfig, adapt_config))
        stack.enter_context(adapted_subclasses(PreTrainedModel, adapt_model))
        yield


own_code_support = SharedPatch(_prepare)


def own_namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of the files that define a model's parts, other than PyTorch's and transformers'."""
    names = {type(module).__module__ for module in model.modules() if is_foreign(type(module))}
    return [vars(sys.modules[name]) for name in names if name in sys.modules]


def reroute_kernels(model: nn.Module) -> None:
    library = sys.modules.get("transformers.modeling_flash_attention_utils")
    for namespace in (*own_namespaces(model), getattr(library, "__dict__", {})):
        reroute(namespace)
