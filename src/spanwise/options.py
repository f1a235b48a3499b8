"""What a user can ask of `plan` and `load`. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Literal

from spanwise.findings import refusal, unknown
from spanwise.units import parse_size

GpuChoice = Sequence[int] | Literal["all"] | None
MemoryLimits = Mapping[int | str, int | str] | int | str | None

DEFAULT_CONTEXT = 4096
DTYPES = ("auto", "bfloat16", "float16", "float32")
ATTENTIONS = ("auto", "flash", "sdpa", "eager")
LINKS = ("host", "direct")
QUANTIZATIONS = ("8bit", "4bit")
_STRATEGIES = {"auto": "all", "balanced": "all", "balanced_low_0": "all", "sequential": None}
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_HUB_OPTIONS = ("cache_dir", "code_revision", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class Options:
    gpus: GpuChoice = None
    max_memory: MemoryLimits = None
    context: int | None = None
    batch: int = 1
    images: int | None = None
    dtype: Any = "auto"
    quantize: str | None = None
    attention: str = "auto"
    max_tiles: int | None = None
    links: str = "host"
    offload: bool = False
    device_map: Any = None
    adapter: str | PathLike[str] | None = None
    tokenizer: str | PathLike[str] | None = None
    trust_remote_code: bool = False
    from_pretrained: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **given: Any) -> "Options":
        """From keyword arguments. Those that aren't Spanwise's are for `from_pretrained`."""
        if older := given.pop("torch_dtype", None):
            given["dtype"] = older
        for name in ("attn_implementation", "_attn_implementation"):
            kernel = "flash" if str(given.get(name)).startswith("flash_attention") else given.get(name)
            if kernel in ATTENTIONS:
                del given[name]
                given["attention"] = kernel if given.get("attention", "auto") == "auto" else given["attention"]
        if given.pop("use_flash_attention_2", False) and given.get("attention", "auto") == "auto":
            given["attention"] = "flash"
        for bits in QUANTIZATIONS:
            if given.pop(f"load_in_{bits}", False):
                given["quantize"] = bits
        if isinstance(given.get("device_map"), str) and given["device_map"] in _STRATEGIES:
            gpus = _STRATEGIES[given.pop("device_map")]
            given["gpus"] = gpus if given.get("gpus") is None else given["gpus"]
        own = {entry.name: given.pop(entry.name) for entry in fields(cls) if entry.name in given}
        return cls(**own, from_pretrained=given)

    def __post_init__(self) -> None:
        _check_gpus(self.gpus)
        for name, least in (("context", 1), ("batch", 1), ("images", 0), ("max_tiles", 1)):
            value = getattr(self, name)
            if (value is not None or name == "batch") and not (isinstance(value, int) and value >= least):
                raise refusal("usage", f"{name} must be a whole number of at least {least}, not {value!r}.")
        if self.dtype_name not in DTYPES:
            raise unknown("dtype", self.dtype, DTYPES)
        if self.quantize not in (None, *QUANTIZATIONS):
            raise unknown("quantization", self.quantize, QUANTIZATIONS)
        if self.attention not in ATTENTIONS:
            raise unknown("attention", self.attention, ATTENTIONS)
        if self.links not in LINKS:
            raise unknown("kind of link", self.links, LINKS)
        self.memory_limit(0)

    @property
    def dtype_name(self) -> str:
        name = str(self.dtype or "auto").removeprefix("torch.").lower()
        return _DTYPE_ALIASES.get(name, name)

    @property
    def hub(self) -> dict[str, Any]:
        """The options that say where a model's files come from."""
        return {name: value for name, value in self.from_pretrained.items() if name in _HUB_OPTIONS}

    @property
    def may_use_cpu(self) -> bool:
        places = self.device_map.values() if isinstance(self.device_map, Mapping) else [self.device_map]
        return self.offload or any(str(place).strip().lower() in ("cpu", "disk") for place in places)

    def memory_limit(self, index: int) -> int | None:
        """What `max_memory` allows on a GPU. As in transformers, a GPU that a mapping leaves out gets nothing."""
        if self.max_memory is None:
            return None
        if not isinstance(self.max_memory, Mapping):
            return parse_size(self.max_memory)
        limits = {str(key).removeprefix("cuda:"): parse_size(size) for key, size in self.max_memory.items()}
        return limits.get(str(index), 0 if self.gpus in (None, "all") else None)


def _check_gpus(gpus: GpuChoice) -> None:
    if gpus is None or gpus == "all":
        return
    if not isinstance(gpus, Sequence) or not gpus or not all(isinstance(index, int) for index in gpus):
        raise refusal("usage", f'gpus must be "all" or a list of indices such as [0, 1], not {gpus!r}.')
    if repeated := [index for index in gpus if list(gpus).count(index) > 1]:
        raise refusal("usage", f"GPU {repeated[0]} is named twice.")
