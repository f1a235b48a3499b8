"""Every load option and every sampling setting, declared once. Nothing here imports torch.

The signature of `spanwise.load`, the command line's flags, the request schemas and the page's form are derived from
these two classes.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from os import PathLike
from typing import Annotated, Any, Literal

from spanwise.findings import Finding, refusal
from spanwise.utils.options import Option, check_options, options_of
from spanwise.utils.units import MiB, format_size, parse_size

GpuChoice = Sequence[int] | Literal["all"] | None
MemoryLimits = Mapping[int | str, int | str] | int | str | None

DEFAULT_CONTEXT = 4096
DTYPES = ("auto", "bfloat16", "float16", "float32")
ATTENTIONS = ("auto", "flash", "sdpa", "eager")
QUANTIZATIONS = ("8bit", "4bit")
MTP, NGRAM, NO_SPECULATION = SPECULATIONS = "mtp", "ngram", "none"
NO_PROJECTOR = "none"
TASKS = ("generate", "embed", "rerank")

PLACEMENT, MODEL, SAMPLING = "Placement", "Model", "Sampling"  # headings in --help

_HIGHEST_LAST_TEMPERATURE = 5  # the sampler raises its noise to that power, in float32
_STRATEGIES = {"auto": "all", "balanced": "all", "balanced_low_0": "all", "sequential": None}
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# With what a program that calls `generate()` can do instead.
_ENGINE_ONLY = {
    "speculate": "generate()'s prompt_lookup_num_tokens or assistant_model",
    "kv_cache": 'generate()\'s cache_implementation="quantized"',
    "host_cache": "leave it out",
    "tensor_parallel": "leave it out, and the model's layers are split over the GPUs",
    "replicas": "leave it out",
}
_HUB_OPTIONS = ("cache_dir", "code_revision", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class LoadOptions:
    """How to place and load a model."""

    gpus: Annotated[
        GpuChoice, Option("0,1 or all.", PLACEMENT, "LIST", when_unset="the fastest that are enough", label="GPUs")
    ] = None
    max_memory: Annotated[MemoryLimits, Option("20GiB on each GPU, or 0=20GiB,1=8GiB.", PLACEMENT, "SIZE")] = None
    # What the user asked for. `Plan.context` is the planned one, and `ModelInfo.served_context` the served one.
    requested_context: Annotated[
        int | None,
        Option(
            "Tokens of prompt and answer together.",
            PLACEMENT,
            name="context",
            bounds=(1, inf),
            http_bounds=(1, 2**24),
            label="Context",
        ),
    ] = None
    batch: Annotated[
        int,
        Option(
            "Sequences to leave room for.",
            PLACEMENT,
            bounds=(1, inf),
            http_bounds=(1, 64),
            label="Full contexts at once",
            advanced=True,
        ),
    ] = 1
    images: Annotated[
        int | None,
        Option(
            "Pictures in a prompt.",
            PLACEMENT,
            when_unset="1",
            bounds=(0, inf),
            http_bounds=(0, 64),
            label="Pictures in a prompt",
            advanced=True,
        ),
    ] = None
    quantize: Annotated[
        str | None,
        Option(
            "Quantize while loading, experts included.",
            MODEL,
            choices=QUANTIZATIONS,
            label="Quantization",
            changes_answers=True,
            all_ranks=True,
        ),
    ] = None
    kv_cache: Annotated[
        str | None,
        Option(
            "Quantize the KV cache, for a longer context.",
            MODEL,
            choices=("8bit",),
            label="KV cache",
            advanced=True,
            changes_answers=True,
            all_ranks=True,
        ),
    ] = None
    dtype: Annotated[
        str,
        Option(
            "The precision to compute in.",
            MODEL,
            choices=DTYPES,
            label="Precision",
            changes_answers=True,
            all_ranks=True,
        ),
    ] = "auto"
    attention: Annotated[str, Option("The attention kernel.", MODEL, choices=ATTENTIONS, all_ranks=True)] = "auto"
    max_tiles: Annotated[
        int | None,
        Option(
            "The most tiles that a picture is cut into.",
            MODEL,
            bounds=(1, inf),
            http_bounds=(1, 64),
            label="Tiles in a picture",
            advanced=True,
            changes_answers=True,
        ),
    ] = None
    max_pixels: Annotated[
        int | None,
        Option(
            "The most pixels of a picture that the model is given.",
            MODEL,
            bounds=(1, inf),
            http_bounds=(1, 2**30),
            label="Pixels in a picture",
            advanced=True,
            changes_answers=True,
        ),
    ] = None
    links: Annotated[
        str,
        Option("direct tests the links between GPUs, and uses those that pass.", PLACEMENT, choices=("host", "direct")),
    ] = "host"
    include_busy: Annotated[
        bool, Option("With --links direct, and in tune, also use GPUs that others use.", PLACEMENT)
    ] = False
    offload: Annotated[
        bool,
        Option("Run what doesn't fit on the CPU, experts first.", PLACEMENT, label="Offload to the CPU", advanced=True),
    ] = False
    device_map: Annotated[Any, Option("Your own map, checked and made safe.", PLACEMENT, "FILE", one_model=True)] = None
    adapter: Annotated[
        str | PathLike[str] | None, Option("A PEFT adapter to put on top.", MODEL, "PATH", one_model=True)
    ] = None
    tokenizer: Annotated[
        str | PathLike[str] | None,
        Option("Take the tokenizer from here.", MODEL, "PATH", one_model=True, changes_answers=True),
    ] = None
    trust_remote_code: Annotated[bool, Option("Run the model's own code.", MODEL, all_ranks=True)] = False
    enforce_eager: Annotated[bool, Option("Use only the plain paths: no CUDA graphs or fast kernels.", MODEL)] = False
    speculate: Annotated[
        str | PathLike[str] | None,
        Option(
            "Draft tokens with the checkpoint's MTP head, from the text so far, or with a small model.",
            MODEL,
            "|".join((*SPECULATIONS, "MODEL")),
            when_unset=f"{MTP}, if there is a head and room for it",
            keywords=SPECULATIONS,
            label="Speculation",
            advanced=True,
        ),
    ] = None
    from_pretrained: Mapping[str, Any] = field(default_factory=dict)  # all other keywords, for transformers
    task: Annotated[
        str | None,
        Option(
            "What to serve the model for.",
            MODEL,
            choices=TASKS,
            when_unset="what it was saved for",
            label="Task",
            advanced=True,
            one_model=True,
        ),
    ] = None
    ignore_unread: Annotated[
        bool,
        Option(
            "Load although settings or tensors that may change answers would be left out.",
            MODEL,
            label="Ignore unread settings",
            advanced=True,
            all_ranks=True,
        ),
    ] = False
    host_cache: Annotated[
        int | str | None,
        Option(
            "Host memory for the prefix cache. 0 turns it off.",
            PLACEMENT,
            "SIZE",
            when_unset="a quarter of what is available",
        ),
    ] = None
    mmproj: Annotated[
        str | PathLike[str] | None,
        Option(
            "A GGUF model's projector, for pictures.",
            MODEL,
            f"FILE|{NO_PROJECTOR}",
            when_unset="the one beside it",
            one_model=True,
            changes_answers=True,
        ),
    ] = None
    tensor_parallel: Annotated[
        int | None,
        Option(
            "Cut each layer over N GPUs, which work on every token at once.",
            PLACEMENT,
            bounds=(1, 64),
            label="Tensor parallelism",
            advanced=True,
        ),
    ] = None
    replicas: Annotated[
        int | None,
        Option(
            "Run N copies of the model, on separate GPUs.", PLACEMENT, bounds=(1, 64), label="Replicas", advanced=True
        ),
    ] = None

    def __post_init__(self) -> None:
        _check_gpus(self.gpus, may_repeat=self.tensor_parallel not in (None, 1) and self.replicas in (None, 1))
        check_options(self, LOAD_OPTIONS)
        self.memory_limit(0)  # parses every size
        if self.host_cache is not None and 0 < (size := parse_size(self.host_cache)) < MiB:
            message = f"a host cache of {format_size(size)} would hold nothing."
            raise refusal("usage", message, "write a number and a unit, such as 24GiB, or 0 to turn it off")
        if not isinstance(self.speculate, str | PathLike | None) or self.speculate == "":
            keywords = ", ".join(f'"{each}"' for each in SPECULATIONS)
            raise refusal("usage", f"speculate must be {keywords} or a draft model, not {self.speculate!r}.")
        if not isinstance(self.mmproj, str | PathLike | None) or self.mmproj == "":
            raise refusal("usage", f'mmproj must be "{NO_PROJECTOR}" or a file, not {self.mmproj!r}.')
        if self.replica_count > 1 and self.device_map not in (None, "cpu"):
            raise refusal("usage", "--replicas can't be run with a --device-map other than cpu.", "use --gpus instead")
        if self.shard_count > 1:
            self._check_tensor_parallel()

    def _check_tensor_parallel(self) -> None:
        flag = f"--tensor-parallel {self.shard_count}"
        clashes = {
            "--offload": self.offload,
            "a --device-map other than cpu": self.device_map not in (None, "cpu"),
            f"--task {self.task}": self.pools,
        }
        if given := next(filter(clashes.get, clashes), None):
            raise refusal("usage", f"{flag} can't be run with {given}.", "leave one of them out")
        wanted = self.shard_count * self.replica_count
        if isinstance(self.gpus, list | tuple) and len(self.gpus) != wanted:
            asked = f"{flag} with --replicas {self.replicas}" if self.replica_count > 1 else flag
            message = f"{asked} takes {wanted} GPUs, one for each rank, and --gpus lists {len(self.gpus)}."
            raise refusal("usage", message, f"list {wanted}, or leave --gpus out")

    @classmethod
    def of(cls, **keywords: Any) -> "LoadOptions":
        """From the keywords of `spanwise.load`."""
        return cls().updated(**keywords)

    def updated(self, **keywords: Any) -> "LoadOptions":
        """A copy with some of `spanwise.load`'s keywords changed."""
        keywords = _in_own_spelling(keywords)
        own = {option.attribute: keywords.pop(name) for name, option in LOAD_OPTIONS.items() if name in keywords}
        return replace(self, **own, from_pretrained={**self.from_pretrained, **keywords})

    def as_keywords(self) -> dict[str, Any]:
        """The keywords of `spanwise.load` that give these options, leaving out the defaults."""
        values = {name: getattr(self, option.attribute) for name, option in LOAD_OPTIONS.items()}
        changed = {name: value for name, value in values.items() if value != LOAD_OPTIONS[name].default}
        return changed | dict(self.from_pretrained)

    @property
    def hub(self) -> dict[str, Any]:
        """The options that say where a model's files come from."""
        return {name: value for name, value in self.from_pretrained.items() if name in _HUB_OPTIONS}

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate is None or self.speculate in SPECULATIONS else os.fspath(self.speculate)

    @property
    def asks_to_speculate(self) -> bool:
        """With the default, the plan decides, and says so in `Plan.speculation`."""
        return self.speculate not in (None, NO_SPECULATION)

    @property
    def chooses_gpus(self) -> bool:
        """Whether the plan chooses them, or their order, since the user has given no list."""
        return self.gpus is None or self.gpus == "all"

    @property
    def shard_count(self) -> int:
        """The ranks that each layer is cut over. 1 without tensor parallelism."""
        return self.tensor_parallel or 1

    @property
    def replica_count(self) -> int:
        return self.replicas or 1

    @property
    def pools(self) -> bool:
        return self.task in ("embed", "rerank")

    @property
    def picture_limits(self) -> tuple[int | None, int | None]:
        """The options that a processor is set up with."""
        return self.max_tiles, self.max_pixels

    def require_no_engine(self) -> "LoadOptions":
        """For a model that its caller runs."""
        if self.pools:
            raise refusal("usage", f"the task {self.task} works only in the server.", "use spanwise serve")
        for name, instead in _ENGINE_ONLY.items():
            if getattr(self, name) not in (None, NO_SPECULATION, 1):
                message = f"{name} works only in the engine: chat, serve, batch and spanwise.Engine."
                raise refusal("usage", message, f"use spanwise.Engine, or {instead}")
        return self

    def require_one_replica(self, user: str) -> "LoadOptions":
        """For a `user` that has one engine."""
        if self.replica_count > 1:
            raise refusal("usage", f"{user} runs one copy of a model.", "use spanwise serve or batch for replicas")
        return self

    def unread(self, message: str, fix: str = "") -> Finding:
        """The finding for a setting or tensor that can change answers, and that nothing would read."""
        if self.ignore_unread:
            return Finding("unread", message, fix, "warning")
        override = "--ignore-unread goes on all the same, with answers that may differ"
        return Finding("unread", message, f"{fix}; or {override}" if fix else override)

    @property
    def may_use_cpu(self) -> bool:
        places = self.device_map.values() if isinstance(self.device_map, Mapping) else [self.device_map]
        return self.offload or any(str(place).strip().lower() in ("cpu", "disk") for place in places)

    @property
    def host_limit(self) -> int | None:
        """What `max_memory` allows on the CPU."""
        limit = self.max_memory.get("cpu") if isinstance(self.max_memory, Mapping) else None
        return None if limit is None else parse_size(limit)

    def memory_limit(self, index: int) -> int | None:
        """What `max_memory` allows on a GPU. As in transformers, a GPU that a mapping leaves out gets nothing."""
        if self.max_memory is None:
            return None
        if not isinstance(self.max_memory, Mapping):
            return parse_size(self.max_memory)
        limits = {str(key).removeprefix("cuda:"): parse_size(size) for key, size in self.max_memory.items()}
        return limits.get(str(index), 0 if self.chooses_gpus else None)


@dataclass(frozen=True)
class SamplingParams:
    """How to choose one answer's tokens. Those from `temperature` to `repetition_penalty` default to the model's."""

    # None means until the context is full.
    max_new_tokens: Annotated[int | None, Option("The longest answer.", SAMPLING, bounds=(1, inf))] = 512
    temperature: Annotated[
        float | None, Option("0 always takes the likeliest token.", SAMPLING, bounds=(0, 100), http_bounds=(0, 2))
    ] = None
    top_p: Annotated[float | None, Option("Keep the likeliest tokens up to this share.", SAMPLING, bounds=(0, 1))] = (
        None
    )
    top_k: Annotated[
        int | None, Option("Keep this many of the likeliest tokens.", SAMPLING, bounds=(0, inf), http_bounds=(-1, inf))
    ] = None
    min_p: Annotated[
        float | None, Option("Drop tokens below this share of the likeliest.", SAMPLING, bounds=(0, 1))
    ] = None
    repetition_penalty: Annotated[
        float | None, Option("Above 1 discourages repeats.", SAMPLING, bounds=(0.01, 100))
    ] = None
    presence_penalty: Annotated[
        float, Option("Subtracted from the logit of each token that the answer has.", SAMPLING, bounds=(-2, 2))
    ] = 0.0
    frequency_penalty: Annotated[
        float, Option("Subtracted from a token's logit for each time that the answer has it.", SAMPLING, bounds=(-2, 2))
    ] = 0.0
    seed: Annotated[
        int | None, Option("Makes sampling repeatable. -1 is no seed.", SAMPLING, bounds=(-(2**63), 2**63 - 1))
    ] = None
    stop: Annotated[tuple[str, ...], Option("End an answer at this text. Repeatable.", SAMPLING)] = ()
    logit_bias: Annotated[Mapping[int, float], Option("Added to the logits, by token id.")] = field(
        default_factory=dict
    )
    logprobs: Annotated[int | None, Option("How many alternatives to report beside each token.", bounds=(0, 20))] = None
    min_tokens: Annotated[
        int, Option("Nothing stops an answer before this many tokens.", SAMPLING, bounds=(0, inf))
    ] = 0
    ignore_eos: Annotated[bool, Option("Go on after the model has ended its answer.", SAMPLING)] = False
    stop_token_ids: Annotated[tuple[int, ...], Option("End an answer at any of these tokens.")] = ()
    include_stop_str_in_output: Annotated[bool, Option("Keep the text that has ended an answer.")] = False
    skip_special_tokens: Annotated[bool, Option("Leave special tokens out of the text.", SAMPLING)] = True
    allowed_token_ids: Annotated[tuple[int, ...], Option("Choose only among these tokens.")] = ()
    # As in llama.cpp, the prompt then counts for the presence and frequency penalties too.
    repeat_last_n: Annotated[
        int | None, Option("The penalties look at this many of the last tokens. -1 is all.", bounds=(-1, 2**31 - 1))
    ] = None
    temperature_last: Annotated[bool, Option("Apply the temperature after top-p and min-p.")] = False
    thinking_token_budget: Annotated[
        int | None, Option("End reasoning after this many tokens. -1 is no limit.", SAMPLING, bounds=(-1, inf))
    ] = None

    def __post_init__(self) -> None:
        check_options(self, SAMPLING_OPTIONS)
        for name in ("seed", "thinking_token_budget"):
            if getattr(self, name) == -1:  # as in llama.cpp and vLLM
                object.__setattr__(self, name, None)
        if self.temperature_last and (self.temperature or 0) > _HIGHEST_LAST_TEMPERATURE:
            raise refusal("usage", f"temperature_last needs a temperature of at most {_HIGHEST_LAST_TEMPERATURE}.")

    def updated(self, **settings: Any) -> "SamplingParams":
        """A copy with these settings, spelled as a request has them. None leaves one as it is."""
        given = {name: value for name, value in settings.items() if value is not None}
        if given.get("top_k") == -1:  # how vLLM's clients say that there is no limit
            given["top_k"] = 0
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        return replace(self, **given)


LOAD_OPTIONS, SAMPLING_OPTIONS = options_of(LoadOptions), options_of(SamplingParams)


def _in_own_spelling(keywords: dict[str, Any]) -> dict[str, Any]:
    """Translate the keywords with which transformers says the same things, such as `torch_dtype` and `load_in_8bit`."""
    given = dict(keywords)
    if older := given.pop("torch_dtype", None):
        given["dtype"] = older
    if "dtype" in given:
        name = str(given["dtype"] or "auto").removeprefix("torch.").lower()
        given["dtype"] = _DTYPE_ALIASES.get(name, name)
    for name in ("attn_implementation", "_attn_implementation"):
        kernel = "flash" if str(given.get(name)).startswith("flash_attention") else given.get(name)
        if kernel in ATTENTIONS:
            del given[name]
            given["attention"] = kernel if given.get("attention", "auto") == "auto" else given["attention"]
    if given.pop("use_flash_attention_2", False) and given.get("attention", "auto") == "auto":
        given["attention"] = "flash"
    for bits in QUANTIZATIONS:
        if not given.pop(f"load_in_{bits}", False):
            continue
        settings = {name: given.pop(name) for name in list(given) if name.startswith(("bnb_4bit_", "llm_int8_"))}
        given["quantization_config"] = {f"load_in_{bits}": True, **(settings or (_NF4 if bits == "4bit" else {}))}
    if isinstance(given.get("device_map"), str) and given["device_map"] in _STRATEGIES:
        gpus = _STRATEGIES[given.pop("device_map")]
        given["gpus"] = gpus if given.get("gpus") is None else given["gpus"]
    return given


def _check_gpus(gpus: GpuChoice, may_repeat: bool) -> None:
    """Ranks of tensor parallelism may share a GPU, which is of use only for trying it out."""
    if gpus is None or gpus == "all":
        return
    if not isinstance(gpus, Sequence) or not gpus or not all(isinstance(index, int) for index in gpus):
        raise refusal("usage", f'gpus must be "all" or a list of indices such as [0, 1], not {gpus!r}.')
    if not may_repeat and (repeated := [index for index in gpus if list(gpus).count(index) > 1]):
        raise refusal("usage", f"GPU {repeated[0]} is named twice.")
