"""Checks the stored weights against the model that the config describes."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from spanwise.checkpoint.headers import StoredTensor
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.checkpoint.newer import unless_too_new
from spanwise.checkpoint.unmatched import check_unfilled, check_unused, name_in_file, other_config, severity, unfilled
from spanwise.findings import Finding
from spanwise.utils.dotted_names import parents_of
from spanwise.utils.units import counted
from spanwise.utils.versions import TRANSFORMERS_5

_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
_QUANTIZERS_FILES = {"hf_quant_config.json", "quantize_config.json", "quant_config.json"}


@dataclass(frozen=True)
class WeightMatch:
    """A stored tensor, with the names of the model's parameters that it is loaded into."""

    stored_name: str
    stored: StoredTensor
    names: tuple[str, ...]
    converted: bool = False  # fused, split or transposed on the way, so its shape can't be compared
    transposed: bool = False  # which is all that happens to it
    expert: int | None = None  # its place in a stack of experts, if it is only stacked and joined
    part: int = 0  # that stack's place among those that are joined, such as the gates' and the up projections'
    # transformers' converter for it, and which of that one's source patterns it has.
    converter: tuple[Any, str] | None = field(default=None, compare=False, repr=False)


def match_weights(checkpoint: Checkpoint, model: Any, tensors: Mapping[str, StoredTensor]) -> list[WeightMatch]:
    """Match each stored tensor to the model's parameters, renaming it as transformers will."""
    expected, prefix = model.state_dict(), model.base_model_prefix
    if not TRANSFORMERS_5:
        return [WeightMatch(name, stored, (legacy_name(name, prefix, expected),)) for name, stored in tensors.items()]

    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    if is_head := isinstance(model, MtpHead):
        rules = model.conversions
    else:
        rules = get_model_conversion_mapping(model, checkpoint.model_arguments.get("key_mapping")) if tensors else []
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    matches = []
    for stored_name in sorted(tensors, key=dot_natural_key):
        given = model.name_of(stored_name) if is_head else stored_name
        name, pattern = rename_source_key(given, renamings, converters, prefix, expected)
        if name not in expected and given in expected:
            name, pattern = given, None
        match = WeightMatch(stored_name, tensors[stored_name], (name,))
        matches.append(_converted(match, by_pattern[pattern], pattern, expected.get(name)) if pattern else match)
    return matches


def _converted(match: WeightMatch, rule: Any, pattern: str, weight: Any) -> WeightMatch:
    names = tuple(match.names[0].replace(rule.target_patterns[0], target) for target in rule.target_patterns)
    result = replace(match, names=names, converted=True, converter=(rule, pattern))
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
    if len(names) > 1 or weight is None:
        return result
    if steps in _STACKING:
        expert = int(re.findall(r"\.(\d+)\.", match.stored_name)[-1])
        return replace(result, expert=expert, part=rule.source_patterns.index(pattern))
    step = rule.operations[0]
    if steps == [("Transpose", None)] and {step.dim0, step.dim1} == {weight.dim() - 2, weight.dim() - 1}:
        is_right_already = getattr(step, "check_dims", False) and match.stored.shape == weight.shape
        return match if is_right_already else replace(result, transposed=True)
    return result


def legacy_name(name: str, prefix: str, expected: Container[str]) -> str:
    """The model's name for a stored tensor, as transformers 4 finds it."""
    current = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name))
    spellings = (current, f"{prefix}.{current}", current.removeprefix(f"{prefix}."))
    return next((spelling for spelling in spellings if spelling in expected), name)


def check_weights(
    checkpoint: Checkpoint, model: Any, matches: list[WeightMatch], packed: bool, library_names: str = ""
) -> Iterator[Finding]:
    """Find weights that are missing, misshapen or unread.

    A `packed` checkpoint has its format's own names and shapes for its matrices. What that format's library makes of
    those is checked after the load. `library_names` is a pattern for all that it could read, if that is known.
    """
    yield from checkpoint.headers.findings
    if not checkpoint.headers.files and checkpoint.source.folder:
        message = f"{checkpoint.name} has a config but no weights, so it can be planned but not loaded."
        yield Finding("weights-missing", message, severity="note")
    if not matches:
        return
    expected = model.state_dict()
    if not packed and (codes := _codes_without_config(matches, expected)):
        yield _undescribed(checkpoint, codes[0])
        return
    present = {name for match in matches for name in match.names}
    unused = {match.names[0]: match.stored_name for match in matches if match.names[0] not in expected}
    if packed:
        layers = {name.rpartition(".")[0] for name, weight in expected.items() if weight.dim() > 1}
        stored = parents_of(present)
        present |= {name for name in expected if expected[name].dim() > 1 and name.rpartition(".")[0] in stored}
        unused = {
            name: each
            for name, each in unused.items()
            if layers.isdisjoint(parents_of([name])) or not re.search(library_names, name)
        }
    for finding in (
        *_check_shapes(checkpoint, expected, matches, packed),
        *check_unfilled(checkpoint, model, unfilled(model, expected.keys() - present)),
        *_check_experts(checkpoint, expected, matches),
    ):
        yield unless_too_new(finding, checkpoint.config.transformers_version)
    yield from check_unused(checkpoint, model, unused)


def check_fit(checkpoint: Checkpoint, expected: dict[str, Any], matches: list[WeightMatch]) -> Iterator[Finding]:
    """Find the tensors that are misshapen, and the stacks that lack experts."""
    yield from _check_shapes(checkpoint, expected, matches, packed=False)
    yield from _check_experts(checkpoint, expected, matches)


def _check_shapes(
    checkpoint: Checkpoint, expected: dict[str, Any], matches: list[WeightMatch], packed: bool
) -> Iterator[Finding]:
    misshapen = [
        match
        for match in matches
        if not match.converted
        and match.names[0] in expected
        and match.stored.shape != tuple(expected[match.names[0]].shape)
        and not (packed and len(expected[match.names[0]].shape) > 1 and holds_codes(match.stored))
    ]
    if misshapen:
        first = misshapen[0]
        name, config = name_in_file(checkpoint, first.stored_name), "the metadata" if checkpoint.gguf else "config.json"
        message = (
            f"{name} is stored as {list(first.stored.shape)}, but {config} makes it "
            f"{list(expected[first.names[0]].shape)}. Shapes disagree in {counted(len(misshapen), 'tensor')}."
        )
        yield Finding("checkpoint-damaged", message, other_config(checkpoint), severity(checkpoint))


def _check_experts(checkpoint: Checkpoint, expected: dict[str, Any], matches: list[WeightMatch]) -> Iterator[Finding]:
    """transformers stacks whichever experts it finds. A gap shows in the count, or in the highest number."""
    stacks = defaultdict(list)
    for match in matches:
        if match.expert is not None:
            stacks[match.names[0], match.part].append(match.expert)
    for (name, _), experts in stacks.items():
        wanted = len(expected[name])
        if len(experts) != wanted or max(experts) >= wanted:
            message = (
                f"the files have {counted(len(experts), 'expert')} for {name}, numbered up to {max(experts)}, "
                f"but config.json makes it {wanted}."
            )
            fix = f"copy the weights again, or {other_config(checkpoint)}"
            yield Finding("checkpoint-damaged", message, fix, severity(checkpoint))
            return


def _codes_without_config(matches: list[WeightMatch], expected: dict[str, Any]) -> list[str]:
    """Quantized matrices, which would be passed over, or taken for the weights themselves."""
    scaled = {match.stored_name.rpartition(".")[0] for match in matches if "_scale" in match.stored_name}

    def is_codes(match: WeightMatch) -> bool:
        weight, stored = expected.get(match.names[0]), match.stored
        if weight is None:
            return match.stored_name.endswith((".qweight", ".weight_packed", "_proj_blocks", ".weight.absmax"))
        is_bytes = len(stored.shape) > 1 and stored.size == stored.numel and weight.element_size() > 1
        is_integer = stored.dtype in ("I8", "U8", "int8", "uint8")
        has_scales = match.stored_name.rpartition(".")[0] in scaled
        return is_bytes and (has_scales or (is_integer and match.stored_name.endswith(".weight")))

    return [match.stored_name for match in matches if is_codes(match)]


def _undescribed(checkpoint: Checkpoint, example: str) -> Finding:
    message = f"the files have quantized weights, such as {example}, that config.json doesn't describe."
    fix = "use the original weights with --quantize, or a release whose config.json has a quantization_config"
    if beside := sorted(checkpoint.source.filenames & _QUANTIZERS_FILES):
        message += f" Their settings are in {beside[0]}, which isn't read."
    return Finding("quantization", message, fix)


def holds_codes(stored: StoredTensor) -> bool:
    """bitsandbytes may store its bytes as one column of floats."""
    return stored.dtype not in ("bfloat16", "float16", "float32") or stored.shape[1:] == (1,)
