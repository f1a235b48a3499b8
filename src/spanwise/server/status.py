"""GET /v1/models, /health and /metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spanwise.server.service import Service

router = APIRouter()


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_card(request.app.state.service)]}


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request) -> dict[str, Any]:
    request.app.state.service.model(name)
    return _card(request.app.state.service)


@router.get("/health")
async def health(request: Request) -> Response:
    engine = request.app.state.service.engine
    status = "ready" if engine.ready else "failed" if engine.failure else "restarting" if engine.model else "loading"
    return JSONResponse({"status": status}, 200 if status == "ready" else 503)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _card(service: Service) -> dict[str, Any]:
    return {"id": service.names[0], "object": "model", "created": service.created, "owned_by": "spanwise"}
