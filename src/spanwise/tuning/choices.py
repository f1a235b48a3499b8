"""The layouts that `spanwise tune` has chosen, in one file for each model. Nothing here imports torch."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from spanwise.engine.config import EngineConfig
from spanwise.findings import refusal
from spanwise.utils import memo
from spanwise.utils.memo import Memo
from spanwise.utils.textfiles import expanded

_VERSION = 1
_MOST = 16  # choices for one model
# The options that change what a step costs, or which GPUs it may run on. The others change at most whether it fits.
_THAT_MATTER = (
    *("gpus", "context", "quantize", "kv_cache", "dtype", "attention", "enforce_eager", "speculate", "adapter"),
    *("links", "offload", "device_map", "revision", "subfolder", "gguf_file"),
)
_NAME_FILES = ("adapter", "speculate")


@dataclass(frozen=True)
class Layout:
    """One way to run a model on this machine."""

    name: str
    changes: dict[str, Any]  # to the options. The default layout has none
    stages: int
    replicas: int
    estimate: float | None  # tokens a second for the workload, by the roofline. The CPU has none

    def applied_to(self, config: EngineConfig) -> EngineConfig:
        return replace(config, options=config.options.updated(**self.changes), stages=self.stages)

    @property
    def flags(self) -> str:
        """With which `serve` runs it."""
        ranks = self.changes.get("tensor_parallel", 1)
        counts = {"tensor-parallel": ranks, "stages": self.stages, "replicas": self.replicas}
        gpus = [f"--gpus {','.join(map(str, self.changes['gpus']))}"] if "gpus" in self.changes else []
        return " ".join([*gpus, *(f"--{name} {count}" for name, count in counts.items() if count > 1)])


@dataclass(frozen=True)
class Identity:
    """Digests of what a measurement depends on. Simulated cards never have the digest of real ones."""

    files: str
    cards: str


@dataclass(frozen=True)
class Choice:
    identity: Identity
    options: dict[str, str]  # those that matter, as `tune` was given them
    users: int  # at once
    layout: Layout

    def suits(self, config: EngineConfig) -> bool:
        """Whether it was made with these options. One that was made for no context in particular holds for any."""
        wanted = options_that_matter(config)
        return self.options in (wanted, {name: value for name, value in wanted.items() if name != "context"})

    def replaces(self, other: "Choice") -> bool:
        """There is a choice for one user, and one for many."""
        is_alike = (self.options, self.identity.cards) == (other.options, other.identity.cards)
        return is_alike and (self.users > 1) == (other.users > 1)


def options_that_matter(config: EngineConfig) -> dict[str, str]:
    given = {name: str(value) for name, value in config.options.as_keywords().items() if name in _THAT_MATTER}
    return {name: _resolved(value) if name in _NAME_FILES else value for name, value in given.items()}


def choices_for(model: str) -> list[Choice]:
    """The latest first. A file that is damaged, or of another version, has none."""
    with suppress(TypeError, KeyError):
        return [
            Choice(Identity(**each["identity"]), each["options"], each["users"], Layout(**each["layout"]))
            for each in _file_of(model).recall() or ()
        ]
    return []


def remember(model: str, choice: Choice) -> None:
    file, others = _file_of(model), [each for each in choices_for(model) if not choice.replaces(each)]
    file.keep([asdict(each) for each in (choice, *others[: _MOST - 1])])
    if choice not in choices_for(model):
        why = f"{file.folder} can't be written" if file else f"{memo.VARIABLE} is off, or there is no home folder"
        raise refusal("tuning", f"the choice can't be remembered: {why}.", f"set {memo.VARIABLE} to a folder")


def forget(model: str) -> int:
    """Returns how many choices there were."""
    count, file = len(choices_for(model)), _file_of(model)
    file.forget()
    if choices_for(model):
        raise refusal("tuning", f"the choice can't be forgotten: {file.folder} can't be written.")
    return count


def _file_of(model: str) -> Memo:
    return Memo(memo.cache_folder("layouts")).under(_VERSION, _resolved(model))


def _resolved(name: str) -> str:
    """A path counts by where it leads, and a name on the Hub as it is written."""
    with suppress(OSError, ValueError, RuntimeError):
        return str(expanded(name).resolve(strict=True))
    return name
