"""Checks what transformers says of a load: that the files filled every weight, and held nothing more that matters.

The plan has checked the same from the headers. But some files have none, a format's library has its own names, and a
file can change in between.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.unmatched import check_tied, check_unfilled, check_unused, unfilled
from spanwise.checkpoint.weights import WeightMatch, legacy_name
from spanwise.findings import Finding, raise_errors
from spanwise.patches import record_keys
from spanwise.utils.versions import TRANSFORMERS_5

# What a format's library adds to a layer and has a right default for, or needs only to round activations.
_OPTIONAL = re.compile(r"(\.bias|g_idx|zero_point|weight_shape|\.(activation|input|input_global|output|q|k|v)_scale)$")


@contextmanager
def checking_keys(
    checkpoint: Checkpoint,
    skeleton: Any,
    matches: Sequence[WeightMatch],
    is_absent: Callable[[str], bool] = lambda name: False,
) -> Iterator[Callable[[Any], list[Finding]]]:
    """Call `from_pretrained` in the block, and the yielded function on its model.

    `is_absent` tells the weights that this process isn't meant to load.
    """
    reports: dict[Any, Any] = {}

    def check(model: Any) -> list[Finding]:
        report = reports.get(model)  # a model's own `from_pretrained` may load it in another way
        reported = set(report.missing_keys if report else ())
        if not TRANSFORMERS_5 and len(checkpoint.headers.files) > 1:  # its report goes by the index, not the shards
            reported |= {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.is_meta}
        missing = _missing(model, skeleton, reported)
        unused = {name: name for name in sorted(report.unexpected_keys if report else ()) if not is_absent(name)}
        # Whether a bias is all zeros may show only now, and a packed model's aren't given to transformers.
        biases = {match.names[0]: match.stored_name for match in matches if match.names[0].endswith(".bias")}
        known = _tensors(skeleton) | _tensors(model)
        unused |= {name: stored_name for name, stored_name in biases.items() if name not in known}
        return [
            *check_unfilled(checkpoint, skeleton, [name for name in missing if not is_absent(name)]),
            *check_unused(checkpoint, skeleton, unused),
            *(() if TRANSFORMERS_5 else _check_ties(checkpoint, model)),
        ]

    with record_keys.applied(checkpoint.model_class, reports):
        try:
            yield check
        except RuntimeError as error:
            if "not implemented for" in str(error):  # transformers has tried to draw random numbers for codes
                for report in reports.values():
                    missing = [name for name in unfilled(skeleton, report.missing_keys) if not is_absent(name)]
                    raise_errors(check_unfilled(checkpoint, skeleton, missing))
            raise


def _check_ties(checkpoint: Checkpoint, model: Any) -> Iterator[Finding]:
    """transformers 4 ties a head to the embedding whatever the files hold. transformers 5 unties those that differ."""
    weights, stored_names = dict(model.named_parameters(remove_duplicate=False)), defaultdict(list)
    for stored_name, stored in checkpoint.headers.tensors.items():
        weight = weights.get(legacy_name(stored_name, model.base_model_prefix, weights))
        if weight is not None and weight.dim() > 1 and stored.shape == tuple(weight.shape):
            stored_names[weight].append(stored_name)
    for names in stored_names.values():
        if len(names) > 1:
            yield from check_tied(checkpoint, names)


def _missing(model: Any, skeleton: Any, reported: set[str]) -> list[str]:
    planned = _tensors(skeleton)
    names = {legacy_name(name, model.base_model_prefix, planned) for name in reported}
    names = {name for name in names if name in planned or not _OPTIONAL.search(name)}
    return unfilled(model, names) + sorted(names - _tensors(model))


def _tensors(model: Any) -> set[str]:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name for name, _ in named}
