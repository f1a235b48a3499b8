"""Starts `spanwise serve` on a free port of this machine, for benchmarks and tests."""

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


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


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
    def worker(self):
        return psutil.Process(self.process.pid).children()[0]

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"}).text
        return float(re.search(rf"(?m)^spanwise_{re.escape(name)} (\S+)", text)[1])


@contextmanager
def serving(model, *flags, key=None):
    command = [sys.executable, "-m", "spanwise", "serve", model, "--port", "0", "--name", "model", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*map(str, command), *(["--api-key", key] if key else [])], stderr=log)
        server = Server(process, Path(log.name), key=key or "none")

        def started():
            assert process.poll() is None, server.log.read_text()
            found = re.search(r"(http://\S+)/v1", server.log.read_text())
            return found and is_healthy(found[1]) and found[1]

        try:
            server.url = wait_for(started)
            yield server
        finally:
            process.kill()
            process.wait()
