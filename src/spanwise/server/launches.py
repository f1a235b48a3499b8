"""/api/models: list, plan, launch and stop."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Body, Response

from spanwise.findings import SpanwiseError, by_severity, refusal
from spanwise.server.errors import AsciiJson, error_response
from spanwise.server.launching.folders import Folder
from spanwise.server.launching.launcher import Launch, Launcher
from spanwise.server.launching.settings import Settings
from spanwise.server.names import uid_of
from spanwise.server.service import Service
from spanwise.server.site import Site, ThisSite

router = APIRouter(prefix="/api/models", default_response_class=AsciiJson)
Chosen = Annotated[Settings, Body(default_factory=Settings)]


@router.get("")
def models(site: ThisSite) -> dict[str, Any]:
    if site.launcher is None:
        listed = [{"uid": uid_of(each.name), "name": each.name} | _running(each) for each in site.roster]
        return {"can_launch": False, "models": listed}
    folders, launches = site.launcher.folders(), dict(site.launcher.launches)
    listed = [_entry(uid, folders.get(uid), launches.get(uid)) for uid in folders | launches]
    return {"can_launch": True, "models": listed}


@router.post("/{uid}/plan", response_model=None)
def plan(uid: str, settings: Chosen, site: ThisSite) -> dict[str, Any] | Response:
    launcher = _launcher(site)
    try:
        return launcher.plan(uid, settings) | {"simulated": site.simulated is not None}
    except SpanwiseError as error:
        return _refused(error)


@router.post("/{uid}/launch", status_code=202, response_model=None)
def launch(uid: str, settings: Chosen, site: ThisSite) -> dict[str, Any] | Response:
    launcher = _launcher(site)
    try:
        launcher.launch(uid, settings)
    except SpanwiseError as error:
        return _refused(error)
    return _entry(uid, launcher.folders().get(uid), launcher.launches.get(uid))


@router.post("/{uid}/stop")
def stop(uid: str, site: ThisSite) -> dict[str, Any]:
    launcher = _launcher(site)
    launcher.stop(uid)
    return _entry(uid, launcher.folders().get(uid), None)


def _launcher(site: Site) -> Launcher:
    if site.launcher is None:
        raise refusal("usage", "this server runs one model.", "start it with --models-dir DIR to launch others")
    return site.launcher


def _refused(error: SpanwiseError) -> Response:
    """A model that can't run is no fault of the server's."""
    is_servers = error.findings[0].cause in ("usage", "model-missing", "worker-died", "unexpected")
    return error_response(error.findings, None if is_servers else 422)


def _entry(uid: str, folder: Folder | None, launch: Launch | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"uid": uid, "name": uid, "status": "stopped", "findings": []}
    if folder:
        entry |= {"name": folder.name, "size": folder.size, "model_type": folder.model_type, "vision": folder.vision}
        entry |= {"changed": folder.changed, "findings": [*map(asdict, folder.findings)]}
    if launch:
        failure = {"status": "failed", "findings": [*map(asdict, launch.refused)]}
        entry |= {"settings": launch.settings.chosen, "plan": launch.plan}
        entry |= _running(launch.service) if launch.service else failure
    return entry


def _running(service: Service) -> dict[str, Any]:
    engine = service.engine
    findings = by_severity([*(engine.failure.findings if engine.failure else ()), *engine.notes])
    entry: dict[str, Any] = {"status": service.status, "findings": [*map(asdict, findings)]}
    if service.status in ("loading", "restarting"):
        entry["progress"] = asdict(engine.progress)
    if loaded := engine.model:
        entry |= {"placement": loaded.placement, "context": loaded.context, "abilities": loaded.abilities}
        entry["images"] = loaded.most_images
    return entry
