"""Joins a GGUF model with its projector file (`mmproj`), which holds the vision tower, into one that takes pictures."""

from dataclasses import replace
from functools import partial
from typing import Any

from spanwise.checkpoint.gguf.family import Fields, Keys
from spanwise.checkpoint.gguf.header import read_header
from spanwise.checkpoint.gguf.model import MISFITS, GgufModel, Projector
from spanwise.checkpoint.gguf.towers import TOWERS, Tower
from spanwise.checkpoint.gguf.vocabulary import Vocabulary
from spanwise.checkpoint.gguf.weight import Weight
from spanwise.checkpoint.source import Source
from spanwise.findings import Finding, SpanwiseError, listing, refusal, summary
from spanwise.utils.versions import TRANSFORMERS_5

_FIX = "name the projector that was released with the model, or leave it out: --mmproj FILE, --mmproj none"
_SOUND = ("a.", "mm.a.", "clip.audio.", "clip.has_audio_encoder")  # Spanwise takes none, so its encoder is left out


def with_projector(model: GgufModel, source: Source, filename: str, is_named: bool) -> GgufModel:
    """A projector that doesn't fit is refused if the user has named it. If it was only found, it is left out."""
    try:
        return _joined(model, source, filename)
    except SpanwiseError as error:
        if is_named:
            raise
        message = f"{model.name} takes no pictures: {error.findings[0].message}"
        return replace(model, findings=(*model.findings, Finding("image", message, error.findings[0].fix, "warning")))


def _joined(model: GgufModel, source: Source, filename: str) -> GgufModel:
    keys = Keys(source, read_header(source, filename), "clip")
    try:
        tower, vocabulary = _tower(keys, model), Vocabulary(model.header.metadata, model.name)
        fields = tower.family.config(keys) | _token_ids(tower, vocabulary, model)
        text = model.fields | tower.text_config(Keys(source, model.header, model.header.architecture), model.fields)
        pictures = _picture_settings(keys)
        stored = {name: each for name, each in keys.header.tensors.items() if not name.startswith(_SOUND)}
        weights = {name: Weight.stored(source, each) for name, each in stored.items()}
        for step in tower.family.steps:
            step(weights, fields)
    except MISFITS as error:
        message = f"the keys and tensors of {filename} don't make a vision tower. {summary(error)}"
        raise refusal("checkpoint-damaged", message, _FIX) from error
    names = {name: tower.family.original_name(name) for name in weights}
    unread = [*(key for key in keys.unread() if not key.startswith(_SOUND)), *(n for n in names if not names[n])]
    if unread:
        raise refusal("unread", f"{filename} has keys or tensors that aren't read: {listing(unread, 6)}.", _FIX)
    kind = tower.model_types[model.header.architecture]
    fields |= {"model_type": kind, "text_config": text | {"model_type": f"{kind}_text"}}
    return replace(
        model,
        fields=fields | {"tie_word_embeddings": text["tie_word_embeddings"]},
        weights={_beside_tower(name): weight for name, weight in model.weights.items()}
        | {str(original): weights[name] for name, original in names.items()},
        stored_names={_beside_tower(name): stored for name, stored in model.stored_names.items()}
        | {str(original): name for name, original in names.items()},
        projector=Projector(source, keys.header.files, partial(_processor, tower, fields, pictures)),
    )


def _tower(keys: Keys, model: GgufModel) -> Tower:
    name, architecture = keys.header.files[0], model.header.architecture
    kind = keys.take("vision.projector_type", None) or keys.take("projector_type", None)
    if not TRANSFORMERS_5:
        raise refusal("version-mismatch", f"{name} needs transformers 5.", "pip install --upgrade transformers")
    if not keys.take("has_vision_encoder", False):
        raise refusal("model-unsupported", f"{name} has no vision tower.", _FIX)
    if str(kind) not in TOWERS:
        raise refusal("model-unsupported", f"{name} is a projector of the kind {kind!r}, which isn't read.", _FIX)
    tower, width = TOWERS[kind], model.fields.get("hidden_size")
    if architecture not in tower.model_types:
        raise refusal("usage", f"{name} is a {kind} projector, and the model is a {architecture}.", _FIX)
    if (outputs := keys.take("vision.projection_dim", None)) != width:
        raise refusal("usage", f"{name} is for a model of width {outputs}, and this one has {width}.", _FIX)
    deep_layers = model.header.metadata.get(f"{architecture}.n_deepstack_layers", 0)
    if sum(keys.peek("vision.is_deepstack_layers", ())) != deep_layers:
        raise refusal("usage", f"{name} doesn't feed the {deep_layers} layers that the model expects.", _FIX)
    return tower


def _token_ids(tower: Tower, vocabulary: Vocabulary, model: GgufModel) -> Fields:
    """Gemma 3's vocabulary may end just before its token for pictures, which has no embedding."""
    ids = {f"{role}_id": vocabulary.ids.get(token) for role, token in tower.tokens.items()}
    if [role for role, number in ids.items() if number is None] == ["image_token_id"]:
        ids["image_token_id"] = len(vocabulary.tokens)
    if absent := [token for role, token in tower.tokens.items() if ids[f"{role}_id"] is None]:
        raise refusal("token-range", f"the vocabulary of {model.name} lacks {listing(absent)}.", _FIX)
    return ids


def _picture_settings(keys: Keys) -> Fields:
    limits = {name: keys.take(f"vision.image_{name}", None) for name in ("min_pixels", "max_pixels")}
    colours = {name: [float(each) for each in keys.take(f"vision.{name}")] for name in ("image_mean", "image_std")}
    if {len(each) for each in colours.values()} != {3} or min(colours["image_std"]) <= 0:
        raise ValueError(f"it normalizes pictures by {colours}")
    return colours | {name: int(limit) for name, limit in limits.items() if limit}


def _beside_tower(name: str) -> str:
    return f"model.language_model.{name.removeprefix('model.')}" if name.startswith("model.") else name


def _processor(tower: Tower, fields: Fields, pictures: Fields, tokenizer: Any) -> Any:
    tokenizer.add_tokens(list(tower.tokens.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(dict(tower.tokens))
    return tower.processor(fields, pictures, tokenizer=tokenizer, chat_template=tokenizer.chat_template)
