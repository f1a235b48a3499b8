"""Finds the layout that `spanwise tune` has chosen for a model that is about to load. Nothing here imports torch.

A model that was never tuned costs one look for a file. For any other, a child process examines the files and cards.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

from spanwise.diagnostics.bench.isolation import Isolation, Outcome
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError
from spanwise.tuning.choices import Choice, Identity, choices_for
from spanwise.tuning.tuner import SURVEY
from spanwise.utils.fork_server import fork_server
from spanwise.utils.subprocesses import Start

Audience = Literal["one user", "many users", "any"]

_TIME_LIMIT = 180  # seconds for the child's answer


@dataclass(frozen=True)
class Tuned:
    """How to load a model, and what to say about that."""

    config: EngineConfig
    note: Finding | None = None
    choice: Choice | None = None  # if it has changed the config

    def instead(self, default: EngineConfig, why: str) -> "Tuned":
        """For a layout that can't be loaded now."""
        assert self.choice
        message = f"spanwise tune chose {self.choice.layout.name}, but that isn't used now: {why}"
        return Tuned(default, _note(message))


def with_tuned_layout(
    config: EngineConfig, notify: Callable[[Finding], None], start: Start | None = None, audience: Audience = "any"
) -> EngineConfig:
    """The config for the layout that was chosen, if there is one and it fits in the memory that is free."""
    with ExitStack() as stack:
        if not start and _candidates(config, audience):
            start = stack.enter_context(fork_server([SURVEY]))
        tuned = look_up(config, start, audience)
        if tuned.choice and (failure := _ask("check_fit", tuned.config, start).failure):
            tuned = tuned.instead(config, failure[0].message)
    if tuned.note:
        notify(tuned.note)
    return tuned.config


def look_up(config: EngineConfig, start: Start | None, audience: Audience = "any") -> Tuned:
    """The latest choice for these options, files and cards. Whether it still fits is for the caller to find out."""
    if not (choices := _candidates(config, audience)):
        return Tuned(config)
    if not (choices := [each for each in choices if each.suits(config)]):
        return _passed_over(config, "it was measured with other options.")
    if (identity := _ask("identify", config, start).last(Identity)) is None:
        return Tuned(config)  # loading will say what is wrong
    if not (choices := [each for each in choices if each.identity.cards == identity.cards]):
        return _passed_over(config, "it was measured on other hardware.")
    if (choice := next((each for each in choices if each.identity == identity), None)) is None:
        return _passed_over(config, "the model's files have changed since.")
    users = f"{choice.users} users" if choice.users > 1 else "one user"
    if not choice.layout.changes:
        return Tuned(config, _note(f"spanwise tune found the default layout fastest for {users}."))
    note = _note(f"using {choice.layout.name}, which spanwise tune found fastest for {users}.")
    try:
        return Tuned(choice.layout.applied_to(config), note, choice)
    except SpanwiseError as error:  # it clashes with another option
        return Tuned(config, note, choice).instead(config, error.findings[0].message)


def _candidates(config: EngineConfig, audience: Audience) -> list[Choice]:
    """None if the user has asked for a layout."""
    options = config.options
    if config.rank or config.stages > 1 or options.tensor_parallel or options.replicas or options.pools:
        return []
    choices = choices_for(config.model)
    return [each for each in choices if audience in ("any", "many users" if each.users > 1 else "one user")]


def _ask(question: str, config: EngineConfig, start: Start | None) -> Outcome:
    isolation = Isolation(lambda line: None, _TIME_LIMIT, _TIME_LIMIT, config.debug, start)
    return isolation.run(question, f"{SURVEY}:{question}", config)


def _passed_over(config: EngineConfig, why: str) -> Tuned:
    note = _note(f"the layout that spanwise tune chose isn't used: {why}")
    return Tuned(config, replace(note, fix="run spanwise tune again, or spanwise tune MODEL --forget"))


def _note(message: str) -> Finding:
    return Finding("tuning", message, severity="note")
