"""The one table of rules."""

import re
from collections.abc import Mapping

from torch import nn

from spanwise.sharding.attention import attention_rules
from spanwise.sharding.experts import expert_rules
from spanwise.sharding.latent import latent_rules
from spanwise.sharding.mlp import mlp_rules, vocabulary_rules
from spanwise.sharding.recurrent import recurrent_rules
from spanwise.sharding.rule import Finder, Rule

FINDERS: tuple[Finder, ...] = (recurrent_rules, latent_rules, attention_rules, expert_rules, mlp_rules)


def candidates(model: nn.Module, names: list[str]) -> dict[str, list[Rule]]:
    """The rules that may fit each of these modules, the best first."""
    plan, head, found = _tp_plan(model), output_embeddings(model), {}
    for name in names:
        module = model.get_submodule(name)
        styles = {child: _style(plan, f"{name}.{child}") for child, _ in module.named_children()}
        finders = (vocabulary_rules,) if module is head else FINDERS
        found[name] = [rule for finder in finders for rule in finder(module, styles)]
    return found


def output_embeddings(model: nn.Module) -> nn.Module | None:
    find = getattr(model, "get_output_embeddings", None)
    return (find and find()) or getattr(model, "lm_head", None)


def _tp_plan(model: nn.Module) -> dict[str, str]:
    config = getattr(model, "config", None)
    return getattr(config and config.get_text_config(), "base_model_tp_plan", None) or {}


def _style(plan: Mapping[str, str], name: str) -> str:
    """The plan's names begin at the decoder, and have `*` for a layer's number."""
    parts = re.sub(r"\.\d+\.", ".*.", name).split(".")
    return next((plan[key] for start in range(len(parts)) if (key := ".".join(parts[start:])) in plan), "")
