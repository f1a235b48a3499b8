"""A model as its files describe it, without its weights."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_utils import load_state_dict

from spanwise.checkpoint.chat_template import ChatTemplate
from spanwise.checkpoint.config import class_with_twin_config, model_class, read_config, unbuildable
from spanwise.checkpoint.gguf.header import read_header
from spanwise.checkpoint.gguf.model import GgufModel, Projector, read_gguf, read_predictors
from spanwise.checkpoint.gguf.naming import find_projector, locate_model
from spanwise.checkpoint.gguf.projector import with_projector
from spanwise.checkpoint.headers import ADAPTER_FILES, Headers, describe, model_files, read_headers
from spanwise.checkpoint.keywords import checked_keywords
from spanwise.checkpoint.mtp.families import head_test, wiring_of
from spanwise.checkpoint.mtp.files import head_headers
from spanwise.checkpoint.newer import translate_config
from spanwise.checkpoint.pictures import Pictures, limit_pictures
from spanwise.checkpoint.pooling.config import PoolingConfig, read_pooling
from spanwise.checkpoint.pooling.model import pooling_class, turn_off_cache, without_unsaved_pooler
from spanwise.checkpoint.processor import load_processor, tuned_template
from spanwise.checkpoint.source import Source, access_options
from spanwise.compat.dtypes import building_in, config_in, precision_switch
from spanwise.compat.failures import own_line
from spanwise.compat.families import family_of
from spanwise.compat.families.family import Family
from spanwise.compat.own_code import is_own_code
from spanwise.config import DEFAULT_CONTEXT, DTYPES, NO_PROJECTOR, LoadOptions
from spanwise.findings import Finding, SpanwiseError, refusal, summary
from spanwise.utils.versions import DTYPE_ARGUMENT, TRANSFORMERS_5

_LIMIT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_target_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
)
_NO_LIMIT = 10**9  # a tokenizer that has none gives a larger number


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: Any
    model_class: Any
    options: LoadOptions
    model_arguments: dict[str, Any]  # the user's options for `from_pretrained` that aren't in the config
    adapter: Source | None = None
    config_findings: tuple[Finding, ...] = ()
    pooling: PoolingConfig | None = None  # for the tasks "embed" and "rerank"
    class_is_given: bool = False  # by a script under `protect`, which may mean to train weights that the files lack
    gguf: GgufModel | None = None

    @property
    def name(self) -> str:
        return f"{self.source.name.rstrip('/')}/{self.gguf.files[0]}" if self.gguf else self.source.name

    @property
    def text_config(self) -> Any:
        inner = (getattr(self.config, name, None) for name in ("llm_config", "language_config"))
        return (
            next((config for config in inner if hasattr(config, "model_type")), None) or self.config.get_text_config()
        )

    @property
    def projector(self) -> Projector | None:
        return self.gguf.projector if self.gguf else None

    @property
    def takes_images(self) -> bool:
        in_transformers = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        has_tower = getattr(self.config, "vision_config", None) is not None
        return not self.pooling and (in_transformers or has_tower or self._has_own_image_processor)

    @cached_property
    def _has_own_image_processor(self) -> bool:
        listed = is_own_code(self.model_class) and "preprocessor_config.json" in self.source.filenames
        settings = (listed and self.source.json("preprocessor_config.json")) or {}
        return "image_processor_type" in settings or "AutoImageProcessor" in settings.get("auto_map", ())

    @cached_property
    def headers(self) -> Headers:
        if self.gguf:
            return self.gguf.headers
        choices = model_files(self.config, self.model_arguments)
        return read_headers(self.source, choices, self.model_arguments.get("variant"), head_test(self.text_config))

    @cached_property
    def mtp(self) -> "Checkpoint | None":
        """A copy that has only the tensors of the MTP head, and their files. None if the files have none of them."""
        if not (wiring := wiring_of(self.text_config)):
            return None
        head, layers = replace(self, adapter=None), self.text_config.num_hidden_layers
        if self.gguf:
            return replace(head, gguf=gguf) if (gguf := read_predictors(self.source, self.gguf)) else None
        vars(head)["headers"] = headers = head_headers(self.source, self.headers, wiring, layers)
        return head if headers else None

    def open_tensors(self) -> Mapping[str, torch.Tensor]:
        """The stored tensors, which are read as they are used. There are none until their files are downloaded."""
        paths = [self.source.file(name, download=False) for name in self.headers.files]
        if None in paths:
            return {}
        if self.gguf:
            return self.gguf.tensors
        contents = (load_state_dict(str(path)) for path in paths)
        return {name: tensor for each in contents for name, tensor in each.items() if name in self.headers.tensors}

    def holding(self, tensors: Mapping[str, torch.Tensor]) -> "Checkpoint":
        """A copy with the headers of these tensors, once its files have been opened."""
        vars(changed := replace(self))["headers"] = replace(self.headers, tensors=describe(tensors), findings=())
        return changed

    def with_options(self, options: LoadOptions) -> "Checkpoint":
        """A copy that shares what has been read, for options that change none of that."""
        vars(changed := copy(self))["options"] = options
        return changed

    def with_picture_limits(self, options: LoadOptions) -> "Checkpoint":
        """The checkpoint with a processor that is set up for these options' pictures."""
        limited = replace(self.options, max_tiles=options.max_tiles, max_pixels=options.max_pixels)
        changed = self if options.picture_limits == self.options.picture_limits else replace(self, options=limited)
        _ = changed.headers, changed.has_damaged_processor  # read now, for `with_options` to share
        return changed

    @cached_property
    def adapter_headers(self) -> Headers:
        return read_headers(self.adapter, ADAPTER_FILES) if self.adapter else Headers()

    def adapter_weights(self, module: str) -> list[str]:
        """The names of those for one module. The adapter may know that by another path, so its last name counts."""
        leaf = module.rpartition(".")[2]
        return [name for name in self.adapter_headers.tensors if leaf in name.split(".")]

    def download(self) -> None:
        """Fetch what loading needs from the Hub, if the disk has room for it."""
        if not (self.pooling or self.gguf or "generation_config" in self.model_arguments):
            self.source.settle("generation_config.json", is_expected=self.model_class.can_generate())
        if not self.headers.files:
            self.source.settle("model.safetensors")
        self.source.download(self.headers.files)
        if self.gguf and self.source.repository and read_header(self.source, self.gguf.name) != self.gguf.header:
            raise refusal("checkpoint-damaged", f"{self.name} was replaced on the Hub meanwhile.", "start again")
        if self.projector:
            self.projector.source.download(self.projector.files)
        if self.adapter:
            self.adapter.download(self.adapter_headers.files)

    @cached_property
    def tokenizer_source(self) -> Source | None:
        """Where the `tokenizer` option leads."""
        given = self.options.tokenizer
        return Source.locate(given, access_options(self.options.hub)) if given else None

    @property
    def processor(self) -> Any:
        """The tokenizer, or a vision model's processor. None if there are no files for one."""
        return self._processor[0]

    @cached_property
    def _processor(self) -> tuple[Any, list[Finding]]:
        processor = load_processor(self._prompt_sources, self.source, self.takes_images, self.options, self.projector)
        return processor, limit_pictures(processor, self.options) if hasattr(processor, "image_processor") else []

    @property
    def tuned_template(self) -> ChatTemplate | None:
        """The chat template that an adapter or another tokenizer brings, in place of the model's."""
        return tuned_template(self._prompt_sources, self.source, self.takes_images)

    @property
    def _prompt_sources(self) -> list[Source]:
        return (
            [self.tokenizer_source] if self.tokenizer_source else [each for each in (self.adapter, self.source) if each]
        )

    @cached_property
    def has_damaged_processor(self) -> bool:
        try:
            _ = self.family
        except SpanwiseError:
            return True
        return False

    @property
    def max_tiles(self) -> int | None:
        """The most tiles that a picture is cut into, if a setting of the processor's says so."""
        tiling = getattr(self._picture_builder, "image_processor", self._picture_builder)
        return getattr(tiling, "max_patches", None) or getattr(tiling, "max_tiles", None)

    @cached_property
    def max_pixels(self) -> int | None:
        """The pixels that the model is given of a large photo, which takes a trial. None if that can't be told."""
        return Pictures.of(self._picture_builder).most_pixels() if self._picture_builder else None

    @property
    def picture_findings(self) -> list[Finding]:
        """One for each limit on pictures that has been asked for, and doesn't hold."""
        if self._picture_builder:
            return self._processor[1] + self._family[1]
        limits = zip(("--max-tiles", "--max-pixels"), self.options.picture_limits, strict=True)
        why = "Spanwise has no processor for this model" if self.takes_images else "this model takes no pictures"
        return [Finding("image", f"{flag} is ignored: {why}.", severity="warning") for flag, limit in limits if limit]

    @property
    def _picture_builder(self) -> Any:
        """The processor or the family that turns pictures into inputs, if there is one."""
        if self._is_text_gguf or self.has_damaged_processor:
            return None
        return self.processor if hasattr(self.processor, "image_processor") else self.family

    def require_processor(self) -> Any:
        if self.processor is None:
            fix = "copy the tokenizer's files into the model's folder, or name one: --tokenizer PATH"
            raise refusal("model-missing", f"{self.name} has no tokenizer.", fix)
        return self.processor

    @property
    def family(self) -> Family | None:
        """The builder of its prompts, if it is a vision model that has only a tokenizer."""
        return self._family[0]

    @property
    def _is_text_gguf(self) -> bool:
        """Its tokenizer takes seconds to build, and a plan has no need of it."""
        return self.gguf is not None and not (self.takes_images or self.options.tokenizer or self.adapter)

    @cached_property
    def _family(self) -> tuple[Family | None, list[Finding]]:
        if self._is_text_gguf or self.processor is None or hasattr(self.processor, "image_processor"):
            return None, []
        family = family_of(self.model_class, self.config, self.processor, self.options.max_tiles)
        return family, limit_pictures(family, self.options) if family else []

    @property
    def dtype(self) -> str:
        """The dtype that it was saved in."""
        if self.gguf:
            return self.gguf.dtype
        if switched_on := precision_switch(self.config):
            return switched_on
        for config in (self.config, self.text_config):
            name = str(vars(config).get("dtype") or vars(config).get("torch_dtype")).removeprefix("torch.")
            if name in DTYPES:
                return name
        stored = Counter(tensor.dtype for tensor in self.headers.tensors.values() if tensor.dtype in DTYPES)
        return stored.most_common(1)[0][0] if stored else "float32"

    @property
    def context_limit(self) -> int | None:
        """The longest context that the model was made for, counting RoPE scaling. Pooling cuts its inputs to this."""
        if self.pooling and self.pooling.max_length:
            return self.pooling.max_length
        limits = (getattr(self.text_config, name, None) for name in _LIMIT_NAMES)
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        if self.pooling:
            shortest = min(limit or _NO_LIMIT, getattr(self.processor, "model_max_length", _NO_LIMIT))
            return shortest if shortest < _NO_LIMIT else None
        if limit and self.dual_chunk_start:
            return min(limit, self.dual_chunk_start)
        rope = vars(self.text_config).get("rope_parameters") or vars(self.text_config).get("rope_scaling") or {}
        if (
            limit
            and isinstance(rope, dict)
            and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic", "yarn")
        ):
            return max(limit, int(rope.get("original_max_position_embeddings", limit) * rope.get("factor", 1)))
        return limit

    @property
    def dual_chunk_start(self) -> int | None:
        """The length beyond which the model needs dual chunk attention, which transformers doesn't have."""
        settings = vars(self.text_config).get("dual_chunk_attention_config")
        if not isinstance(settings, dict) or is_own_code(self.model_class):
            return None
        return settings.get("original_max_position_embeddings") or settings.get("chunk_size")

    @property
    def least_batch(self) -> int:
        """For pooling with a short limit, as many inputs as fill the default context."""
        return max(DEFAULT_CONTEXT // (self.context_limit or DEFAULT_CONTEXT), 1) if self.pooling else 1

    @property
    def _has_own_head(self) -> bool:
        """transformers 5 calls every T5's head tied, and unties it only when it sees that the weights differ."""
        said = (self.gguf.fields if self.gguf else self.source.json("config.json") or {}).get("tie_word_embeddings")
        return said is False and self.config.is_encoder_decoder and "lm_head.weight" in self.headers.tensors

    def skeleton(self, dtype: str, attention: str | None = None, device: str = "meta") -> Any:
        """The model without its weights. On `meta` it takes no memory. `attention` is as transformers names it."""
        own = inspect.signature(self.model_class.__init__).parameters
        arguments = {name: value for name, value in self.model_arguments.items() if name in own}
        arguments |= {DTYPE_ARGUMENT: getattr(torch, dtype)} | ({"attn_implementation": attention} if attention else {})
        default_dtype = torch.get_default_dtype()
        try:
            with torch.device(device), building_in(dtype):
                model = self.model_class._from_config(config_in(self.config, dtype), **arguments)
            model.tie_weights()
        except SpanwiseError:
            raise
        except Exception as error:  # a constructor fails on a bad value in any way
            if isinstance(error, ImportError) and not own_line(error):
                raise refusal("package-missing", f"{self.name} needs another package. {summary(error)}") from error
            raise unbuildable(self.source, self.options, error) from error
        finally:
            torch.set_default_dtype(default_dtype)  # transformers 4 leaves it changed when a constructor fails
        if self._has_own_head and isinstance(head := getattr(model, "lm_head", None), torch.nn.Linear):
            head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        return model.eval()


def read_checkpoint(name_or_path: str | os.PathLike[str], options: LoadOptions, given_class: Any = None) -> Checkpoint:
    source, options = locate_model(name_or_path, options)
    pooling = read_pooling(source, options) if options.pools else None
    adapter, source, options = _adapter_and_base(source, options)
    if options.mmproj not in (None, NO_PROJECTOR) and "gguf_file" not in options.from_pretrained:
        raise refusal("usage", f"--mmproj is for a GGUF file, which {source.name} is not.", "leave it out")
    gguf = read_gguf(source, filename) if (filename := options.from_pretrained.get("gguf_file")) else None
    if gguf and not (pooling or given_class) and (projector := find_projector(source, gguf.name, options)):
        gguf = with_projector(gguf, *projector, is_named=options.mmproj is not None)
    config, rest = read_config(source, options, given_class, gguf)
    if twin := None if given_class or pooling else class_with_twin_config(source, config, options):
        config, rest = read_config(source, options, twin, gguf)
    if str(config._attn_implementation).startswith("flash_attention") and not options.trust_remote_code:
        config._attn_implementation = None  # the plan decides that
    config_findings = tuple(translate_config(config, is_newest=gguf is not None))
    _unset_config_pad_token(config)
    found = (
        pooling_class(source, config, options, pooling)
        if pooling
        else given_class or model_class(source, config, options)
    )
    arguments = checked_keywords(rest, found, config)
    if adapter:
        arguments.pop("adapter_kwargs", None)  # or `from_pretrained` would load it too
    checkpoint = Checkpoint(
        source, config, found, options, arguments, adapter, config_findings, pooling, given_class is not None, gguf
    )
    return _for_pooling(checkpoint) if pooling else checkpoint


def _for_pooling(checkpoint: Checkpoint) -> Checkpoint:
    """No input is longer than the model's limit."""
    turn_off_cache(checkpoint.config)
    options, limit = checkpoint.options, checkpoint.context_limit
    if limit:
        context = options.requested_context and min(options.requested_context, limit)
        options = replace(options, requested_context=context, batch=max(options.batch, checkpoint.least_batch))
    arguments = without_unsaved_pooler(checkpoint.model_class, checkpoint.headers.tensors) | checkpoint.model_arguments
    return replace(checkpoint, options=options, model_arguments=arguments)


def _adapter_and_base(source: Source, options: LoadOptions) -> tuple[Source | None, Source, LoadOptions]:
    """The adapter if there is one, the model under it, and the options with that model's revision and subfolder."""
    access, found = access_options(options.hub), options.from_pretrained.get("adapter_kwargs") or {}
    adapters = [Source.locate(options.adapter, access)] if options.adapter else []
    if name := found.get("_adapter_model_path"):  # an auto class has followed the adapter to its base model already
        adapters.append(Source.locate(name, options.hub | LoadOptions(from_pretrained=found).hub))
    has_file = (file := options.from_pretrained.get("gguf_file")) and source.size(file) is not None
    settings = None if has_file else source.json("adapter_config.json")
    adapters += [] if settings is None else [source]
    if len(set(map(_place, adapters))) > 1:
        message = f"{adapters[-1].name} is or has an adapter itself, so it can't take another."
        raise refusal("usage", message, "name its base model, or move the adapter's files to a folder of their own")
    # As in transformers, weights beside an adapter count only in a local folder. Elsewhere they are often merged ones.
    if settings is None or (TRANSFORMERS_5 and source.folder and read_headers(source).files):
        return adapters[-1] if adapters else None, source, options
    if not (base := settings.get("base_model_name_or_path")):
        message = f"{source.name} is an adapter that doesn't name its base model."
        raise refusal("model-missing", message, f"name that as the model, with --adapter {source.name}")
    keywords = {name: value for name, value in options.from_pretrained.items() if name not in ("revision", "subfolder")}
    revision = {"revision": settings["revision"]} if settings.get("revision") else {}
    given, options = options, replace(options, from_pretrained=keywords | revision)
    under, options = locate_model(base, options)
    if _place(under) == _place(source):
        return source, source, given
    if "gguf_file" not in options.from_pretrained and under.file("adapter_config.json"):
        message = f"the adapter {source.name} is for {under.name}, which is or has an adapter itself."
        raise refusal("model-unsupported", message, "merge that one into its base model with PEFT, and name the result")
    return source, under, options


def _place(source: Source) -> Path | str:
    return source.folder.resolve() if source.folder else source.location


def _unset_config_pad_token(config: Any) -> None:
    """Unset a pad token that is beyond the embedding table, which `nn.Embedding` would refuse."""
    text = config.get_text_config()
    pad, rows = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if isinstance(pad, int) and isinstance(rows, int) and pad >= rows:
        text.pad_token_id = None
