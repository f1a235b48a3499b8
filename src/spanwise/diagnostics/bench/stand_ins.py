"""Makes up what a model's folder lacks for a benchmark: its weights, its tokenizer, or both."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from spanwise.checkpoint.source import Source
from spanwise.checkpoint.tasks import require_generation
from spanwise.diagnostics.bench.job import Job, Send, Stage
from spanwise.diagnostics.bench.random_weights import write_random_weights
from spanwise.findings import Finding, raise_errors
from spanwise.llm_engine import plan_engine
from spanwise.quantization.formats.modelopt import SETTINGS_FILE
from spanwise.runtime.loader import Loader

_COPIED = (".json", ".py", ".jinja", ".model", ".tiktoken", ".txt")  # configs, own code and tokenizers
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def completed(job: Job, scratch: Path, send: Send) -> Job:
    """The job for a model that can be loaded. What had to be made up is in `scratch`."""
    require_generation(job.model, job.options)
    checkpoint = Loader.read(job.model, job.options)
    if checkpoint.processor is None:
        write_tokenizer(checkpoint.text_config.vocab_size, folder := scratch / "tokenizer")
        job = replace(job, options=replace(job.options, tokenizer=folder))
    if checkpoint.headers.files or not checkpoint.source.folder:
        return job
    _copy_unquantized(checkpoint.source, folder := scratch / "model", send)
    loader = plan_engine(str(folder), job.options)
    raise_errors(loader.plan.findings)  # before gigabytes are written for a model that doesn't fit
    send(Stage("writing random weights", loads=True))
    write_random_weights(loader.checkpoint, loader.plan.dtype, folder)
    return replace(job, model=str(folder))


def write_tokenizer(size: int, folder: Path) -> None:
    """Each token is a word: its id."""
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def _copy_unquantized(source: Source, folder: Path, send: Send) -> None:
    """Copy a model's small files, with a config that describes plain weights."""
    folder.mkdir(exist_ok=True)
    for name in source.filenames:
        if name.endswith(_COPIED) and name != SETTINGS_FILE and (path := source.file(name)):
            shutil.copyfile(path, folder / name)
    config = source.json("config.json") or {}
    parts = [config, *(value for value in config.values() if isinstance(value, dict))]
    removed = [part.pop(key, None) for part in parts for key in _QUANTIZATION_KEYS]
    if any(removed) or SETTINGS_FILE in source.filenames:
        message = "the config describes quantized weights, but random ones are written unquantized."
        send(Finding("quantization", message, "--quantize 4bit or 8bit packs them while they load", "note"))
    (folder / "config.json").write_text(json.dumps(config))
