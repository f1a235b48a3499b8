"""/api/models: list, plan, launch and stop."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Response

from spanwise.findings import SpanwiseError, by_severity, refusal
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.errors import AsciiJson, error_response
from spanwise.server.launching.folders import Folder
from spanwise.server.launching.launcher import Launch, Launcher
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.names import uid_of
from spanwise.server.served_model import ServedModel

router = APIRouter(prefix="/api/models", default_response_class=AsciiJson)
Chosen = Annotated[LaunchSettings, body_from(LaunchSettings.model_validate)]


@router.get("")
def models(state: State) -> dict[str, Any]:
    if state.launcher is None:
        listed = [{"uid": uid_of(each.name), "name": each.name} | _running(each) for each in state.registry]
        return {"can_launch": False, "models": listed}
    folders, launches = state.launcher.folders(), dict(state.launcher.launches)
    listed = [_entry(state.launcher, uid, folders.get(uid), launches.get(uid)) for uid in folders | launches]
    return {"can_launch": True, "models": listed, "defaults": state.launcher.default_settings}


@router.post("/{uid}/plan", response_model=None)
def plan(uid: str, settings: Chosen, state: State) -> dict[str, Any] | Response:
    launcher = _launcher(state)
    try:
        return launcher.plan(uid, settings) | {"simulated": state.simulated is not None}
    except SpanwiseError as error:
        return _refused(error)


@router.post("/{uid}/launch", status_code=202, response_model=None)
def launch(uid: str, settings: Chosen, state: State) -> dict[str, Any] | Response:
    launcher = _launcher(state)
    try:
        launcher.launch(uid, settings)
    except SpanwiseError as error:
        return _refused(error)
    return _entry(launcher, uid, launcher.folders().get(uid), launcher.launches.get(uid))


@router.post("/{uid}/stop")
def stop(uid: str, state: State) -> dict[str, Any]:
    launcher = _launcher(state)
    launcher.stop(uid)
    return _entry(launcher, uid, launcher.folders().get(uid), None)


def _launcher(state: AppState) -> Launcher:
    if state.launcher is None:
        raise refusal("usage", "this server runs one model.", "start it with --models-dir DIR to launch others")
    return state.launcher


def _refused(error: SpanwiseError) -> Response:
    """The response to a refusal: 422 if the model is what can't run, and otherwise the cause's usual status."""
    is_servers = error.findings[0].cause in ("usage", "model-missing", "worker-died", "unexpected")
    return error_response(error.findings, None if is_servers else 422)


def _entry(launcher: Launcher, uid: str, folder: Folder | None, launch: Launch | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"uid": uid, "name": uid, "status": "stopped", "findings": []}
    if folder:
        entry |= {"name": folder.name, "size": folder.size, "model_type": folder.model_type, "vision": folder.vision}
        entry |= {"task": folder.task, "changed": folder.changed, "findings": [*map(asdict, folder.findings)]}
        entry["damage"] = launcher.damage.of(folder)
    if launch:
        failure = {"status": "failed", "findings": [*map(asdict, launch.refused)]}
        entry |= {"settings": launch.settings.chosen, "plan": launch.plan}
        entry |= _running(launch.served_model) if launch.served_model else failure
    return entry


def _running(served_model: ServedModel) -> dict[str, Any]:
    engine, status = served_model.engine, served_model.status
    findings = by_severity([*(engine.failure.findings if engine.failure else ()), *engine.notes])
    entry: dict[str, Any] = {"status": status, "findings": [*map(asdict, findings)]}
    if status in ("loading", "restarting"):
        entry["progress"] = asdict(engine.progress)
    if loaded := engine.model_info:
        entry |= {"placement": loaded.placement, "context": loaded.served_context, "abilities": loaded.abilities}
        entry["images"] = loaded.max_images
    return entry
