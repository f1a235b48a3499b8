"""Which kernel a mixture of experts runs with."""

from typing import Any

from torch import nn

from spanwise.config import LoadOptions


def choose_experts_kernel(model: nn.Module, options: LoadOptions) -> str | None:
    """None if the model has no choice of kernel, or the user has made it.

    Left to itself, transformers may pick one that copies an expert for each token, which no plan could budget.
    """
    return (
        "grouped_mm" if automatic_experts(model) and "experts_implementation" not in options.from_pretrained else None
    )


def automatic_experts(model: nn.Module) -> list[Any]:
    """The expert layers whose kernel transformers would choose at each call."""
    experts = (module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "config"))
    return [module for module in experts if getattr(module.config, "_experts_implementation", None) == "auto"]
