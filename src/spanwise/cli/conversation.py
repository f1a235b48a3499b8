"""A chat at the terminal: its history, its commands, and its answers as they are written."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from spanwise.cli.saved_chat import load_chat, save_chat
from spanwise.config import SamplingParams
from spanwise.engine.client import ServingClient
from spanwise.engine.events import Finished
from spanwise.engine.recovery import stream_answer
from spanwise.engine.request import Message, OutputSpec, Request
from spanwise.findings import SpanwiseError, refusal, unknown
from spanwise.frontend.images import read_image
from spanwise.utils.terminal import printable, show, tell

HELP = """\
/image FILE  attach a picture to the next message
/regenerate  answer the last message again
/reset       start again, keeping the system prompt
/save FILE   write the chat, with its pictures
/load FILE   continue a saved chat
/exit        leave; so does Ctrl-D. Ctrl-C stops an answer
End a line with \\ to go on to another. Start one with // to send a /."""

_COMMAND = re.compile(r"(?:/|!!)(\w+)(?:\s+(.*))?", re.DOTALL)  # FastChat's commands start with !!
_WITH_REASONING = OutputSpec(separates_reasoning=False)  # or the terminal would be silent while the model reasons
_ALIASES = {"regen": "regenerate", "retry": "regenerate", "clear": "reset", "quit": "exit"}
_CUT_SHORT = {"length": "The answer reached --max-new-tokens.", "context": "The answer reached the end of the context."}


class Conversation:
    def __init__(
        self,
        engine: ServingClient,
        sampling: SamplingParams,
        system: str | None,
        images: list[bytes],
        takes_images: bool,
    ) -> None:
        self._engine, self._sampling, self._takes_images = engine, sampling, takes_images
        self._messages = [Message.of("system", system)] if system else []
        self._images = images

    def run(self) -> None:
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401 (gives input() line editing and a history)
            tell("/help lists the commands.")
        while True:
            try:
                self._handle(_read_message())
            except EOFError:
                return
            except KeyboardInterrupt:
                tell("Stopped. /exit or Ctrl-D leaves.")
            except SpanwiseError as error:
                show(*error.findings)

    def ask(self, text: str) -> None:
        images, self._images = tuple(self._images), []
        self._answer([*self._messages, Message.of("user", text, images)])

    def _answer(self, messages: list[Message]) -> None:
        """Print the answer as it comes. The history changes only if there is one, so a refusal leaves no trace."""
        text, ending = "", None
        request = Request(tuple(messages), self._sampling, drops_old_turns=True, output=_WITH_REASONING)
        events = stream_answer(self._engine.submit, request, show)
        try:
            for event in events:
                if isinstance(event, Finished):
                    ending = event.reason
                    continue
                piece = event if text else event.lstrip()
                text += piece
                print(printable(piece), end="", flush=True)
        finally:
            events.close()
            if text or ending:
                print(flush=True)
                self._messages = [*messages, Message.of("assistant", text.rstrip())]
        if ending in _CUT_SHORT:
            tell(_CUT_SHORT[ending])

    def _handle(self, line: str) -> None:
        match = _COMMAND.fullmatch(line)
        if not match:
            if line:
                self.ask(line[1:] if line.startswith("//") else line)
            return
        name, path = _ALIASES.get(match[1], match[1]), _unquoted(match[2] or "")
        plain: dict[str, Callable[[], None]] = {
            "regenerate": self._regenerate,
            "reset": self._reset,
            "help": lambda: tell(HELP),
            "exit": _leave,
        }
        with_file = {"image": self._attach, "save": self._save, "load": self._load}
        if name in plain:
            plain[name]()
        elif name not in with_file:
            raise unknown("command", f"/{name}", [f"/{known}" for known in (*with_file, *plain)])
        elif not path:
            raise refusal("usage", f"/{name} needs a file's name.")
        else:
            with_file[name](path)

    def _attach(self, path: str) -> None:
        if not self._takes_images:
            raise refusal("image", f"{path} was not attached: this is a text model.")
        self._images.append(read_image(path))
        tell(f"{path} goes with the next message.")

    def _regenerate(self) -> None:
        asked = [index for index, message in enumerate(self._messages) if message.role == "user"]
        if not asked:
            raise refusal("usage", "there is no answer to regenerate yet.")
        if self._sampling.seed is not None:  # the same seed would give the same answer
            self._sampling = replace(self._sampling, seed=(self._sampling.seed + 1) % 2**63)
        self._answer(self._messages[: asked[-1] + 1])

    def _reset(self) -> None:
        self._messages = [message for message in self._messages[:1] if message.role == "system"]
        self._images = []
        tell("The chat is empty again.")

    def _save(self, path: str) -> None:
        save_chat(path, self._messages)
        tell(f"Saved to {path}.")

    def _load(self, path: str) -> None:
        messages = load_chat(path)
        if not self._takes_images and any(message.images for message in messages):
            raise refusal("image", f"{path} has pictures, and this is a text model.")
        self._messages, self._images = messages, []
        for message in messages:
            tell(
                f"{message.role}: {' '.join(part if isinstance(part, str) else '[picture]' for part in message.parts)}"
            )


def _read_message() -> str:
    at_terminal = sys.stdin.isatty()
    lines = [_read_line("> " if at_terminal else "")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], _read_line(". " if at_terminal else "")]
    return "\n".join(lines).strip()


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _unquoted(path: str) -> str:
    """A path without the quotes or escapes that a terminal adds when a file is dragged onto it."""
    path = path.strip()
    if len(path) > 1 and path[0] == path[-1] and path[0] in "'\"":
        return path[1:-1]
    return path.replace("\\ ", " ")


def _leave() -> None:
    raise EOFError
