"""Reads what sentence-transformers does around a model: its modules, prompts and longest input.

In this package, `NotImplementedError` says what a model does that Spanwise doesn't. `read_pooling` makes it a finding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import PurePosixPath
from typing import Any

from spanwise.checkpoint.pooling.head import HEAD_MODULES, HeadModule, Settings, activation_named
from spanwise.checkpoint.pooling.modes import Pooling
from spanwise.checkpoint.source import Source
from spanwise.config import LoadOptions
from spanwise.findings import listing, refusal, summary
from spanwise.utils.tasks import MODULES_FILE, SETTINGS_FILE, pooling_task

_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_KINDS = ("Transformer", "Pooling", *HEAD_MODULES)
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
# The Transformer module's settings that are read, or that change no result. Any other must be empty.
_KNOWN_SETTINGS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    "unpad_inputs",
}
_TEMPLATED = "puts its inputs through a chat template"


@dataclass(frozen=True)
class PoolingConfig:
    pooling: Pooling | None  # None for a classifier, whose logit is the result
    head: tuple[HeadModule, ...]
    width: int | None  # of what the head gives, and None for a classifier
    activation: str | None  # of a reranker's score
    max_length: int | None  # None if it is the tokenizer's
    lower_case: bool
    prompts: Mapping[str, str]
    default_prompt: str
    dimensions: int | None  # to which every embedding is cut


def read_pooling(source: Source, options: LoadOptions) -> PoolingConfig:
    task, found = options.task, pooling_task(source.json)
    if found != task and (filename := options.from_pretrained.get("gguf_file")):
        message = f"{filename} is a GGUF file, which Spanwise runs only to write text, so it can't {task}."
        raise refusal("model-unsupported", message, "use the model's safetensors release")
    if found != task:
        wanted = MODULES_FILE if task == "embed" else "a head that gives a pair of texts one score"
        problem = f"is saved for the task {found}" if found else f"lacks {wanted}"
        raise refusal("model-unsupported", f"{source.name} {problem}, so it can't {task}.", "leave --task out")
    if options.asks_to_speculate:
        message = f"{source.name} writes no text, so there is nothing to guess ahead."
        raise refusal("speculation", message, "leave --speculate out")
    try:
        return _read(source, is_reranker=task == "rerank")
    except NotImplementedError as error:
        fix = "run it with sentence-transformers, or choose another model"
        raise refusal("model-unsupported", f"{source.name} {error}, which Spanwise doesn't run.", fix) from error
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        message = f"can't follow the sentence-transformers files of {source.name}. {summary(error)}"
        raise refusal("checkpoint-damaged", message, "copy them again from where the weights came from") from error


def pooling_files(source: Source) -> list[str]:
    """The files that a sentence-transformers model may have beside transformers' own."""
    folders = [folder for _, folder in _modules(source) if folder]
    names = ("config.json", "model.safetensors", "pytorch_model.bin")
    return [MODULES_FILE, SETTINGS_FILE, *_TRANSFORMER_FILES, *(f"{each}/{name}" for each in folders for name in names)]


def _read(source: Source, is_reranker: bool) -> PoolingConfig:
    modules = _modules(source)
    settings = (source.json(SETTINGS_FILE) or {}) if modules else {}
    if settings.get("model_type", "SentenceTransformer") not in ("SentenceTransformer", "CrossEncoder"):
        raise NotImplementedError(f"is a {settings['model_type']}")
    transformer = next(filter(None, map(source.json, _TRANSFORMER_FILES)), {}) if modules else _bare_classifier(source)
    pooling, head = _after_transformer(source, modules[1:], _output_of(transformer) == "logits", is_reranker)
    prompts = {} if is_reranker else {"query": "", "document": ""}
    prompts |= {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    default = settings.get("default_prompt_name")
    return PoolingConfig(
        pooling,
        head,
        width=reduce(lambda width, module: module.width_after(width), head, pooling.width) if pooling else None,
        activation=_activation(settings, source.json("config.json") or {}) if is_reranker else None,
        max_length=_count(transformer, "max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        dimensions=_count(settings, "truncate_dim"),
    )


def _modules(source: Source) -> list[tuple[str, str]]:
    """The kind and the subfolder of each. The classes have moved between releases, but kept their names."""
    modules = []
    for entry in source.json(MODULES_FILE, list) or ():
        kind, path = entry["type"].rpartition(".")[2], PurePosixPath(entry["path"])
        if not entry["type"].startswith("sentence_transformers.") or kind not in _KINDS:
            raise NotImplementedError(f"has the module {entry['type']}")
        if len(path.parts) > 1 or path.is_absolute() or path.name == ".." or "\\" in path.name:
            raise ValueError(f"the module's path {entry['path']!r} isn't the name of a subfolder")
        modules.append((kind, path.name))
    if modules and modules[0] != ("Transformer", ""):
        message = f"the first module of {source.name} isn't a Transformer whose files are at the top of the folder."
        raise refusal("model-unsupported", message, "load it and save it again with a current sentence-transformers")
    return modules


def _bare_classifier(source: Source) -> Settings:
    """The Transformer module's settings that sentence-transformers assumes for a cross-encoder with no modules."""
    if source.file("chat_template.jinja") or (source.json("tokenizer_config.json") or {}).get("chat_template"):
        raise NotImplementedError(_TEMPLATED)
    return {"transformer_task": "sequence-classification"}


def _output_of(transformer: Settings) -> str:
    """The name of the model's output that the Transformer module passes on."""
    if unread := [name for name, value in transformer.items() if value and name not in _KNOWN_SETTINGS]:
        raise NotImplementedError(f"sets {listing(unread)} for its Transformer module")
    task = transformer.get("transformer_task", "feature-extraction")
    if task not in _OUTPUTS:
        raise NotImplementedError(f"has the transformer_task {task}")
    plain = {"method": "forward", "method_output_name": _OUTPUTS[task]}
    modalities = transformer.get("modality_config", {"text": plain})
    if "message" in modalities:
        raise NotImplementedError(_TEMPLATED)
    if modalities.get("text") != plain:
        raise NotImplementedError(f"reads text with {modalities.get('text')}")
    return _OUTPUTS[task]


def _after_transformer(
    source: Source, modules: list[tuple[str, str]], is_classifier: bool, is_reranker: bool
) -> tuple[Pooling | None, tuple[HeadModule, ...]]:
    kinds = [kind for kind, _ in modules]
    if is_classifier and is_reranker and not modules:
        return None, ()
    if is_classifier or kinds[:1] != ["Pooling"] or not set(kinds[1:]) <= HEAD_MODULES.keys():
        raise NotImplementedError(f"has the modules {', '.join(['Transformer', *kinds])}")
    (_, first), *rest = modules
    head = (
        _head_module(kind, source.within(path), may_score=is_reranker and number == len(rest))
        for number, (kind, path) in enumerate(rest, 1)
    )
    return _pooling(source.within(first)), tuple(head)


def _pooling(folder: Source) -> Pooling:
    if (settings := folder.json("config.json")) is None:
        raise refusal("checkpoint-damaged", f"{folder.name} has no config.json.", "copy the model with its subfolders")
    return Pooling.of(settings)


def _head_module(kind: str, folder: Source, may_score: bool) -> HeadModule:
    """Each module must work on the embedding, and only a reranker's last may call its result the scores."""
    module = HeadModule(kind, folder.json("config.json") or {}, folder)
    taken, given = (module.settings.get(f"module_{end}_name") for end in ("input", "output"))
    if other := {taken, None if may_score and given == "scores" else given} - {None, "sentence_embedding"}:
        raise NotImplementedError(f"applies {kind} to {listing(map(str, other))}")
    module.check()
    return module


def _activation(settings: Settings, model: Settings) -> str:
    """Three generations of sentence-transformers have each kept it in another place."""
    path = (
        settings.get("activation_fn")
        or model.get("sentence_transformers", {}).get("activation_fn")
        or model.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    activation_named(path)
    return path


def _count(settings: Settings, name: str) -> Any:
    value = settings.get(name)
    if value is not None and not (isinstance(value, int) and value > 0):
        raise ValueError(f"{name} is {value!r}")
    return value
