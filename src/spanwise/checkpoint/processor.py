"""A model's tokenizer, or for a vision model its processor."""

import re
from contextlib import nullcontext
from typing import Any

import transformers
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerFast

from spanwise.checkpoint.chat_template import ChatTemplate, read_chat_template, set_chat_template, settle_chat_template
from spanwise.checkpoint.gguf.header import read_header
from spanwise.checkpoint.gguf.model import Projector
from spanwise.checkpoint.gguf.tokenizer import chat_template_from, tokenizer_from
from spanwise.checkpoint.gguf.vocabulary import Vocabulary
from spanwise.checkpoint.hub import access_failure
from spanwise.checkpoint.newer import too_new, unless_too_new
from spanwise.checkpoint.source import LFS_FIX, LFS_POINTER, Source
from spanwise.compat.failures import own_code_failure
from spanwise.config import LoadOptions
from spanwise.findings import Finding, SpanwiseError, listing, raise_errors, refusal, summary
from spanwise.patches import own_code_support
from spanwise.utils.versions import TRANSFORMERS_5

_TOKENIZER_FILE = re.compile(r"tokenizer.*|vocab\..*|tekken\.json|.*\.(model|tiktoken|spm)")
_PROCESSOR_FILES = frozenset({"preprocessor_config.json", "processor_config.json"})
_VOCABULARY = re.compile(r"vocab\.[^/]*|merges\.txt|tekken\.json|[^/]*\.(model|tiktoken|spm)")  # or else tokenizer.json
_OPTIONAL_FILES = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
_FIX = "copy its files again, or name another: --tokenizer PATH"


def load_processor(
    candidates: list[Source], model: Source, takes_images: bool, options: LoadOptions, projector: Projector | None
) -> Any:
    """Load the tokenizer of the first candidate that has one, with the chat template of the first that has one.

    A processor is the model's own, with an adapter's settings for pictures if that has any.
    """
    vocabulary = gguf_vocabulary(model, options)
    if takes_images and not vocabulary:
        _settle_processor(model)
    in_gguf = model if vocabulary else None
    source = next(
        (each for each in candidates if each is in_gguf or _has_tokenizer(each, each is candidates[-1])), None
    )
    if source is None:
        if options.tokenizer:
            raise refusal("model-missing", f"there is no tokenizer in {options.tokenizer}.", _FIX)
        return None
    sees = takes_images and not vocabulary and bool(_PROCESSOR_FILES & model.filenames)
    processor: Any = _load(AutoProcessor, model, options) if sees else None
    if vocabulary and source is model:
        processor = tokenizer_from(vocabulary.metadata, vocabulary.name)
    elif not sees or source is not model:
        tokenizer = _load(AutoTokenizer, source, options)
        if hasattr(processor, "tokenizer"):
            processor.tokenizer = tokenizer
        else:
            processor = tokenizer
    tokenizer, adapter = tokenizer_of(processor), None if options.tokenizer or len(candidates) < 2 else candidates[0]
    if adapter and adapter is not source and adapter.file("tokenizer_config.json"):
        _require_same_tokens(adapter, tokenizer, options)
    if template := tuned_template(candidates, model, sees):
        set_chat_template(processor, template)
    elif not options.tokenizer:
        # An adapter's tokenizer may have none, and transformers loses the named ones if it can't list them on the Hub.
        own = chat_template_from(vocabulary.metadata) if vocabulary else read_chat_template(model, for_processor=False)
        may_be_lost = isinstance(own, dict) and not vocabulary
        if own and (may_be_lost or (source is not model and not tokenizer.chat_template)):
            set_chat_template(tokenizer, own)
    if projector:
        processor = projector.processor(tokenizer)
    if tokenizer is not processor and adapter and _has_image_settings(adapter):
        processor.image_processor = _load(type(processor.image_processor), adapter, options)
    return processor


def gguf_vocabulary(model: Source, options: LoadOptions) -> Vocabulary | None:
    """That of the model's GGUF file, if it is one and has a tokenizer."""
    if filename := options.from_pretrained.get("gguf_file"):
        vocabulary = Vocabulary(read_header(model, filename).metadata, filename)
        return vocabulary if vocabulary.model else None
    return None


def tuned_template(candidates: list[Source], model: Source, sees: bool) -> ChatTemplate | None:
    """The chat template that comes with an adapter or another tokenizer, unless it is a mere copy of the model's."""
    others = (read_chat_template(source, sees) for source in candidates if source is not model)
    if template := next(filter(None, others), None):
        return None if template in [read_chat_template(model, each) for each in {sees, False}] else template
    return None


def _has_tokenizer(source: Source, is_expected: bool) -> bool:
    """This fetches its files: transformers would take one that it failed to fetch for one that doesn't exist."""
    was_sought = any(map(source.is_known_absent, (*_OPTIONAL_FILES, "tokenizer_config.json")))
    source.settle("tokenizer_config.json", is_expected or was_sought)
    vocabulary = list(filter(_VOCABULARY.fullmatch, source.filenames))
    if not vocabulary or "tokenizer.json" in source.filenames:
        source.settle("tokenizer.json", is_expected or "tokenizer_config.json" in source.filenames)
    for name in (*_OPTIONAL_FILES, *(() if "tokenizer.json" in source.filenames else vocabulary)):
        source.file(name)
    settle_chat_template(source, True, was_sought)
    # Some trainers save only a tokenizer's settings with an adapter.
    return any(
        _TOKENIZER_FILE.fullmatch(name) for name in source.filenames if is_expected or name != "tokenizer_config.json"
    )


def _require_same_tokens(adapter: Source, tokenizer: Any, options: LoadOptions) -> None:
    """For an adapter that has a tokenizer's settings but no vocabulary, so that only their template can be used."""
    settings, vocabulary = adapter.json("tokenizer_config.json"), tokenizer.get_vocab()
    added = {token["content"]: int(number) for number, token in (settings.get("added_tokens_decoder") or {}).items()}
    ends = {name: token for name in ("bos_token", "eos_token") if isinstance(token := settings.get(name), str)}
    other = [token for token, number in added.items() if vocabulary.get(token) != number]
    if other := other + [name for name, token in ends.items() if getattr(tokenizer, name) != token]:
        message = f"tokenizer_config.json in {adapter.name} changes {listing(other)}, but has no vocabulary beside it."
        raise_errors([options.unread(message, "save the whole tokenizer with the adapter")])


def _settle_processor(model: Source) -> None:
    read_chat_template(model, for_processor=True)
    found = [model.file(name) for name in (*_PROCESSOR_FILES, "video_preprocessor_config.json")]
    if not any(found):
        for name in sorted(_PROCESSOR_FILES):
            model.settle(name, is_expected=False)


def _has_image_settings(source: Source) -> bool:
    nested = TRANSFORMERS_5 and "image_processor" in (source.json("processor_config.json") or {})
    return nested or "image_processor_type" in (source.json("preprocessor_config.json") or {})


def tokenizer_of(processor: Any) -> Any:
    return processor.tokenizer if hasattr(processor, "image_processor") else processor


def _load(loader: Any, source: Source, options: LoadOptions) -> Any:
    settings = (source.json("tokenizer_config.json") if "tokenizer_config.json" in source.filenames else None) or {}
    has_own_code = "config.json" in source.filenames and "auto_map" in (source.json("config.json") or {})
    backend = None if TRANSFORMERS_5 else _backend_of(settings)
    try:
        if backend == "tokenizers" and loader is AutoTokenizer and "auto_map" not in settings:
            return _from_tokenizer_json(source, settings, options)
        # Also where transformers' code runs in place of the model's own, the tokenizer is as it was saved.
        with own_code_support.held() if has_own_code else nullcontext():
            trust = options.trust_remote_code
            loaded = loader.from_pretrained(source.location, trust_remote_code=trust, **source.hub)
        _restore_splitting(tokenizer_of(loaded), source)
        return loaded
    except SpanwiseError:
        raise
    except Exception as error:  # each tokenizer format fails in its own way
        if failure := access_failure(error, source.name):
            raise SpanwiseError(failure) from error
        for name in sorted(filter(_TOKENIZER_FILE.fullmatch, source.filenames)):
            path = source.file(name, download=False)
            if path and path.stat().st_size < 1024 and path.read_bytes().startswith(LFS_POINTER):
                message = f"{name} in {source.name} is a Git LFS pointer."
                raise refusal("checkpoint-damaged", message, LFS_FIX) from error
        if "trust_remote_code" in str(error):
            message = f"the tokenizer of {source.name} is its own Python code, which runs only if you allow it."
            raise refusal("remote-code", message, "read its .py files, then pass --trust-remote-code") from error
        problem = f"can't load the tokenizer of {source.name}. {summary(error)}"
        saved_with = (source.json("config.json") or {}).get("transformers_version")
        if finding := own_code_failure(error, saved_with):
            raise SpanwiseError(finding) from error
        if backend:
            raise SpanwiseError(too_new(f"it {problem}", saved_with)) from error
        raise SpanwiseError(unless_too_new(Finding("checkpoint-damaged", problem, _FIX), saved_with)) from error


def _restore_splitting(tokenizer: Any, source: Source) -> None:
    """transformers 5 gives a class such as GPT2Tokenizer GPT-2's rule, whichever rules tokenizer.json has.

    A class with rules of its own is left alone, since some of those correct the file's on purpose.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if TRANSFORMERS_5 and backend and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        stored = source.json("tokenizer.json") or {}
        if any(rule["type"] == "ByteLevel" for rule in (stored.get("pre_tokenizer") or {}).get("pretokenizers", ())):
            own = Tokenizer.from_file(str(source.file("tokenizer.json")))
            backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
            backend.model.ignore_merges = own.model.ignore_merges


def _backend_of(settings: dict[str, Any]) -> str | None:
    """Which of its kinds of tokenizer transformers 5 has saved. None if an older release saved it."""
    of_5 = settings.get("tokenizer_class") == "TokenizersBackend" or isinstance(
        settings.get("extra_special_tokens"), list
    )
    return settings.get("backend", "tokenizers" if of_5 else None)


def _from_tokenizer_json(source: Source, settings: dict[str, Any], options: LoadOptions) -> Any:
    """On transformers 4, a tokenizer that 5 has saved. A model's own class would replace its post-processor."""
    extra = settings.get("extra_special_tokens")
    translated = {"additional_special_tokens": extra, "extra_special_tokens": {}} if isinstance(extra, list) else {}
    # Only the class says whether a reranker is told where the second text of a pair begins.
    own = getattr(transformers, str(settings.get("tokenizer_class")), None) if options.pools else None
    names = settings.get("model_input_names", getattr(own, "model_input_names", ["input_ids", "attention_mask"]))
    return PreTrainedTokenizerFast.from_pretrained(source.location, model_input_names=names, **translated, **source.hub)
