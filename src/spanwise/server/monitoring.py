"""GET /health and /metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spanwise.engine.client import status_of
from spanwise.server.app_state import State
from spanwise.server.metrics import ByModel

router = APIRouter()


@router.get("/health")
async def health(state: State) -> Response:
    """A catalog's server is healthy whatever becomes of one model. A model is, while any replica is."""
    if state.launcher:
        return JSONResponse({"status": "ready"})
    engine = state.registry.find(None).engine
    status, replicas = status_of(engine), [*map(status_of, engine.replicas)]
    body = {"status": status, **({"replicas": replicas} if replicas else {})}
    return JSONResponse(body, 200 if status == "ready" else 503)


@router.get("/metrics")
async def metrics(state: State) -> Response:
    registries = {served_model.name: served_model.metrics.registry for served_model in state.registry}
    collector = ByModel(registries) if state.launcher else registries.popitem()[1]
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)
