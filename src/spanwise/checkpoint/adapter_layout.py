"""Translates an adapter from the module names of the model that it was trained on to those of the model at hand.

They differ between the classes of one checkpoint (bare, text-only, whole), and between releases of transformers.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from spanwise.utils.versions import TRANSFORMERS_5

PREFIX = "base_model.model."  # of a weight's name in an adapter's file

# The modules that a class, or a trainer, puts around the same layers.
_WRAPPERS = frozenset({"model", "language_model", "text_model", "module", "_orig_mod"})
_TOWER = re.compile(r"[^.]*(vision|visual|audio|projector|connector)[^.]*")


class AdapterLayout:
    """Where each of an adapter's weights belongs in `model`, which doesn't have the adapter's layers yet."""

    def __init__(self, model: Any, stored_names: Iterable[str]) -> None:
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._wrappers = _WRAPPERS | {*_decoder_path(model, self.modules), model.base_model_prefix}
        self._by_bare_name = {self._bare(name): name for name in self.modules}
        self._renamings = _renamings(model)
        self._trained: dict[str, str] = {}  # the name that a module had in training, where a weight shows it
        self.names: dict[str, str] = {}  # from each stored name to the model's, without the prefix
        for stored in stored_names:
            if stored.startswith(PREFIX) or not stored.startswith("base_model."):  # the others are PEFT's own
                self.names[stored] = self._place(stored.removeprefix(PREFIX))
        self._has_moved = any(name != trained for name, trained in self._trained.items())
        if self._has_moved:
            self._trained.pop("", None)  # that model needn't have had this one's other parts
        self._adapted_towers = {self._tower(name) for name in self.names.values()}
        self._towers = {self._tower(name) for name in self.modules} - {None}

    def current_name(self, name: str) -> str:
        """Of several spellings, the one that leads furthest into the model."""
        layer, mark, rest = name.partition(".lora_")  # some renamings match only a layer's own weight
        as_weight = [self._renamed(f"{layer}.weight").removesuffix(".weight") + mark + rest] if mark else []
        return min(map(self._located, (name, self._renamed(name), *as_weight)), key=lambda found: found[1])[0]

    def trained_name(self, name: str) -> str | None:
        """A module's name in training. None in a part that the adapter wasn't trained with, such as a vision tower."""
        if (tower := self._tower(name)) and tower not in self._adapted_towers:
            return None
        parts = name.split(".")
        for end in range(len(parts), -1, -1):
            if (known := self._trained.get(".".join(parts[:end]))) is not None:
                return ".".join(filter(None, (known, *parts[end:])))
        return None

    def is_for_absent_part(self, name: str) -> bool:
        """Whether a weight is for what this class leaves out of the whole model, so that it can't change answers."""
        if self._tower(name):
            return not self._towers
        if self._bare(name).startswith("lm_head."):
            return self.model.get_output_embeddings() is None
        return any(re.search(pattern, name) for pattern in self.model._keys_to_ignore_on_load_unexpected or ())

    def is_for_further_layer(self, name: str) -> bool:
        """Whether a weight is for a place in a list of layers that is shorter here."""
        name, left = self._located(name)
        parts = name.split(".")
        return left > 0 and parts[-left].isdigit()

    def translate(self, config: Any, in_full: bool) -> Any:
        """A copy of a PEFT config in which every setting that names modules does so by their full names here.

        Unless it is wanted `in_full`, a config that means the same here as in training is returned as it is.
        """
        from peft.tuners.tuners_utils import check_target_module_exists

        trained = {name: found for name in self.modules if (found := self.trained_name(name))}
        is_same = not self._has_moved and self._towers <= self._adapted_towers
        is_pattern = config.peft_type == "LORA" and isinstance(config.target_modules, str)
        if is_same and not (in_full or is_pattern):  # in a model with experts, PEFT widens a pattern to every layer
            return config

        def ending_in(endings: Iterable[str]) -> list[str]:
            ends = tuple(f".{ending}" for ending in endings)
            return [name for name, old in trained.items() if f".{old}".endswith(ends)]

        new, targets = copy(config), {}
        if getattr(config, "target_modules", None):
            asked, layers = copy(config), trained
            if config.target_modules == "all-linear":
                asked.target_modules, layers = ".*", {name: trained[name] for name in self._linear() if name in trained}
            targets = {name: old for name, old in layers.items() if check_target_module_exists(asked, old)}
            new.target_modules, new.exclude_modules = set(targets) or config.target_modules, None
            new.layers_to_transform = new.layers_pattern = None
        if wanted := getattr(config, "target_parameters", None):
            pairs = (each.rpartition(".")[::2] for each in wanted)
            owned = [(name, leaf) for owner, leaf in pairs for name in (ending_in([owner]) if owner else trained)]
            weights = {f"{name}.{leaf}": f"{trained[name]}.{leaf}" for name, leaf in owned if self._has(name, leaf)}
            new.target_parameters, targets = list(weights), targets | weights
        if isinstance(feedforward := getattr(config, "feedforward_modules", None), str):
            new.feedforward_modules = {name for name, old in targets.items() if re.fullmatch(feedforward, old)}
        elif feedforward:
            new.feedforward_modules = {name for name, old in targets.items() if old.endswith(tuple(feedforward))}
        if self._has_moved and getattr(config, "modules_to_save", None):
            new.modules_to_save = ending_in(config.modules_to_save)
        if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
            new.trainable_token_indices = {name: tokens[layer] for layer in tokens for name in ending_in([layer])}
        for setting in ("rank_pattern", "alpha_pattern"):
            if not (patterns := getattr(config, setting, None)):
                continue
            if config.peft_type == "ADALORA" and setting == "rank_pattern":  # its keys are names of weights
                new.rank_pattern = {self.current_name(name): kept for name, kept in patterns.items()}
            else:
                values = {re.escape(name): pattern_value(patterns, old) for name, old in targets.items()}
                setattr(new, setting, {name: value for name, value in values.items() if value is not None})
        return new

    def _place(self, stored: str) -> str:
        name, left = self._located(self.current_name(stored))
        new, old = name.split(".")[: -left or None], stored.split(".")[: -left or None]
        while new and old:
            self._trained.setdefault(".".join(new), ".".join(old))
            if new.pop() != old.pop():
                break
            self._trained.setdefault(".".join(new), ".".join(old))
        return name

    def _located(self, name: str) -> tuple[str, int]:
        """The name with the full path of the innermost module that it leads to, and how many of its parts are left."""
        parts = name.split(".")
        for end in range(len(parts), 0, -1):
            start = ".".join(parts[:end])
            if (bare := self._bare(start)) and (
                path := start if start in self.modules else self._by_bare_name.get(bare)
            ):
                return ".".join((path, *parts[end:])), len(parts) - end
        return name, len(parts)

    def _bare(self, name: str) -> str:
        """A name without the wrappers at its start, nor the one that transformers 4 has inside a vision tower."""
        parts = name.split(".")
        while parts and parts[0] in self._wrappers:
            del parts[0]
        return ".".join(parts).replace(".vision_model.", ".")

    def _renamed(self, name: str) -> str:
        if TRANSFORMERS_5:
            from transformers.core_model_loading import rename_source_key

            return str(rename_source_key(name, self._renamings, [])[0])
        return next((re.sub(old, new, name) for old, new in self._renamings if re.search(old, name)), name)

    def _tower(self, name: str) -> str | None:
        found = _TOWER.search(name)
        return found[0] if found else None

    def _linear(self) -> Iterator[str]:
        head, adapted = (
            self.model.get_output_embeddings(),
            {name.partition(".lora_")[0] for name in self.names.values()},
        )
        for name, module in self.modules.items():
            if (isinstance(module, nn.Linear | Conv1D) and module is not head) or name in adapted:
                yield name

    def _has(self, module: str, weight: str) -> bool:
        """Packed experts have their weights only once PEFT asks for them."""
        return weight in self.modules[module]._parameters or "stacks" in self.modules[module]._modules


def pattern_value(patterns: dict[str, Any] | None, name: str, default: Any = None) -> Any:
    """What a config's `rank_pattern` or `alpha_pattern` gives a module."""
    from peft.utils.other import get_pattern_key

    return patterns.get(get_pattern_key(list(patterns), name), default) if patterns else default


def _decoder_path(model: Any, modules: dict[str, nn.Module]) -> list[str]:
    """The names of the transformers models inside `model` that hold its embedding, such as `llm` and `transformer`."""
    with suppress(NotImplementedError, AttributeError, StopIteration):
        table = model.get_input_embeddings()
        parts = next(name for name, module in modules.items() if module is table).split(".")
        return [
            part for at, part in enumerate(parts) if hasattr(modules[".".join(parts[: at + 1])], "base_model_prefix")
        ]
    return []


def _renamings(model: Any) -> list[Any]:
    """Those that transformers applies to a checkpoint's names."""
    if not TRANSFORMERS_5:
        return list((getattr(model, "_checkpoint_conversion_mapping", None) or {}).items())
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    return [rule for rule in get_model_conversion_mapping(model) if not isinstance(rule, WeightConverter)]
