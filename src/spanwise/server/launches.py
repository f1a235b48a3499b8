"""/api/models: list, plan, launch and stop."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool

from spanwise.engine.client import ServingClient, status_of
from spanwise.findings import SpanwiseError, by_severity, refusal
from spanwise.server.app_state import AppState, State
from spanwise.server.bodies import body_from
from spanwise.server.errors import AsciiJson, LaunchRefused
from spanwise.server.launching.catalog import Listing
from spanwise.server.launching.launcher import Launch, Launcher
from spanwise.server.launching.settings import LaunchSettings, default_settings
from spanwise.server.names import uid_of
from spanwise.server.served_model import ServedModel

router = APIRouter(prefix="/api/models", default_response_class=AsciiJson)
Chosen = Annotated[LaunchSettings, body_from(LaunchSettings.model_validate)]


@router.get("")
def models(state: State) -> dict[str, Any]:
    if state.launcher is None:
        listed = [{"uid": uid_of(each.name), "name": each.name} | _running(each) for each in state.registry]
        return {"can_launch": False, "models": listed}
    listings, launches = state.launcher.catalog.listings(), dict(state.launcher.launches)
    listed = [_entry(state.launcher, uid, listings.get(uid), launches.get(uid)) for uid in listings | launches]
    return {"can_launch": True, "models": listed, "defaults": default_settings(state.launcher.catalog.defaults)}


@router.post("/{uid}/plan")
def plan(uid: str, settings: Chosen, state: State) -> dict[str, Any]:
    launcher = _launcher(state)
    try:
        return launcher.plan(uid, settings) | {"simulated": state.simulated is not None}
    except SpanwiseError as error:
        raise LaunchRefused(*error.findings) from None


@router.post("/{uid}/launch", status_code=202)
async def launch(uid: str, settings: Chosen, state: State) -> dict[str, Any]:
    launcher = _launcher(state)
    assert state.on_demand
    await state.on_demand.launch(uid, settings)
    return await run_in_threadpool(_entry_now, launcher, uid)


@router.post("/{uid}/stop")
def stop(uid: str, state: State) -> dict[str, Any]:
    launcher = _launcher(state)
    launcher.stop(uid)
    return _entry_now(launcher, uid)


def _launcher(state: AppState) -> Launcher:
    if state.launcher is None:
        fix = "start it with --models-dir DIR or --config FILE to launch others"
        raise refusal("usage", "this server runs one model.", fix)
    return state.launcher


def _entry_now(launcher: Launcher, uid: str) -> dict[str, Any]:
    return _entry(launcher, uid, launcher.catalog.listings().get(uid), launcher.launches.get(uid))


def _entry(launcher: Launcher, uid: str, listing: Listing | None, launch: Launch | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"uid": uid, "name": uid, "status": "stopped", "findings": []}
    if listing:
        entry |= {"name": listing.names[0], "aliases": listing.names[1:], "defaults": default_settings(listing.config)}
    if listing and (folder := listing.folder):
        entry |= {"name": folder.name, "size": folder.size, "model_type": folder.model_type, "vision": folder.vision}
        entry |= {"task": listing.task, "changed": folder.changed, "findings": [*map(asdict, folder.findings)]}
        entry["damage"] = launcher.damage.of(folder)
    if launch:
        failure = {"status": "failed", "findings": [*map(asdict, launch.refused)]}
        entry |= {"settings": launch.settings.chosen, "plan": launch.plan, "on_demand": launch.on_demand}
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
    if engine.replicas:
        entry["replicas"] = [*map(_replica, engine.replicas)]
    return entry


def _replica(engine: ServingClient) -> dict[str, Any]:
    return {"status": status_of(engine), "placement": engine.model_info and engine.model_info.placement}
