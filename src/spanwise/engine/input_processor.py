"""Turns a request into a model's inputs: applies the chat template, decodes the pictures, and tokenizes."""

import hashlib
import itertools
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.processor import tokenizer_of
from spanwise.compat.families.family import Family, Turn
from spanwise.compat.processor_call import ProcessorCall
from spanwise.engine.chat_renderer import ChatRenderer
from spanwise.engine.images import decode_image
from spanwise.engine.output.detection import OutputFormat
from spanwise.engine.output.formats import ReasoningFormat
from spanwise.engine.prompt import Prompt, ReasoningState
from spanwise.engine.request import Ending, Message, Request
from spanwise.engine.templates import BUILT_IN, Template
from spanwise.findings import SpanwiseError, refusal, summary

_ALWAYS_ALLOWED = ("tools", "thinking", "enable_thinking", "reasoning_effort")  # clients send these to every model
_ENDINGS = {"open": {"add_generation_prompt": True}, "continue": {"continue_final_message": True}, "closed": {}}
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has
_QUICK_CHARACTERS = 2**16  # few enough to tokenize whole


class InputProcessor:
    def __init__(self, name: str, processor: Any, template: Template | None, family: Family | None = None) -> None:
        self.name, self.processor, self.template, self.family = name, processor, template, family
        self.tokenizer = tokenizer_of(processor)
        self._one_at_a_time = threading.Lock()  # a tokenizer's settings change with each call
        if family and template:
            raise refusal("usage", f"{name} builds its prompts with its own code, so --chat-template can't be used.")
        self._call = ProcessorCall.of(processor)
        self._special = _special_token_pattern(processor, family.placeholders if family else self._call.reserved)
        added = self.tokenizer.added_tokens_decoder
        self.special_tokens = {number: str(token) for number, token in added.items() if token.special}
        self._renderer = ChatRenderer(self._call, template)
        self.has_template = bool(family or self._renderer.source)
        self.takes_tools = not family and self._renderer.takes_tools
        self.output_format = OutputFormat() if family else self._renderer.output_format
        # A text prompt's inputs. With this, a template that doesn't work is reported before loading.
        self.example = self.encode([Message.of("user", "Hello")]).inputs if self.has_template else {}

    @classmethod
    def of(cls, checkpoint: Checkpoint, template: Template | None) -> "InputProcessor":
        return cls(checkpoint.name, checkpoint.require_processor(), template, checkpoint.family)

    def require_template(self) -> None:
        if not self.has_template:
            raise refusal(
                "chat-template",
                f"{self.name} has no chat template, so the form of its prompts is unknown.",
                f"name the one that it was trained with: --chat-template {'|'.join(BUILT_IN)}|FILE",
            )

    @property
    def takes_images(self) -> bool:
        return self.processor is not self.tokenizer or self.family is not None

    @property
    def stop(self) -> tuple[str, ...]:
        return self.template.stop if self.template else self.family.stop if self.family else ()

    def process(self, request: Request, served_context: int | None) -> Prompt:
        """Any thread may call this. Without `served_context`, a prompt may have any length."""
        with self._one_at_a_time:
            prompt = self._process(request, served_context)
        if prompt.image_digest:
            prompt.reload = lambda: self.process(request, served_context).inputs
        return prompt

    def _process(self, request: Request, served_context: int | None) -> Prompt:
        if isinstance(request.prompt, str):
            self._check_start_fits(request.prompt, served_context)
            prompt = self._encode_text(request.prompt, request)
        elif isinstance(request.prompt, list):
            prompt = self._from_ids(request.prompt)
        elif request.drops_old_turns and served_context:
            prompt = self._drop_old_turns(request.prompt, request, served_context)
        else:
            prompt = self.encode(request.prompt, request.template_arguments, served_context, request.ending)
        if served_context and prompt.length >= served_context:
            raise _too_long(f"{prompt.length:,}", served_context)
        if served_context and not prompt.length:
            raise refusal("usage", "the prompt is empty.")
        return prompt

    def _drop_old_turns(self, messages: Sequence[Message], request: Request, served_context: int) -> Prompt:
        """Encode a conversation without as many of its oldest turns as it takes to leave room for an answer."""
        system = [message for message in messages[:1] if message.role == "system"]
        turns = list(messages[len(system) :])
        starts = [0] + [index for index, message in enumerate(turns) if index and message.role == "user"]
        reserved = min(request.sampling.max_new_tokens or served_context, max(served_context // 4, 1))

        @lru_cache(maxsize=1)  # a prompt's pictures are large
        def without(dropped: int) -> Prompt:
            prompt = self.encode(system + turns[starts[dropped] :], request.template_arguments, ending=request.ending)
            return replace(prompt, dropped_turns=dropped)

        def fits(dropped: int) -> bool:
            return without(dropped).length + reserved <= served_context

        return without(0 if fits(0) else bisect_left(range(len(starts) - 1), True, key=fits))

    def _check_start_fits(self, text: str, served_context: int | None) -> None:
        """Tokenizing takes seconds a megabyte, and other requests wait for it. So a long text's start goes first."""
        if served_context and len(text) > (enough := max(_CHARACTERS_PER_TOKEN * served_context, _QUICK_CHARACTERS)):
            count = len(self.tokenizer.tokenize(_whole_characters(text[:enough])))
            if count > served_context:
                raise _too_long(f"over {count:,}", served_context)

    def _encode_text(self, text: str, request: Request) -> Prompt:
        text = _whole_characters(text) if request.parse_special else self._escape_special_tokens(text)
        encoded = self.tokenizer([text], add_special_tokens=request.add_special_tokens, return_tensors="pt")
        return Prompt({name: encoded[name] for name in ("input_ids", "attention_mask") if name in encoded})

    def _from_ids(self, tokens: list[int]) -> Prompt:
        size = len(self.tokenizer)
        if (unknown := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise refusal("token-range", f"there is no token {unknown}: the tokenizer's are 0 to {size - 1}.")
        ids = torch.tensor([tokens], dtype=torch.long, device="cpu")
        return Prompt({"input_ids": ids, "attention_mask": torch.ones_like(ids)})

    def encode(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any] | None = None,
        served_context: int | None = None,
        ending: Ending = "open",
    ) -> Prompt:
        """Encode a conversation. `arguments` are variables for the chat template, such as `tools`.

        With `served_context`, one that is far too long is refused early.
        """
        self.require_template()
        escape = self._escape_special_tokens
        messages = [replace(m, parts=tuple(map(escape, m.parts)), extras=escape(dict(m.extras))) for m in messages]
        for name in arguments or ():
            if name not in _ALWAYS_ALLOWED and (self.family or name in self._renderer.reserved_names()):
                raise refusal("usage", f"{name} can't be given to this model's chat template.")
        if self.family:
            if ending != "open" or (arguments or {}).get("tools"):
                raise refusal("usage", f"{self.name} builds its prompts with its own code, which takes only questions.")
            with _refusing_pictures(messages):
                return _by_family(self.family, messages)
        images = [decode_image(image) for message in messages for image in message.images]
        if images and not self.takes_images:
            raise refusal("image", f"{self.name} is a text model, and takes no images.")
        arguments = escape(dict(arguments or {}))
        text = self._renderer.render(messages, arguments | _ENDINGS[ending])
        self._check_start_fits(text, served_context)
        bos = self.tokenizer.bos_token
        if self.template and self.template.add_special_tokens:
            add_special_tokens = True
        else:  # a processor's template may leave the first token to the tokenizer; a tokenizer's never does
            add_special_tokens = self.takes_images and not (bos and text.startswith(bos))
        with _refusing_pictures(messages):
            inputs = self._call(text, images, add_special_tokens=add_special_tokens)
        if not self.takes_images:
            inputs.pop("token_type_ids", None)
        reasoning = _reasoning_state(
            text, messages[-1].text if ending == "continue" else "", self.output_format.reasoning
        )
        prompt = Prompt(inputs, image_digest=_digest_of(messages), text=text, reasoning=reasoning)
        with suppress(SpanwiseError):
            opening = text.removeprefix(self._renderer.render(messages, arguments))
            prompt.turn_end = 0 if opening == text else prompt.length - len(self.tokenizer.tokenize(opening))
        return prompt

    def _escape_special_tokens(self, text: Any) -> Any:
        """Put a zero-width space inside each special token that a user has typed, so that it is tokenized as text."""
        if isinstance(text, dict):
            return {
                self._escape_special_tokens(name): self._escape_special_tokens(value) for name, value in text.items()
            }
        if not isinstance(text, str):
            return list(map(self._escape_special_tokens, text)) if isinstance(text, list) else text
        return self._special.sub("\\g<0>\N{ZERO WIDTH SPACE}", _whole_characters(text))


def _whole_characters(text: str) -> str:
    """A terminal, or JSON, can deliver half a character."""
    return text.encode("utf-8", "replace").decode()


def _reasoning_state(prompt: str, begun_answer: str, markers: ReasoningFormat) -> ReasoningState:
    if begun_answer:
        return (
            "open"
            if begun_answer.lstrip().startswith(markers.opening) and markers.closing not in begun_answer
            else "over"
        )
    end = prompt.rstrip()
    is_over = end.endswith(markers.closing) and not markers.closes_any_turn
    return "open" if end.endswith(markers.opening) else "over" if is_over else "possible"


def _digest_of(messages: Sequence[Message]) -> bytes:
    return b"".join(hashlib.sha256(image).digest() for message in messages for image in message.images)


def _too_long(count: str, served_context: int) -> SpanwiseError:
    message = f"the prompt takes {count} tokens, and the context holds {served_context:,}."
    return refusal("context-overflow", message, "shorten it, or raise --context if the model allows")


@contextmanager
def _refusing_pictures(messages: Sequence[Message]) -> Iterator[None]:
    """A processor has worked on text at start-up, so what it raises now is about the pictures."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SpanwiseError) or not any(message.images for message in messages):
            raise
        raise refusal("image", f"the model's processor can't take these pictures. {summary(error)}") from error


def _by_family(family: Family, messages: list[Message]) -> Prompt:
    """Encode a conversation with a family's own code. If it takes only so many pictures, it gets the newest."""
    system = "\n\n".join(message.text for message in messages if message.role == "system")
    total = sum(len(message.images) for message in messages)
    dropped, numbers = max(total - (family.max_images or total), 0), itertools.count()
    turns: list[Turn] = []
    for message in messages:
        kept = [part for part in message.parts if isinstance(part, str) or next(numbers) >= dropped]
        parts = tuple(part if isinstance(part, str) else decode_image(part) for part in kept)
        if message.role == ("user", "assistant")[len(turns) % 2]:
            turns.append(Turn(parts))
        elif message.role != "system" and turns:  # two in a row from one side
            turns[-1] = Turn(turns[-1].parts + parts)
    if len(turns) % 2 == 0:
        raise refusal("chat-template", "the last message must be the user's.")
    return Prompt(family.encode(system or None, turns), dropped_images=dropped, image_digest=_digest_of(messages))


def _special_token_pattern(processor: Any, placeholders: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the first character of any special token or image placeholder."""
    tokenizer = tokenizer_of(processor)
    tokens = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special} | {*placeholders}
    tokens |= {str(getattr(processor, name, None) or "") for name in ("image_token", "video_token")}
    spellings = sorted(re.escape(token) for token in {*tokens, *tokenizer.all_special_tokens} if len(token.strip()) > 1)
    return re.compile(f"(?={'|'.join(spellings) or '(?!)'}).", re.DOTALL)
