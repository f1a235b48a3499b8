"""GET /health and /metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spanwise.server.metrics import ByModel
from spanwise.server.site import ThisSite

router = APIRouter()


@router.get("/health")
async def health(site: ThisSite) -> Response:
    """A server of many models is healthy whatever becomes of one."""
    status = "ready" if site.launcher else site.roster.find(None).status
    return JSONResponse({"status": status}, 200 if status == "ready" else 503)


@router.get("/metrics")
async def metrics(site: ThisSite) -> Response:
    registries = {service.name: service.metrics.registry for service in site.roster}
    collector = ByModel(registries) if site.launcher else registries.popitem()[1]
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)
