"""Models on demand, over the real routes, with a planner and engines that only pretend."""

import asyncio
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import httpx
import pytest

from spanwise.engine.events import Failed
from spanwise.findings import Finding, SpanwiseError
from spanwise.protocol.formatters.base import Formatter
from spanwise.server import responses
from spanwise.server.app import application
from spanwise.server.app_state import AppState
from spanwise.server.launching import on_demand, turns
from spanwise.server.launching.on_demand import OnDemand
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.launching.turns import Usage
from support.launchers import pretending

SIZES = {"a": 4, "b": 4, "c": 4, "d": 4, "large": 9, "larger": 10, "huge": 11}  # on a GPU that holds 10


class Planner:
    def __init__(self):
        self.plans = 0

    def gpus(self):
        return [{"index": 0, "free": 10, "reserve": 0}]

    def plan(self, config, room, with_remedies):
        self.plans += 1
        size = SIZES[Path(config.model).name]
        gpu = {"index": 0, "weights": size, "cache": 0, "activations": 0, "draft": 0, "reserve": 0}
        findings = [asdict(Finding("out-of-memory", "it is too large."))] * (size > room[0])
        plan = {"gpus": [gpu], "cpu_weights": 0, "dtype": "float32", "context": 256, "longest_context": None}
        return plan | {"findings": findings, "remedies": []}


class Server:
    def __init__(self, launcher, planner):
        self.launcher, self.planner, self.loads = launcher, planner, launcher.loads
        self.on_demand = OnDemand(launcher, max_waiting=8, tell=lambda line: None)
        state = AppState(None, launcher.registry, None, None, None, False, False, (), (), launcher, self.on_demand)
        self.app = application(state)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://localhost")

    @property
    def loaded(self):
        return {uid for uid, launch in dict(self.launcher.launches).items() if not launch.failed}

    def engine(self, uid):
        return self.launcher.launches[uid].served_model.engine

    async def ask(self, model, **fields):
        return await self.http.post("/v1/completions", json={"model": model, "prompt": "A"} | fields)

    async def hold(self, uid):
        """As an answer in flight does, until the stack is closed."""
        await self.on_demand.lease(uid, None, held := ExitStack())
        return held

    async def listed(self):
        return {card["id"]: card["status"] for card in (await self.http.get("/v1/models")).json()["data"]}


async def until(condition):
    for _ in range(5000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("gave up waiting")


def with_server(**options):
    def decorate(test):
        def run(tmp_path, monkeypatch):
            for name in SIZES:
                (tmp_path / name).mkdir()
                (tmp_path / name / "config.json").write_text('{"model_type": "llama"}')
                (tmp_path / name / "pytorch_model.bin").write_bytes(b"\x80")
            monkeypatch.setattr(on_demand, "_REPLAN", 0.005)
            with pretending(tmp_path, planner := Planner(), **options) as launcher:
                asyncio.run(asyncio.wait_for(test(Server(launcher, planner), tmp_path, monkeypatch), 60))

        return run

    return decorate


@with_server()
async def test_the_least_recently_used_gives_way_and_plans_are_remembered(server, folder, monkeypatch):
    for model in "abac":
        assert (await server.ask(model)).status_code == 200
    assert (server.loaded, server.loads) == ({"a", "c"}, ["a", "b", "c"])
    await server.ask("large")
    assert server.loaded == {"large"}
    plans = server.planner.plans
    for model in ("a", "b", "c", "large"):
        await server.ask(model)
    assert server.planner.plans == plans
    assert not (folder / "state.json").exists()

    (folder / "a" / "config.json").write_text('{"model_type": "qwen2"}')
    await server.ask("a")
    assert server.planner.plans > plans


@with_server()
async def test_what_can_never_fit_is_refused_before_anything_is_unloaded(server, folder, monkeypatch):
    (folder / "d" / "pytorch_model.bin").unlink()
    await server.ask("a")
    assert await server.listed() == dict.fromkeys(SIZES.keys() - {"d"}, "stopped") | {"a": "ready"}
    refused = await server.ask("huge", stream=True)
    assert (refused.status_code, refused.json()["error"]["code"], server.loaded) == (422, "out-of-memory", {"a"})
    assert "huge" not in await server.listed()
    assert (await server.ask("other")).status_code == 404
    assert (await server.ask(None)).status_code == 400  # although only one is loaded
    wrong = await server.http.post("/v1/embeddings", json={"model": "large", "input": "A"})
    assert (wrong.status_code, server.loads) == (400, ["a"])
    assert (await server.http.get("/v1/models/large")).json()["status"] == "stopped"


@with_server()
async def test_a_model_that_was_launched_by_hand_stays(server, folder, monkeypatch):
    await server.ask("large")
    assert (await server.http.post("/api/models/a/launch", json={})).status_code == 202
    for model in "bcd":
        await server.ask(model)
    refused = await server.ask("large")
    assert (refused.status_code, server.loaded) == (422, {"a", "d"})
    assert refused.json()["error"]["findings"][0]["fix"] == "stop a"
    assert (await server.ask(None)).json()["model"] == "a"

    held = await server.hold("d")
    launching = asyncio.create_task(server.on_demand.launch("d", LaunchSettings(context=99)))
    await until(lambda: server.launcher.launches["d"].usage.is_draining)
    assert not server.engine("d").ended.is_set()
    held.close()
    await launching
    assert [each["uid"] for each in json.loads((folder / "state.json").read_text())["launches"]] == ["a", "d"]


@with_server()
async def test_an_answer_in_flight_is_never_cut(server, folder, monkeypatch):
    held = await server.hold("a")
    await server.ask("b")
    await server.ask("c")  # a is the least recently used, but busy
    assert server.loaded == {"a", "c"}
    waiting = [asyncio.create_task(server.ask("large")) for _ in range(9)]
    done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    assert [task.result().status_code for task in done] == [503]
    await asyncio.sleep(0.1)
    assert server.loaded == {"a", "c"}  # nothing goes before all can
    monkeypatch.setattr(turns, "_SHORTEST_PAUSE", 0)
    held.close()
    assert [reply.status_code for reply in await asyncio.gather(*waiting)] == [200] * 8
    assert server.loads == ["a", "b", "c", "large"]


@with_server()
async def test_a_request_that_has_left_unloads_nothing(server, folder, monkeypatch):
    held = await server.hold("large")
    waiting = asyncio.create_task(server.ask("a"))
    await until(lambda: server.planner.plans == 2)
    waiting.cancel()
    await until(lambda: not server.on_demand._wanted)
    held.close()
    assert (await server.ask("large")).status_code == 200
    assert server.loads == ["large"]


@with_server()
async def test_a_stream_stops_waiting_as_soon_as_its_client_leaves(server, folder, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE", 600)
    held, received, sent = await server.hold("large"), asyncio.Queue(), asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": b'{"model": "a", "prompt": "A", "stream": true}'})
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b"", "headers": headers}
    asking = asyncio.create_task(server.app(scope, received.get, sent.put))
    await until(lambda: server.planner.plans == 2)
    received.put_nowait({"type": "http.disconnect"})
    await asking
    await until(lambda: not server.on_demand._wanted)
    held.close()
    assert (sent.get_nowait()["status"], server.loads) == (499, ["large"])


@with_server()
async def test_two_clients_take_turns(server, folder, monkeypatch):
    monkeypatch.setattr(turns, "_SHORTEST_TURN", 0)
    monkeypatch.setattr(turns, "_LOADS_IN_A_TURN", 0)
    monkeypatch.setattr(turns, "_SHORTEST_PAUSE", 30)
    answered = []

    async def client(model):
        while len(server.loads) < 5:  # so each has had two whole turns
            with await server.hold(model):
                await asyncio.sleep(0.005)
                answered.append(model)
        monkeypatch.setattr(turns, "_SHORTEST_PAUSE", 0)

    await asyncio.gather(client("large"), client("larger"))
    assert min(map(answered.count, ("large", "larger"))) >= 6
    assert len(server.loads) <= len(answered) // 3 + 2


def test_a_turn_is_long_beside_the_load():
    usage = Usage(started=0, ready=40, last_used=100, requests=3)
    assert [usage.turn_is_over(wanted_since=50, now=now) for now in (169, 170)] == [False, True]
    assert [usage.can_unload(wanted_since=50, now=now) for now in (109, 110)] == [False, True]
    assert usage.can_unload(wanted_since=100, now=100)
    assert not Usage(started=0, ready=1, requests=2).turn_is_over(wanted_since=0, now=1000)


def test_a_model_is_idle_only_once_it_is_ready():
    assert Usage(started=0, last_used=10).idle_seconds(now=100) == 0
    assert Usage(started=0, ready=90, last_used=10).idle_seconds(now=100) == 10


@with_server(loads_at_once=False)
async def test_a_waiting_request_is_told_why_the_load_ended(server, folder, monkeypatch):
    dying, stopped = (asyncio.create_task(server.ask(model)) for model in "ab")
    await until(lambda: sum(each.usage.open_requests for each in server.launcher.loaded_on_demand.values()) == 2)
    server.engine("a").close(Failed((Finding("worker-died", "it died.", "see dmesg"),)))
    await server.http.post("/api/models/b/stop")
    messages = [(await each).json()["error"]["message"] for each in (dying, stopped)]
    assert messages == ["the model failed to load: it died. Fix: see dmesg", "b was stopped."]


@with_server(loads_at_once=False)
async def test_a_stream_gets_keep_alives_and_a_failed_load_is_tried_again(server, folder, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE", 0.01)
    sent, keep_alive = [], Formatter.keep_alive
    monkeypatch.setattr(Formatter, "keep_alive", lambda self: sent.append(self) or keep_alive(self))
    asking = asyncio.create_task(server.ask("a", stream=True))
    await until(lambda: "a" in server.loaded and len(sent) >= 2)
    server.engine("a").close(Failed((Finding("worker-died", "it died."),)))
    text = (await asking).text
    assert text.startswith(": keep-alive\n\n: keep-alive")
    assert "it died." in text
    await until(lambda: not server.launcher.gpus()[0]["claims"])

    asking = asyncio.create_task(server.ask("a"))
    await until(lambda: server.loads == ["a", "a"] and "a" in server.loaded)
    server.engine("a").loaded.set()
    assert (await asking).status_code == 200


@with_server()
async def test_a_failed_launch_by_hand_is_not_replaced_by_one_with_other_settings(server, folder, monkeypatch):
    await server.on_demand.launch("a", LaunchSettings(context=99))
    server.engine("a").close(Failed((Finding("worker-died", "it died."),)))
    await until(lambda: server.launcher.launches["a"].has_run)
    with pytest.raises(SpanwiseError, match="stays down"):
        (await server.on_demand.lease("a", None, ExitStack())).require_loaded()
    assert "a" not in await server.listed()


@with_server()
async def test_only_idle_models_that_were_loaded_on_demand_are_unloaded(server, folder, monkeypatch):
    await server.on_demand.launch("a", LaunchSettings())
    held = await server.hold("b")
    chore = asyncio.create_task(server.on_demand.unload_idle_models(0.01))
    await asyncio.sleep(0.1)
    assert server.loaded == {"a", "b"}
    held.close()
    await until(lambda: server.loaded == {"a"})
    assert (await server.ask("b")).status_code == 200
    chore.cancel()
