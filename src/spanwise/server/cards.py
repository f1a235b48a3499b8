"""GET /v1/models and /v1/cluster/auth. A model's card has OpenAI's fields, and those that Xinference's clients read."""

from typing import Any

from fastapi import APIRouter

from spanwise.server.names import uid_of
from spanwise.server.service import Service
from spanwise.server.site import ThisSite

router = APIRouter()


@router.get("/v1/cluster/auth")
async def auth(site: ThisSite) -> dict[str, bool]:
    return {"auth": site.api_key is not None}


@router.get("/v1/models")
async def models(site: ThisSite) -> dict[str, Any]:
    listed = [service for service in site.roster if site.launcher is None or service.status != "failed"]
    return {"object": "list", "data": [_card(service) for service in listed]}


@router.get("/v1/models/{name:path}")
async def model(name: str, site: ThisSite) -> dict[str, Any]:
    service = site.roster.find(name)
    service.model()
    return _card(service)


def _card(service: Service) -> dict[str, Any]:
    loaded = service.engine.model
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "spanwise",
        "model_uid": uid_of(service.name),
        "model_name": service.name,
        "model_type": "LLM",
        "model_format": "pytorch",
        "model_ability": loaded.abilities if loaded else [],
        "context_length": loaded.context if loaded else None,
    }
