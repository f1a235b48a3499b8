"""The models that a server may load: those of its config file, and those under its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spanwise.config import SamplingParams
from spanwise.engine.config import EngineConfig
from spanwise.findings import raise_errors, refusal
from spanwise.protocol.requests import API_DEFAULTS
from spanwise.server.launching.folders import Folder, describe_model, find_models
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.names import aliases_of, uid_of


@dataclass(frozen=True)
class Listing:
    """A model, and how it runs unless a launch says otherwise."""

    names: Sequence[str]  # /v1/models lists the first; the others are aliases
    config: EngineConfig
    sampling: SamplingParams = API_DEFAULTS  # for what a request leaves out
    stays: bool = False  # it is launched when the server starts
    is_alone: bool = False  # it is the server's only model, so it needs no claim on memory
    folder: Folder | None = None  # None for a model on the Hub

    @property
    def uid(self) -> str:
        return uid_of(self.names[0])

    @property
    def task(self) -> str | None:
        """None if only its plan can tell."""
        return self.config.options.task or (self.folder.task if self.folder else None)


class Catalog:
    def __init__(self, defaults: EngineConfig, root: Path | None, configured: Sequence[Listing] = ()) -> None:
        """`defaults` has the operator's flags. A configured model takes the place of a folder that has its name."""
        self.defaults, self._root, self.configured = defaults, root, configured

    def listings(self) -> dict[str, Listing]:
        """By uid, as the files are now."""
        listings = {listing.uid: _with_folder(listing) for listing in self.configured}
        taken = {name for listing in self.configured for name in listing.names}
        for uid, folder in find_models(self._root).items() if self._root else ():
            if uid not in taken:
                of_holder = aliases_of(folder.holder) if folder.holder else ()
                spellings = *aliases_of(folder.name), *folder.aliases, *of_holder
                aliases = (name for name in spellings if name not in taken)
                config = replace(self.defaults, model=str(folder.path))
                listings[uid] = Listing([*dict.fromkeys([uid, *aliases])], config, folder=folder)
        return listings

    def listing(self, uid: str) -> Listing:
        if listing := self.listings().get(uid):
            return listing
        raise refusal("model-missing", f"this server has no model {uid!r}.")

    def renamed(self) -> dict[str, str]:
        """Earlier releases listed a GGUF file as its folder. This has each such uid, with the file's."""
        listings = self.listings()
        holders = {uid: each.folder.holder for uid, each in listings.items() if each.folder and each.folder.holder}
        return {uid_of(holder): uid for uid, holder in holders.items() if uid_of(holder) not in listings}

    def config_for(self, listing: Listing, settings: LaunchSettings) -> EngineConfig:
        """Raises if the model can't be launched whatever the GPUs."""
        raise_errors(listing.folder.findings if listing.folder else ())
        config = settings.applied_to(listing.config, self._locate)
        options = config.options
        is_inherited = "speculate" not in settings.chosen and options.speculate == self.defaults.options.speculate
        if is_inherited and (options.task or listing.task or "generate") != "generate":
            return replace(config, options=replace(options, speculate=None))  # --speculate is for the models that can
        return config

    def _locate(self, setting: str, uid: str) -> str:
        listing = self.listings().get(uid)
        if listing is None:
            raise refusal("usage", f"{setting} must be the uid of one of this server's models, not {uid[:100]!r}.")
        raise_errors(listing.folder.unreadable if listing.folder else ())
        return listing.config.model


def _with_folder(listing: Listing) -> Listing:
    return replace(listing, folder=describe_model(listing.names[0], listing.config.model, listing.config.options))
