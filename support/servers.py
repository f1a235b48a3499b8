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


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def end(process):
    """With its children, since torchrun's outlive it."""
    with suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _is_worker(process):
    with suppress(psutil.NoSuchProcess):
        names = process.name(), *(each.removeprefix("spanwise.") for each in process.cmdline()[2:3])
        return any(name.startswith(("engine_process", "distributed.wor")) for name in names)


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").status_code == 200


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""
    key: str = "none"

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=300)

    @property
    def workers(self):
        """In the order in which they started, which for a pipeline is by rank. They are the fork server's children."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        return sorted(filter(_is_worker, family), key=lambda each: (each.create_time(), each.pid))

    @property
    def worker(self):
        return self.workers[0]

    def call(self, path, body=None, **headers):
        """A GET, or with a body a POST."""
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        return httpx.request(
            "GET" if body is None else "POST", self.url + path, json=body, headers=headers, timeout=300
        )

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
    command = [*launcher, "-m", "spanwise", "serve", "--port", "0", *arguments]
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
