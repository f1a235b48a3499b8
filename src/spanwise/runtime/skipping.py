"""Keeps the stored tensors of another rank's blocks from transformers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import modeling_utils

from spanwise.checkpoint.weights import Match
from spanwise.patching import patched
from spanwise.planning.blocks import DeviceMap, place_of
from spanwise.planning.stages import ELSEWHERE

_LOADER = "convert_and_load_state_dict_in_model"


@contextmanager
def skipping_others(matches: Sequence[Match], device_map: DeviceMap) -> Iterator[None]:
    """Plain weights can be loaded to `meta`, which reads nothing. Unpacking a quantized one needs its values."""
    others = {match.stored_name for match in matches if place_of(match.names[0], device_map) == ELSEWHERE}
    load: Any = getattr(modeling_utils, _LOADER, None)

    def load_own(*, model: Any, state_dict: dict[str, Any], **rest: Any) -> Any:
        own = {name: value for name, value in state_dict.items() if name not in others}
        report, *more = load(model=model, state_dict=own, **rest)
        report.missing_keys -= {name for name in report.missing_keys if place_of(name, device_map) == ELSEWHERE}
        for name, module in model.named_modules():
            if place_of(name, device_map) == ELSEWHERE:
                module._is_hf_initialized = True  # or it would be filled with random numbers
        return report, *more

    with patched(modeling_utils, **{_LOADER: load_own} if others and load else {}):
        yield
