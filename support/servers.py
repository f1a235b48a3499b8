"""Starts `spanwise serve` on a free port of this machine, for benchmarks and tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil

from support import preloaded

_TLS = httpx.create_ssl_context()  # each client would spend 30 ms on its own, though it speaks only plain HTTP


def wait_for(condition, seconds=300):
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "gave up waiting"
        time.sleep(min(0.05 + waited / 25, 0.5))  # asking a server twenty times a second takes a quarter of a core
    return found


def end(process):
    """With its children, since torchrun's outlive it."""
    with suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _is_worker(process, log):
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        names = process.name(), *(each.removeprefix("spanwise.") for each in process.cmdline()[2:3])
        is_worker = any(name.startswith(("engine_process", "distributed.wor")) for name in names)
        return is_worker and any(file.path == str(log.resolve()) for file in process.open_files())


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", verify=_TLS).status_code == 200


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""
    key: str = "none"

    @property
    def client(self):
        http = openai.DefaultHttpxClient(verify=_TLS)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=300, http_client=http)

    @property
    def workers(self):
        """In the order in which they started, which for a pipeline is by rank. They write to the server's log."""
        workers = (each for each in psutil.Process().children(recursive=True) if _is_worker(each, self.log))
        return sorted(workers, key=lambda each: (each.create_time(), each.pid))

    @property
    def worker(self):
        return self.workers[0]

    def call(self, path, body=None, **headers):
        """A GET, or with a body a POST."""
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        method = "GET" if body is None else "POST"
        return httpx.request(method, self.url + path, json=body, headers=headers, timeout=300, verify=_TLS)

    def metric(self, name):
        return float(re.search(rf"(?m)^spanwise_{re.escape(name)} (\S+)", self.call("/metrics").text)[1])

    def entry(self, uid):
        return next(each for each in self.call("/api/models").json()["models"] if each["uid"] == uid)

    def settled(self, uid):
        return wait_for(lambda: (entry := self.entry(uid))["status"] != "loading" and entry)

    def launch(self, uid, **settings):
        reply = self.call(f"/api/models/{uid}/launch", settings)
        assert reply.status_code == 202, reply.text
        return self.settled(uid)


def serving(model, *flags, **options):
    return running(model, "--name", "model", *flags, **options)


@contextmanager
def running(*arguments, key=None, env=None, launcher=(sys.executable,), patience=300):
    command = [*launcher, *preloaded.spanwise(), "serve", "--port", "0", *arguments]
    command += ["--api-key", key] if key else []
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*map(str, command)], stderr=log, env=os.environ | (env or {}))
        server = Server(process, Path(log.name), key=key or "none")

        def started():
            assert process.poll() is None, server.log.read_text()
            found = re.search(r"(http://\S+)/v1", server.log.read_text())
            return found and is_healthy(found[1]) and found[1]

        try:
            server.url = wait_for(started, patience)
            yield server
        finally:
            end(process)
