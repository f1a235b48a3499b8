"""A model's tokenizer, or for a vision model its processor."""

from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.source import Source
from spanwise.findings import SpanwiseError, refusal, summary


def load_processor(checkpoint: Checkpoint) -> Any:
    options = checkpoint.options
    source = Source.locate(options.tokenizer, {}) if options.tokenizer else checkpoint.source
    loader = AutoProcessor if checkpoint.takes_images else AutoTokenizer
    try:
        return loader.from_pretrained(source.name, trust_remote_code=options.trust_remote_code, **source.hub)
    except SpanwiseError:
        raise
    except Exception as error:  # each tokenizer format fails in its own way
        message = f"can't load the tokenizer of {source.name}. {summary(error)}"
        raise refusal(
            "checkpoint-damaged", message, "copy its files again, or name another: --tokenizer PATH"
        ) from error


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)
