"""GET /v1/models and /v1/cluster/auth. A model's card has OpenAI's fields, and those that Xinference's clients read."""

from typing import Any

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool

from spanwise.server.app_state import State
from spanwise.server.launching.catalog import Listing
from spanwise.server.names import uid_of
from spanwise.server.served_model import MODEL_TYPES, ServedModel

router = APIRouter()


@router.get("/v1/cluster/auth")
async def auth(state: State) -> dict[str, bool]:
    return {"auth": state.api_key is not None}


@router.get("/v1/models")
def models(state: State) -> dict[str, Any]:
    """With a catalog, every model that can run, loaded or not."""
    if (launcher := state.launcher) is None:
        return {"object": "list", "data": [*map(_card, state.registry)]}
    launches = dict(launcher.launches)
    cards = {uid: _card(each.served_model) for uid, each in launches.items() if each.served_model and not each.failed}
    for uid, listing in launcher.catalog.listings().items():
        if uid not in cards and not (uid in launches and launches[uid].stays_down) and launcher.can_run(listing):
            cards[uid] = _stopped_card(listing)
    return {"object": "list", "data": [*cards.values()]}


@router.get("/v1/models/{name:path}")
async def model(name: str, state: State) -> dict[str, Any]:
    """It loads nothing."""
    found = await state.name_of(name)
    if (launcher := state.launcher) is None:
        served_model = state.registry.find(found)
    elif (launch := launcher.launches.get(found)) and launch.served_model and not launch.failed:
        served_model = launch.served_model
    else:
        return _stopped_card(await run_in_threadpool(launcher.catalog.listing, found))
    served_model.require_loaded()
    return _card(served_model)


def _card(served_model: ServedModel) -> dict[str, Any]:
    card = _named(served_model.name, served_model.created) | {"status": served_model.status}
    if (loaded := served_model.engine.model_info) is None:
        return card
    card |= {
        "model_type": loaded.model_type,
        "model_ability": loaded.abilities,
        "context_length": loaded.served_context,
    }
    if loaded.replicas > 1:
        card["replica"] = loaded.replicas
    return card if loaded.model_type == "LLM" else card | {"max_tokens": loaded.served_context}


def _stopped_card(listing: Listing) -> dict[str, Any]:
    return _named(listing.names[0], int(listing.folder.changed) if listing.folder else 0) | {
        "status": "stopped",
        "model_type": MODEL_TYPES[listing.task or "generate"],
        "context_length": listing.config.options.requested_context,
    }


def _named(name: str, created: int) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "spanwise",
        "model_uid": uid_of(name),
        "model_name": name,
        "model_type": "LLM",
        "model_format": "pytorch",
        "model_ability": [],
        "context_length": None,
    }
