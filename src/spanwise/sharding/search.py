"""Finds a proven rule for each module of a model's decoder, before any weight is loaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from spanwise.findings import listing, refusal, summary
from spanwise.sharding.finders import candidates, output_embeddings
from spanwise.sharding.layers import ONE_EXPERT
from spanwise.sharding.proof import Disproved, prove, weights_of
from spanwise.sharding.rehearsal import Script, rehearse, with_random_weights
from spanwise.sharding.rule import Rule
from spanwise.sharding.sharding import Proven, Sharding
from spanwise.utils.dotted_names import join, parents_of
from spanwise.utils.memo import Memo

LEAST_FRACTION = 1 / 3  # of the blocks' weights. With less cut, two ranks are at best a fifth faster than one
_NOTABLE = 0.02  # of a block's weights
_BLOCK = re.compile(r"(.*?\.)?\d+(?=\.|$)")
_NO_RULE, NOT_RUN = "no rule fits it", "a text doesn't use it"

Verdict = tuple[int, int | None] | str  # the candidate's number and its `returns`, or why there is none


def find_sharding(skeleton: nn.Module, memo: Memo | None = None) -> Sharding:
    """`skeleton` has plain layers, which need no weights, and isn't changed. A vision tower is left whole."""
    head = output_embeddings(skeleton)
    names = [name for name, each in skeleton.named_modules() if each is head or _BLOCK.match(name)]
    found = _with_ties(candidates(skeleton, [name for name in names if not ONE_EXPERT.search(name)]))
    groups = (memo or Memo()).under("sharding").get(lambda: _grouped(_Search(skeleton, found).verdicts()))
    verdicts = {name: verdict for verdict, names in groups for name in names}
    rules = {}
    for name in names:
        if not isinstance(verdict := verdicts.get(name, ""), str):
            rule, module = found[name][verdict[0]], skeleton.get_submodule(name)
            rules[name] = Proven(rule, *verdict, tuple(weights_of(module, split) for split in rule.splits))
    blocks = [name for name in verdicts if _BLOCK.fullmatch(name)]
    total = sum(_size(skeleton.get_submodule(name)) for name in blocks)
    cut = sum(sum(proven.weights) for proven in rules.values() if not proven.rule.gathers)
    return Sharding(rules, _replicated(skeleton, blocks, rules, verdicts), cut / max(total, 1))


def require_enough(sharding: Sharding, name: str) -> None:
    """Refuse a model that every rank would have to run almost whole."""
    if sharding.fraction < LEAST_FRACTION:
        parts = dict.fromkeys(f"{module.rpartition('.')[2]} ({why})" for module, why in sharding.replicated.items())
        message = f"only {sharding.fraction:.0%} of {name}'s layers can be cut for tensor parallelism."
        message += f" These can't: {listing(parts)}." if parts else ""
        raise refusal("model-unsupported", message, "leave out --tensor-parallel, and its layers are split instead")


class _Search:
    def __init__(self, skeleton: nn.Module, found: Mapping[str, list[Rule]]) -> None:
        self.model, self.found = with_random_weights(skeleton), {name: each for name, each in found.items() if each}
        self.kinds = {name: _kind(skeleton.get_submodule(name), rules) for name, rules in self.found.items()}
        self._uses = Counter(id(each) for _, each in self.model.named_parameters(remove_duplicate=False))
        self._by_kind: dict[Hashable, Verdict] = {}

    def verdicts(self) -> dict[str, Verdict]:
        """For the decoder's blocks, their parts that don't run, and modules with candidates outside a sharded one."""
        try:
            rehearsal = rehearse(self.model, self.kinds, self._group_of)
        except Exception as error:
            message = f"this model can't be sharded, because a trial without weights fails. {summary(error)}"
            raise refusal("model-unsupported", message, "leave out --tensor-parallel") from error
        ran, scripts = rehearsal.ran, rehearsal.scripts
        stacks = {name.rpartition(".")[0] for name in ran if _BLOCK.fullmatch(name)}
        blocks = [name for name, _ in self.model.named_modules() if name.rpartition(".")[0] in stacks]
        running = ran | parents_of(ran)
        parts = (join(block, name) for block in blocks for name, _ in self.model.get_submodule(block).named_children())
        verdicts: dict[str, Verdict] = dict.fromkeys(blocks, _NO_RULE)
        verdicts |= {name: NOT_RUN for name in parts if name not in running}
        taken: set[str] = set()
        for name in (name for name in self.found if name in ran):
            if name in taken or any(f"{parent}.*" in taken for parent in parents_of([name])):
                continue
            verdict = verdicts[name] = self._verdict(name, scripts[self._group_of(name)])
            if not isinstance(verdict, str):
                rule = self.found[name][verdict[0]]
                taken |= parents_of(join(name, tensor) for split in rule.splits for tensor in split.cuts)
                may_be_skipped = verdict[1] is not None and not rule.sums_itself
                taken |= {f"{name}.*"} if may_be_skipped or not rule.output else set()
        return self._all_or_none(verdicts, ran)

    def _group_of(self, name: str) -> Hashable:
        return self.found[name][0].splits[0].tie or self.kinds[name]

    def _verdict(self, name: str, script: Script) -> Verdict:
        rule, module = self.found[name][0], self.model.get_submodule(name)
        if not rule.gathers and any(self._uses[id(each)] > 1 for each in module.parameters() if each.ndim > 1):
            return "its weights are shared with another module"
        if self.kinds[name] not in self._by_kind:
            members = {call.name for call in script.calls}
            self._by_kind |= dict.fromkeys(map(self.kinds.get, members), self._prove(members, script))
        return self._by_kind[self.kinds[name]]

    def _prove(self, members: set[str], script: Script) -> Verdict:
        failures = []
        for number in range(min(len(self.found[name]) for name in members)):
            try:
                return number, prove(self.model, {name: self.found[name][number] for name in members}, script.calls)
            except Disproved as error:
                failures.append(str(error))
        return failures[0]

    def _all_or_none(self, verdicts: dict[str, Verdict], ran: set[str]) -> dict[str, Verdict]:
        """A layer that stays whole may read the cache of another of its class, so that stays whole too."""
        layers = {name: type(each) for name, each in self.model.named_modules() if name in ran and _has_cache(each)}
        whole = {kind: why for name, kind in layers.items() if isinstance(why := verdicts.get(name, _NO_RULE), str)}
        return verdicts | {name: whole[kind] for name, kind in layers.items() if kind in whole and name in verdicts}


def _has_cache(module: nn.Module) -> bool:
    return hasattr(module, "layer_idx") and hasattr(module, "is_causal")


def _with_ties(found: dict[str, list[Rule]]) -> dict[str, list[Rule]]:
    """Where a layer borrows another's keys, all layers with as many units get the same ones."""
    borrowed = {
        (each.kind, each.units) for rules in found.values() for rule in rules for each in rule.splits if each.borrows
    }

    def tied(rule: Rule) -> Rule:
        splits = (replace(s, tie=f"{s.kind} {s.units}") if (s.kind, s.units) in borrowed else s for s in rule.splits)
        return replace(rule, splits=tuple(splits))

    return {name: list(map(tied, rules)) for name, rules in found.items()} if borrowed else found


def _kind(module: nn.Module, rules: list[Rule]) -> Hashable:
    """Modules of one kind differ only in their layer's number and their weights, so one proof holds for all."""
    settings = [
        (
            type(each),
            *(item for item in vars(each).items() if _is_setting(*item)),
            *(p.shape for p in each.parameters(False)),
        )
        for each in module.modules()
    ]
    return tuple(settings), repr(rules)


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | None) and not re.fullmatch(r"layer_(idx|id|number|num)", name)


def _grouped(verdicts: Mapping[str, Verdict]) -> list[tuple[Verdict, list[str]]]:
    """Short enough for a memo."""
    names = defaultdict(list)
    for name, verdict in verdicts.items():
        names[verdict].append(name)
    return list(names.items())


def _replicated(
    skeleton: nn.Module, blocks: list[str], rules: Mapping[str, Proven], verdicts: Mapping[str, Verdict]
) -> dict[str, str]:
    cut = parents_of(join(name, each) for name in rules for split in rules[name].rule.splits for each in split.cuts)
    whole = {name: verdict for name, verdict in verdicts.items() if not _BLOCK.match(name)}  # the output layer
    for block in blocks:
        module = skeleton.get_submodule(block)
        least = _NOTABLE * _size(module)
        large = (join(block, name) for name, child in module.named_children() if _size(child) > least)
        whole |= {name: verdicts.get(name, _NO_RULE) for name in large}
    return {name: why for name, why in whole.items() if name not in cut and isinstance(why, str)}


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
