"""Turns a request into a model's inputs: applies the chat template, decodes the pictures, and tokenizes."""

import copy
import hashlib
import itertools
import threading
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, TypeVar

import torch
from PIL import Image as Images
from PIL.Image import Image

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.processor import tokenizer_of
from spanwise.compat.families.family import Family, Turn
from spanwise.compat.processor_call import ProcessorCall
from spanwise.engine.config import Template
from spanwise.engine.request import Ending, Message, Request
from spanwise.findings import Finding, SpanwiseError, raise_errors, refusal, summary
from spanwise.frontend.chat_renderer import ChatRenderer, Rendered
from spanwise.frontend.images import decode_image, padded
from spanwise.frontend.literal_text import LiteralText, whole_characters
from spanwise.frontend.output.formats import OutputFormat, ReasoningFormat
from spanwise.frontend.prompt import Picture, Prompt, ReasoningState, locate_pictures
from spanwise.frontend.templates import BUILT_IN

_ALWAYS_ALLOWED = ("tools", "thinking", "enable_thinking", "reasoning_effort")  # clients send these to every model
_ENDINGS = {"open": {"add_generation_prompt": True}, "continue": {"continue_final_message": True}, "closed": {}}
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has
_QUICK_CHARACTERS = 2**16  # few enough to tokenize whole
_REMEMBERED_PICTURES = 1024
_TRIAL_SIDES = 112, 64  # of the pictures in the start-up trial. They are square, which takes the fewest tiles

Result = TypeVar("Result")


class InputProcessor:
    def __init__(self, name: str, processor: Any, template: Template | None, family: Family | None = None) -> None:
        self.name, self.processor, self.template, self.family = name, processor, template, family
        self.tokenizer = tokenizer_of(processor)
        self.placeholder: int | None = None  # the token for a part of a picture, if pictures are prefilled apart
        self._counts: dict[bytes, int] = {}  # of those, by a picture's digest
        self._one_at_a_time = threading.Lock()  # a tokenizer's settings change with each call
        if family and template:
            raise refusal("usage", f"{name} builds its prompts with its own code, so --chat-template can't be used.")
        self._call = ProcessorCall.of(processor)
        self._literal = LiteralText(processor, family.placeholders if family else self._call.reserved)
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
        if checkpoint.family and checkpoint.tuned_template:
            why = f"{checkpoint.name} builds its prompts with its own code"
            raise_errors([checkpoint.options.unread(f"{why}, so its adapter's or tokenizer's template can't be used.")])
        return cls(checkpoint.name, checkpoint.require_processor(), template, checkpoint.family)

    def for_another_thread(self) -> "InputProcessor":
        """One with a tokenizer of its own, which needn't wait for this one. Where none can be copied, this one."""
        if self.tokenizer.is_fast and not self.family:
            with suppress(Exception):  # a model's own processor may hold anything
                other = InputProcessor(self.name, copy.deepcopy(self.processor), self.template)
                other.placeholder = self.placeholder
                return other
        return self

    def trial_prompt(self, placeholder: int, count: int) -> Prompt:
        """A short prompt with up to `count` small pictures, and text before, between and after them."""
        noise = torch.Generator().manual_seed(0)
        pixels = (torch.randint(256, (side, side, 3), generator=noise).byte() for side in _TRIAL_SIDES[:count])
        images = [Images.fromarray(each.numpy()) for each in pixels]
        splits = getattr(self.processor.image_processor, "do_image_splitting", False)  # it would enlarge them first
        call = partial(self._call, do_image_splitting=False) if splits else partial(self._call)
        text = self._call.sample_text(1)
        inputs, alone = call(f"Look. {text}" * len(images), images), [call(text, [image]) for image in images]
        counts = [int((each["input_ids"] == placeholder).sum()) for each in alone]
        located = zip(locate_pictures(inputs["input_ids"][0], placeholder, counts), alone, strict=False)
        return Prompt(inputs, pictures=tuple(Picture(*span, b"", each.copy) for span, each in located))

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
        prompt.cache_salt = request.cache_salt
        is_special = torch.isin(prompt.inputs["input_ids"][0], torch.tensor([*self.special_tokens], dtype=torch.long))
        prompt.boundaries = ((is_special[1:] & ~is_special[:-1]).nonzero()[:, 0] + 1).tolist()
        if prompt.image_digest:
            prompt.reload = lambda: self.process(request, served_context).inputs
        return prompt

    def _process(self, request: Request, served_context: int | None) -> Prompt:
        if isinstance(request.prompt, str):
            prompt = self._encode_text(request.prompt, request, served_context)
        elif isinstance(request.prompt, list):
            prompt = self._from_ids(request.prompt)
        elif request.drops_old_turns and served_context:
            prompt = self._drop_old_turns(request.prompt, request, served_context)
        else:
            prompt = self.encode(request.prompt, request.template_arguments, served_context, request.ending)
        if prompt.dropped_images and not request.drops_old_turns:
            fix = 'send only one, or set truncation to "auto", which leaves the older ones out'
            raise refusal("image", f"{self.name} takes one picture in a conversation.", fix)
        if served_context and prompt.length >= served_context:
            raise _TooLong(f"{prompt.length:,}", served_context)
        if served_context and not prompt.length:
            raise refusal("usage", "the prompt is empty.")
        return prompt

    def _drop_old_turns(self, messages: Sequence[Message], request: Request, served_context: int) -> Prompt:
        """Encode a conversation without as many of its oldest turns as it takes to leave room for an answer."""
        system = [*itertools.takewhile(lambda message: message.role == "system", messages)]
        turns = list(messages[len(system) :])
        starts = [0] + [index for index, message in enumerate(turns) if index and message.role == "user"]
        reserved = min(request.sampling.max_new_tokens or served_context, max(served_context // 4, 1))
        room, arguments, last = served_context - reserved, request.template_arguments, len(starts) - 1
        count = cache(partial(self._count_tokens, most=room))

        def kept(dropped: int) -> list[Message]:
            return system + turns[starts[dropped] :]

        @lru_cache(maxsize=2)  # a prompt's pictures are large
        def without(dropped: int) -> Prompt:
            prompt = self.encode(kept(dropped), arguments, served_context, request.ending)
            return replace(prompt, dropped_turns=dropped)

        def fits(dropped: int) -> bool:
            try:
                return without(dropped).length <= room
            except _TooLong:
                return False

        def seems_to_fit(dropped: int) -> bool:
            """The text between two special tokens is tokenized only once, however often this is asked."""
            escaped = self._escaped(kept(dropped))
            text = self._render(escaped, self._literal.escape(dict(arguments)), request.ending).text
            return all(total <= room for total in itertools.accumulate(map(count, self._literal.pieces(text))))

        if not last or fits(0):
            return without(0)
        guess = bisect_left(range(last), True, lo=1, key=seems_to_fit)
        return without(_first_true(fits, guess, 0, last))

    def _count_tokens(self, text: str, most: int) -> int:
        """A text's tokens, or any number above `most` if it has more."""
        return self._tokens_of_long_start(text, most) or len(self.tokenizer.tokenize(text))

    def _tokens_of_long_start(self, text: str, most: int) -> int | None:
        """The tokens of a start of the text, if that alone has more than `most`.

        Tokenizing takes seconds a megabyte, and other large requests wait for it. So ever longer starts go first.
        """
        size = max(_CHARACTERS_PER_TOKEN * most, _QUICK_CHARACTERS)
        while size < len(text):
            if (count := len(self.tokenizer.tokenize(text[:size]))) > most:
                return count
            size *= 2
        return None

    def _check_start_fits(self, text: str, served_context: int | None) -> None:
        if served_context and (count := self._tokens_of_long_start(text, served_context)):
            raise _TooLong(f"over {count:,}", served_context)

    def _encode_text(self, text: str, request: Request, served_context: int | None) -> Prompt:
        text = whole_characters(text) if request.parse_special else self._literal.escape(text)
        self._check_start_fits(text, served_context)
        add_special_tokens = request.add_special_tokens and not self._has_own_opening(text)
        encoded = self.tokenizer([text], add_special_tokens=add_special_tokens, return_tensors="pt")
        return Prompt({name: encoded[name] for name in ("input_ids", "attention_mask") if name in encoded})

    def _has_own_opening(self, text: str) -> bool:
        """Whether it begins with the special tokens that the tokenizer would put before it, such as BOS."""
        return bool(self._opening) and text.startswith(self._opening)

    @cached_property
    def _opening(self) -> str:
        plain = self.tokenizer.encode("a", add_special_tokens=False)
        added = itertools.takewhile(lambda token: token not in plain, self.tokenizer.encode("a"))
        return "".join(map(str, self.tokenizer.convert_ids_to_tokens([*added])))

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
        for name in arguments or ():
            if name not in _ALWAYS_ALLOWED and (self.family or name in self._renderer.reserved_names):
                raise refusal("usage", f"{name} can't be given to this model's chat template.")
        if not self.takes_images and any(message.images for message in messages):
            raise refusal("image", f"{self.name} is a text model, and takes no images.")
        messages, arguments = self._escaped(messages), self._literal.escape(dict(arguments or {}))
        rendered = self._render(messages, arguments, ending)
        text = rendered.text
        self._check_start_fits(text, served_context)
        if self.family:
            if ending != "open" or arguments.get("tools"):
                raise refusal("usage", f"{self.name} builds its prompts with its own code, which takes only questions.")
            return _with_pictures(partial(_by_family, self.family, messages), messages)
        bos = self.tokenizer.bos_token
        if self.template and self.template.add_special_tokens:
            add_special_tokens = True
        else:  # a processor's template may leave the first token to the tokenizer; a tokenizer's never does
            add_special_tokens = self.takes_images and not (bos and text.startswith(bos))
        inputs = _with_pictures(partial(self._call, text, add_special_tokens=add_special_tokens), rendered.messages)
        if not self.takes_images:
            inputs.pop("token_type_ids", None)
        reasoning = _reasoning_state(
            text, messages[-1].text if ending == "continue" else "", self.output_format.reasoning
        )
        prompt = Prompt(inputs, image_digest=_digest_of(rendered.messages), text=text, reasoning=reasoning)
        prompt.pictures = self._pictures(inputs["input_ids"][0], rendered.messages)
        with suppress(SpanwiseError):
            opening = text.removeprefix(self._render(messages, arguments, "closed").text)
            prompt.turn_end = 0 if opening == text else prompt.length - len(self.tokenizer.tokenize(opening))
        return prompt

    def _pictures(self, ids: torch.Tensor, messages: Sequence[Message]) -> tuple[Picture, ...]:
        """A processor joins its pictures' inputs in ways of its own, so it is also given each one alone."""
        files = [each.data for message in messages for each in message.media]
        if self.placeholder is None or not files:
            return ()
        digests = [hashlib.sha256(file).digest() for file in files]
        counts = [*map(self._count, files, digests)] if files[1:] else [int((ids == self.placeholder).sum())]

        def process(file: bytes) -> dict[str, Any]:
            with self._one_at_a_time:
                return self._alone(file)

        located = zip(locate_pictures(ids, self.placeholder, counts), digests, files, strict=False)
        return tuple(
            Picture(*at, digest, partial(process, file) if files[1:] else None) for at, digest, file in located
        )

    def _count(self, file: bytes, digest: bytes) -> int:
        """A picture's placeholders. A conversation sends the same pictures at each turn, so they are remembered."""
        if digest not in self._counts:
            if len(self._counts) == _REMEMBERED_PICTURES:
                self._counts.clear()
            self._counts[digest] = int((self._alone(file)["input_ids"] == self.placeholder).sum())
        return self._counts[digest]

    def _alone(self, file: bytes) -> dict[str, Any]:
        return _with_pictures(partial(self._call, self._call.sample_text(1)), [Message.of("user", "", [file])])

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        escape = self._literal.escape
        return [Message(each.role, tuple(map(escape, each.parts)), escape(dict(each.extras))) for each in messages]

    def _render(self, messages: Sequence[Message], arguments: dict[str, Any], ending: Ending) -> Rendered:
        """The prompt as text. A family's own code gives only tokens, so for one it is the messages' texts."""
        if self.family:
            return Rendered("\n".join(message.text for message in messages), messages)
        return self._renderer.render(messages, arguments | _ENDINGS[ending])


class _TooLong(SpanwiseError):
    def __init__(self, count: str, served_context: int) -> None:
        message = f"the prompt takes {count} tokens, and the context holds {served_context:,}."
        super().__init__(Finding("context-overflow", message, "shorten it, or raise --context if the model allows"))


def _first_true(holds: Callable[[int], bool], guess: int, low: int, high: int) -> int:
    """Where `holds` turns true between `low` and `high`, or else `high`. A good guess leaves few numbers to try."""
    guess, step = min(guess, high - 1), 1
    while high - low > 1:
        if holds(guess):
            high, guess = guess, max(guess - step, (low + guess) // 2)
        else:
            low, guess = guess, min(guess + step, (guess + high) // 2)
        step *= 2
    return high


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
    return b"".join(hashlib.sha256(each.data).digest() for message in messages for each in message.media)


def _with_pictures(process: Callable[[list[Image]], Result], messages: Sequence[Message]) -> Result:
    """Give a processor the messages' pictures. It has worked on text at start-up, so what it raises is about those."""
    if not (images := [decode_image(image) for message in messages for image in message.images]):
        return process([])
    with suppress(Exception):  # many refuse a speck or a sliver
        return process(images)
    try:
        return process([*map(padded, images)])
    except SpanwiseError:
        raise
    except Exception as error:
        raise refusal("image", f"the model's processor can't take these pictures. {summary(error)}") from error


def _by_family(family: Family, messages: list[Message], images: list[Image]) -> Prompt:
    """Encode a conversation with a family's own code. If it takes only so many pictures, it gets the newest."""
    system = "\n\n".join(message.text for message in messages if message.role == "system")
    dropped = max(len(images) - (family.max_images or len(images)), 0)
    shown = iter([*[None] * dropped, *images[dropped:]])
    turns: list[list[str | Image]] = []
    for message in messages:
        parts = [part if isinstance(part, str) else next(shown) for part in message.parts]
        if message.role == "system":
            if message.images:
                raise refusal("image", "this model takes no picture in a system message.", "put it in a user's")
            continue
        is_answer = message.role == "assistant"
        while not turns or len(turns) % 2 == is_answer:  # an answer that comes first follows an empty question
            turns.append([])
        turns[-1] += [part for part in parts if part is not None]
    if len(turns) % 2 == 0:
        raise refusal("chat-template", "the last message must be the user's.")
    inputs = family.encode(system or None, [Turn(tuple(parts)) for parts in turns])
    return Prompt(inputs, dropped_images=dropped, image_digest=_digest_of(messages))
