"""`serve --models-dir` over HTTP: sharing the GPUs, coming back after a restart, and the guards."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import tiny
from support.servers import running, wait_for

pytestmark = pytest.mark.slow
FLAGS = ("--simulate", "3xT4:8MiB", "--gpus", "0,1", "--fault", "peer-zeros")


def answer(server, model, **options):
    bias = {tiny.byte_tokenizer().encode("a")[0]: 100}
    return server.client.completions.create(model=model, logit_bias=bias, **{"prompt": "Hi", "max_tokens": 3} | options)


def killed_as_it_loads(server, uid):
    """Its entry, on a server that has one other worker. If the load ends before the kill, it is tried again."""
    others = set(wait_for(lambda: server.workers))
    while True:
        server.call(f"/api/models/{uid}/launch", {})
        wait_for(lambda: set(server.workers) - others).pop().kill()
        if "placement" not in (entry := server.settled(uid)):
            return entry
        server.call(f"/api/models/{uid}/stop", {})


def test_models_share_the_gpus_fail_alone_and_come_back(tmp_path, llama_folder):
    for name in ("acme/one", "two", "three"):
        shutil.copytree(llama_folder, tmp_path / name)
    with running("--models-dir", tmp_path, *FLAGS) as server, ThreadPoolExecutor() as threads:
        assert server.call("/v1/cluster/auth").json() == {"auth": False}
        defaults = server.call("/api/models").json()["defaults"]
        assert (defaults["gpus"], defaults["images"], defaults["dtype"]) == (None, 4, "auto")
        large = {"gpus": [0], "batch": 12}
        alone = server.call("/api/models/two/plan", large).json()
        assert alone["fits"]
        assert "no GPU 2" in server.call("/api/models/two/plan", {"gpus": [2]}).json()["detail"]
        rivals = {
            uid: threads.submit(server.call, f"/api/models/{uid}/launch", large) for uid in ("acme--one", "three")
        }
        outcomes = {each.result().status_code: uid for uid, each in rivals.items()}
        assert outcomes.keys() == {202, 422}
        first, loser = outcomes[202], outcomes[422]
        assert server.entry(loser)["findings"][0]["cause"] == "out-of-memory"
        share, beside = alone["gpus"][0], server.call("/api/models/two/plan", large).json()["gpus"][0]
        taken = share["weights"] + share["cache"] + share["activations"] + share["reserve"]
        assert beside["available"] == share["available"] - taken

        (tmp_path / loser.replace("--", "/") / "tokenizer.json").unlink()
        assert "tokenizer" in server.call(f"/api/models/{loser}/plan", {}).json()["findings"][0]["message"]

        assert "tokenizer" in server.entry(loser)["damage"]  # which only a plan finds

        assert killed_as_it_loads(server, "two")["findings"][0]["cause"] == "worker-died"
        wait_for(lambda: server.call("/api/machine").json()["gpus"][1]["claims"] == {})
        assert server.settled(first)["status"] == "ready"
        assert answer(server, first).choices[0].text == "aaa"

        assert server.launch("two", context=100)["placement"] == "float32 on GPU 1"
        assert server.call("/api/models/two/launch", {}).status_code == 400
        assert [model.id for model in server.client.models.list()] == [first, "two"]  # the third is damaged
        assert server.call("/v1/completions", {"prompt": "Hi"}).status_code == 400  # which of the two?
        assert server.metric('ready{model="two"}') == 1

    (tmp_path / "two").rename(tmp_path / ".away")
    with running("--models-dir", tmp_path, *FLAGS) as server:
        assert (server.entry("two")["status"], server.entry(loser)["status"]) == ("failed", "stopped")
        assert server.settled(first)["settings"] == large
        lasting = {"prompt": ["Hi"] * 8, "n": 16, "max_tokens": 250}  # so that the stop can't be late
        stream = answer(server, first.removeprefix("acme--"), stream=True, **lasting)
        next(stream)
        assert server.call(f"/api/models/{first}/stop", {}).json()["status"] == "stopped"
        with pytest.raises(openai.APIError, match="was stopped") as stopped:
            list(stream)
        assert stopped.value.code == "model-stopped"
        assert server.call("/api/machine").json()["gpus"][0]["claims"] == {}
    kept = json.loads((tmp_path / ".spanwise-state.json").read_text())
    assert kept == {"version": 1, "launches": [{"uid": "two", "settings": {"context": 100}}]}


@pytest.mark.cold
def test_configured_models_load_on_demand_and_leave_when_idle(tmp_path, llama_folder):
    (config := tmp_path / "models.yaml").write_text(
        f"""
        models:
          piped: {{model: {llama_folder}, stages: 2, aliases: [gpt-5], sampling: {{stop: aa}}}}
          plain: {{model: {llama_folder}, gpus: [1], speculate: ngram}}
        """
    )
    flags = ("--simulate", "2xT4", "--max-memory", "600MiB", "--enforce-eager", "--idle-unload", "3")
    cache = {"SPANWISE_CACHE": str(tmp_path / "cache")}
    with running("--config", config, *flags, env=cache) as server, ThreadPoolExecutor() as threads:
        assert [model.id for model in server.client.models.list()] == ["piped", "plain"]
        asking = threads.submit(answer, server, "gpt-5")  # its workers may be gone soon after it has returned
        stages = wait_for(lambda: len(workers := server.workers) == 2 and workers)
        assert {each.parent().ppid() for each in stages} == {server.process.pid}  # the fork server
        assert asking.result().choices[0].finish_reason == "stop"
        assert "".join(chunk.choices[0].text for chunk in answer(server, "plain", stream=True)) == "aaa"
        assert [each.is_running() for each in stages] == [False, False]
        wait_for(lambda: server.entry("plain")["status"] == "stopped")
        wait_for(lambda: [gpu["claims"] for gpu in server.call("/api/machine").json()["gpus"]] == [{}, {}])
        remembered = set(tmp_path.glob("cache/measurements/*"))
        assert answer(server, "plain").choices[0].text == "aaa"
        assert set(tmp_path.glob("cache/measurements/*")) == remembered != set()
        assert "piped is ready: float32 in 2 stages" in server.log.read_text()
        assert "imports them again" not in server.log.read_text()
        assert "plain is unloaded, after 3 idle seconds." in server.log.read_text()
        assert re.search(
            r"POST /v1/completions status=200 model=plain prompt=\d+ cached=0 new=3 ttft=", server.log.read_text()
        )


@pytest.mark.parametrize("key", [None, "secret"])
def test_the_guards(tmp_path, llama_folder, key):
    shutil.copytree(llama_folder, tmp_path / "models" / "inside")
    shutil.copytree(llama_folder, tmp_path / "outside")
    (tmp_path / "models" / "link").symlink_to(tmp_path / "outside")
    with running("--models-dir", tmp_path / "models", key=key) as server:
        for uid in ("link", "..%2Foutside", "%2E%2E", str(tmp_path / "outside").replace("/", "%2F"), "gpt2"):
            for action in ("plan", "launch"):
                assert server.call(f"/api/models/{uid}/{action}", {}).status_code == 404
        for name, value in {"trust_remote_code": True, "tokenizer": "/", "chat_template": "../outside/x.jinja"}.items():
            refused = server.call("/api/models/inside/launch", {name: value})
            assert (refused.status_code, name in refused.json()["detail"]) == (400, True)

        for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
            assert server.call("/api/models/inside/launch", {}, **headers).status_code == 403
        assert server.call("/api/models", Origin=server.url).status_code == 200
        assert server.call("/api/models", Host="other.test").status_code == (200 if key else 403)
        for path in ("models/inside/launch", "models/inside/stop", "doctor", "explain") if key else ():
            assert httpx.post(f"{server.url}/api/{path}", timeout=None).status_code == 401
        assert httpx.get(f"{server.url}/api/models", timeout=None).status_code == (401 if key else 200)
        assert httpx.get(f"{server.url}/page/..%2Fauth.py", timeout=None).status_code in (401, 404)
        assert server.entry("inside")["status"] == "stopped"
