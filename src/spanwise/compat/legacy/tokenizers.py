"""Makes a model's tokenizer encode, pad and decode as it did under the transformers that it was written for."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizer

from spanwise.compat.legacy.classes import around, parameters_of, source_mentions
from spanwise.utils.override import Override
from spanwise.utils.scoped import patched
from spanwise.utils.versions import TRANSFORMERS_5


def adapt_tokenizer(cls: Any) -> None:
    if "_pad" in vars(cls) and not {"padding_side", "kwargs"} & parameters_of(cls._pad).keys():
        around(cls, "_pad")(_pad)
    if "__init__" in vars(cls) and issubclass(cls, PreTrainedTokenizer):
        around(cls, "__init__")(_construct)
    if not TRANSFORMERS_5 or cls is _Decoding or source_mentions(cls, "Backend"):  # as 5 calls its base classes
        return
    around(cls, "save_pretrained")(_save_ends)
    if "decode" in vars(cls) and "batch_decode" not in vars(cls):
        cls.batch_decode = lambda self, sequences, *args, **options: [
            self.decode(each, *args, **options) for each in sequences
        ]
    if PreTrainedTokenizer in cls.__bases__:
        cls.__bases__ = tuple(_Decoding if base is PreTrainedTokenizer else base for base in cls.__bases__)


def _save_ends(save: Callable[..., Any], tokenizer: Any, *args: Any, **options: Any) -> Any:
    """transformers 5 leaves these settings out, so the constructor's defaults would come back."""
    files = save(*args, **options)
    named = parameters_of(type(tokenizer).__init__).keys() & {"add_bos_token", "add_eos_token"}
    ends = {name: getattr(tokenizer, name) for name in sorted(named) if hasattr(tokenizer, name)}
    for path in (Path(each) for each in files or () if ends and str(each).endswith("tokenizer_config.json")):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | ends, indent=2) + "\n")
    return files


def _pad(pad: Callable[..., Any], tokenizer: Any, *args: Any, padding_side: str | None = None, **options: Any) -> Any:
    with patched(tokenizer, padding_side=padding_side or tokenizer.padding_side):
        return pad(*args, **options)


def _construct(construct: Callable[..., None], tokenizer: Any, *args: Any, **kwargs: Any) -> None:
    """Up to 4.33 a tokenizer read its vocabulary after its base class's constructor, which now adds tokens to it."""
    add_tokens, postponed = tokenizer._add_tokens, []

    def add_when_possible(*args: Any, **kwargs: Any) -> int:
        try:
            tokenizer.get_vocab()
        except (AttributeError, TypeError):
            postponed.append(lambda: add_tokens(*args, **kwargs))
            return 0
        return add_tokens(*args, **kwargs)

    with Override(tokenizer, "_add_tokens", add_when_possible):
        construct(*args, **kwargs)
    for add in postponed:
        add()


class _Decoding(PreTrainedTokenizer):
    """Keeps added tokens from `convert_tokens_to_string`, which knows only the tokenizer's own vocabulary."""

    def _decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        spaces_between_special_tokens: bool = True,
        **_: Any,
    ) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        added = self._added_tokens_encoder.keys() - set(self.all_special_tokens)
        added |= {token for token in self.extra_special_tokens if self.convert_tokens_to_ids(token) >= self.vocab_size}
        parts: list[str] = []
        for are_added, run in itertools.groupby(
            self.convert_ids_to_tokens(ids, skip_special_tokens), added.__contains__
        ):
            tokens = list(run)
            parts += tokens if are_added else [self.convert_tokens_to_string(tokens)]
        text = (" " if spaces_between_special_tokens else "").join(filter(None, parts))
        cleans = (
            self.clean_up_tokenization_spaces if clean_up_tokenization_spaces is None else clean_up_tokenization_spaces
        )
        return self.clean_up_tokenization(text) if cleans else text
