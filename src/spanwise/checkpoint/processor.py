"""A model's tokenizer, or for a vision model its processor."""

import re
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from spanwise.checkpoint.source import LFS_FIX, LFS_POINTER, Source
from spanwise.compat.legacy.mismatch import explained_mismatch
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError, refusal, summary

_TOKENIZER_FILE = re.compile(r"tokenizer.*|vocab\..*|tekken\.json|.*\.(model|tiktoken|spm|gguf)")
_PROCESSOR_FILES = frozenset({"preprocessor_config.json", "processor_config.json"})
_FIX = "copy its files again, or name another: --tokenizer PATH"


def load_processor(candidates: list[Source], model: Source, takes_images: bool, options: LoadOptions) -> Any:
    """Load the tokenizer of the first candidate that has one. An image processor is always the model's own."""
    source = next((source for source in candidates if any(map(_TOKENIZER_FILE.fullmatch, source.filenames))), None)
    if source is None:
        if options.tokenizer:
            raise refusal("model-missing", f"there is no tokenizer in {options.tokenizer}.", _FIX)
        return None
    if not (takes_images and _PROCESSOR_FILES & model.filenames):
        return _load(AutoTokenizer, source, options)
    processor = _load(AutoProcessor, model, options)
    if options.max_tiles and hasattr(getattr(processor, "image_processor", None), "max_patches"):
        processor.image_processor.max_patches = options.max_tiles
    if source is not model:
        tokenizer = _load(AutoTokenizer, source, options)
        if not hasattr(processor, "tokenizer"):
            return tokenizer
        processor.tokenizer = tokenizer
    return processor


def tokenizer_of(processor: Any) -> Any:
    return processor.tokenizer if hasattr(processor, "image_processor") else processor


def _load(loader: Any, source: Source, options: LoadOptions) -> Any:
    gguf = {name: value for name, value in options.from_pretrained.items() if name == "gguf_file"}
    try:
        with explained_mismatch(None):
            return loader.from_pretrained(
                source.location, trust_remote_code=options.trust_remote_code, **source.hub, **gguf
            )
    except SpanwiseError:
        raise
    except Exception as error:  # each tokenizer format fails in its own way
        for name in sorted(filter(_TOKENIZER_FILE.fullmatch, source.filenames)):
            path = source.file(name, download=False)
            if path and path.stat().st_size < 1024 and path.read_bytes().startswith(LFS_POINTER):
                raise refusal(
                    "checkpoint-damaged", f"{name} in {source.name} is a Git LFS pointer.", LFS_FIX
                ) from error
        if "trust_remote_code" in str(error):
            message = f"the tokenizer of {source.name} is its own Python code, which runs only if you allow it."
            raise refusal("remote-code", message, "read its .py files, then pass --trust-remote-code") from error
        raise refusal(
            "checkpoint-damaged", f"can't load the tokenizer of {source.name}. {summary(error)}", _FIX
        ) from error
