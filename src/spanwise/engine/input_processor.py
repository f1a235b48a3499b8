"""Turns a request into a model's inputs: applies the chat template, decodes the pictures, and tokenizes."""

import hashlib
import inspect
import itertools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.processor import tokenizer_of
from spanwise.compat.families.family import Family, Turn
from spanwise.engine.images import decode_image
from spanwise.engine.prompt import Prompt
from spanwise.engine.request import Message, Request
from spanwise.engine.templates import BUILT_IN, Template
from spanwise.findings import SpanwiseError, refusal, summary

_ALWAYS_ALLOWED = ("tools", "thinking", "enable_thinking")  # some clients send these to every model
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has
_QUICK_CHARACTERS = 2**16  # few enough to tokenize whole


class InputProcessor:
    def __init__(self, name: str, processor: Any, template: Template | None, family: Family | None = None) -> None:
        self.name, self.processor, self.template, self.family = name, processor, template, family
        self.tokenizer = tokenizer_of(processor)
        self._one_at_a_time = threading.Lock()  # a tokenizer's settings change with each call
        if family and template:
            raise refusal("usage", f"{name} builds its prompts with its own code, so --chat-template can't be used.")
        self._special = _special_token_pattern(processor, family.placeholders if family else ())
        own = getattr(processor, "chat_template", None) or self.tokenizer.chat_template
        self.has_template = bool(family or template or own)
        self.takes_tools = not family and "tools" in str(template.jinja if template else own)
        # A text prompt's inputs. With this, a template that doesn't work is reported before loading.
        self.example = self.encode([Message.of("user", "Hello")]).inputs if self.has_template else {}

    @classmethod
    def of(cls, checkpoint: Checkpoint, template: Template | None) -> "InputProcessor":
        if checkpoint.processor is None:
            fix = "copy the tokenizer's files into the model's folder, or name one: --tokenizer PATH"
            raise refusal("model-missing", f"{checkpoint.name} has no tokenizer.", fix)
        return cls(checkpoint.name, checkpoint.processor, template, checkpoint.family)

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

    def process(self, request: Request, served_context: int) -> Prompt:
        """Any thread may call this."""
        with self._one_at_a_time:
            prompt = self._process(request, served_context)
        if prompt.image_digest:
            prompt.reload = lambda: self.process(request, served_context).inputs
        return prompt

    def _process(self, request: Request, served_context: int) -> Prompt:
        if isinstance(request.prompt, str):
            self._check_start_fits(request.prompt, served_context)
            prompt = self._encode_text(request.prompt)
        elif request.drops_old_turns:
            prompt = self._drop_old_turns(
                request.prompt, served_context, request.sampling.max_new_tokens or served_context
            )
        else:
            prompt = self.encode(request.prompt, request.template_arguments, served_context)
        if prompt.length >= served_context:
            raise _too_long(f"{prompt.length:,}", served_context)
        if not prompt.length:
            raise refusal("usage", "the prompt is empty.")
        return prompt

    def _drop_old_turns(self, messages: Sequence[Message], served_context: int, max_new_tokens: int) -> Prompt:
        """Encode a conversation without as many of its oldest turns as it takes to leave room for an answer."""
        system = [message for message in messages[:1] if message.role == "system"]
        turns = list(messages[len(system) :])
        starts = [0] + [index for index, message in enumerate(turns) if index and message.role == "user"]
        reserved = min(max_new_tokens, max(served_context // 4, 1))
        for dropped, start in enumerate(starts):
            prompt = replace(self.encode(system + turns[start:]), dropped_turns=dropped)
            if prompt.length + reserved <= served_context:
                break
        return prompt

    def _check_start_fits(self, text: str, served_context: int | None) -> None:
        """Tokenizing takes seconds a megabyte, and other requests wait for it. So a long text's start goes first."""
        if served_context and len(text) > (enough := max(_CHARACTERS_PER_TOKEN * served_context, _QUICK_CHARACTERS)):
            start = text[:enough].encode("utf-8", "replace").decode()
            if (count := len(self.tokenizer.tokenize(start))) > served_context:
                raise _too_long(f"over {count:,}", served_context)

    def _encode_text(self, text: str) -> Prompt:
        encoded = self.tokenizer([self._escape_special_tokens(text)], return_tensors="pt")
        return Prompt({name: encoded[name] for name in ("input_ids", "attention_mask") if name in encoded})

    def encode(
        self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None, served_context: int | None = None
    ) -> Prompt:
        """Encode a conversation. `arguments` are variables for the chat template, such as `tools`.

        With `served_context`, one that is far too long is refused early.
        """
        self.require_template()
        escape = self._escape_special_tokens
        messages = [replace(m, parts=tuple(map(escape, m.parts)), extras=escape(dict(m.extras))) for m in messages]
        for name in arguments or ():
            if name not in _ALWAYS_ALLOWED and (self.family or name in self._reserved_names()):
                raise refusal("usage", f"{name} can't be given to this model's chat template.")
        if self.family:
            with _refusing_pictures(messages):
                return _by_family(self.family, messages)
        images = [decode_image(image) for message in messages for image in message.images]
        if images and not self.takes_images:
            raise refusal("image", f"{self.name} is a text model, and takes no images.")
        arguments = escape(dict(arguments or {}))
        text = self._render(messages, arguments)
        self._check_start_fits(text, served_context)
        bos = self.tokenizer.bos_token
        if self.template and self.template.add_special_tokens:
            add_special_tokens = True
        else:  # a processor's template may leave the first token to the tokenizer; a tokenizer's never does
            add_special_tokens = self.takes_images and not (bos and text.startswith(bos))
        content = {"images": [images]} if images else {}
        with _refusing_pictures(messages):
            inputs = self.processor(text=[text], **content, add_special_tokens=add_special_tokens, return_tensors="pt")
        if not self.takes_images:
            inputs.pop("token_type_ids", None)
        prompt = Prompt(dict(inputs), image_digest=_digest_of(messages))
        with suppress(SpanwiseError):
            opening = text.removeprefix(self._render(messages, {**arguments, "add_generation_prompt": False}))
            prompt.turn_end = 0 if opening == text else prompt.length - len(self.tokenizer.tokenize(opening))
        return prompt

    def _reserved_names(self) -> set[str]:
        """The arguments that a request may not set, because they would replace the template or change how it is
        applied.
        """
        owners = (self.processor, self.tokenizer)
        own = {name for owner in owners for name in inspect.signature(owner.apply_chat_template).parameters}
        return own - {"documents"} | {"self", "messages", "conversations", "tokenize", "return_dict"}

    def _escape_special_tokens(self, text: Any) -> Any:
        """Put a zero-width space inside each special token that a user has typed, so that it is tokenized as text."""
        if isinstance(text, dict):
            return {
                self._escape_special_tokens(name): self._escape_special_tokens(value) for name, value in text.items()
            }
        if not isinstance(text, str):
            return list(map(self._escape_special_tokens, text)) if isinstance(text, list) else text
        text = text.encode("utf-8", "replace").decode()  # a terminal can deliver half a character
        return self._special.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)

    def _render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        try:
            text = self._apply_template(messages, arguments)
            if messages[0].role != "system" or messages[0].text.strip() in text or len(messages) == 1:
                return text
        except Exception as error:  # a template is a program, and can raise anything
            if messages[0].role != "system" or len(messages) == 1:
                raise refusal("chat-template", f"the chat template failed. {summary(error)}") from error
        # The template refuses or ignores the system role, so the first question carries that text.
        system, first, *rest = messages
        return self._render([_with_preamble(first, system.text), *rest], arguments)

    def _apply_template(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        in_parts = self.template is None and self.takes_images and bool(self.processor.chat_template)
        chat = [{"role": m.role, "content": self._content(m, in_parts), **m.extras} for m in messages]
        return (self.processor if in_parts else self.tokenizer).apply_chat_template(
            chat,
            chat_template=self.template.jinja if self.template else None,
            tokenize=False,
            **{"add_generation_prompt": True} | arguments,
        )

    def _content(self, message: Message, in_parts: bool) -> Any:
        """A message's content as the template takes it: a list of parts, or text with placeholders for pictures."""
        if not in_parts:
            placeholder = str(getattr(self.processor, "image_token", "<image>"))
            return "\n".join(part if isinstance(part, str) else placeholder for part in message.parts)
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts
        ]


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


def _with_preamble(message: Message, preamble: str) -> Message:
    """The message with `preamble` before its first text."""
    parts = list(message.parts)
    first = next(index for index, part in enumerate(parts) if isinstance(part, str))
    parts[first] = f"{preamble}\n\n{parts[first]!s}"
    return replace(message, parts=tuple(parts))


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
