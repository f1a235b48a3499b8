import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from spanwise import SpanwiseError
from spanwise.server import pictures, planner_client
from spanwise.server.origins import as_origin


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(b"x" * (99 if self.path == "/large" else 3))
            while self.path == "/slow" and not ended.wait(0.1):
                self.wfile.write(b"x")

    visits, ended = [], threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}", visits
        ended.set()
        server.shutdown()


def test_nothing_local_is_fetched(site, red_circle):
    url, visits = site
    for address, allowed, said in (
        (url, False, "data URL"),
        (url, True, "private"),
        (red_circle.as_uri(), True, "only http"),
    ):
        with pytest.raises(SpanwiseError, match=said):
            pictures.picture_at(address, allowed)
    assert visits == []
    assert not any(map(pictures.is_public, ["10.0.0.1", "::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "fe80::1"]))


def test_fetching_has_limits(site, monkeypatch):
    url, _ = site
    for name, value in {"is_public": lambda address: True, "MAX_BYTES": 50}.items():
        monkeypatch.setattr(pictures, name, value)
    assert pictures.picture_at(f"{url}/moved", True) == b"xxx"
    with pytest.raises(SpanwiseError, match="over 50 B"):
        pictures.picture_at(f"{url}/large", True)
    monkeypatch.setattr(pictures, "MAX_SECONDS", 0.5)  # only now: on a busy machine, any fetch may take that long
    with pytest.raises(SpanwiseError, match="took over"):
        pictures.picture_at(f"{url}/slow", True)


@pytest.mark.parametrize("site", ["*", "null", "example.org", "https://*.example.org", "https://example.org/chat"])
def test_an_origin_is_one_site(site):
    with pytest.raises(SpanwiseError, match="doesn't name one site"):
        as_origin(site)


def test_a_planner_that_was_killed_between_questions_is_replaced(monkeypatch):
    children = [Mock(**{"receive.side_effect": each}) for each in (["one", EOFError], ["two", EOFError], [EOFError])]
    monkeypatch.setattr(planner_client, "ChildProcess", Mock(side_effect=children))
    planner = planner_client.PlannerClient(debug=False)
    assert [planner.gpus(), planner.gpus()] == ["one", "two"]
    with pytest.raises(SpanwiseError, match="crashed"):
        planner.gpus()
    assert [child.stop.call_count for child in children] == [1, 1, 1]
