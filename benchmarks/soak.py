"""A thousand requests, a tenth of them malformed or abandoned: does memory stay flat, and does anything get stuck?

python -m benchmarks.soak MODEL
"""

import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from support.servers import serving, wait_for


def main(model):
    with serving(model, "--dtype", "float32") as server, httpx.Client(base_url=server.url, timeout=300) as client:

        def send(number):
            chance = random.Random(number)
            text = "".join(chance.choices("abc def", k=chance.randint(1, 60)))
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": chance.randint(1, 12)}
            if number % 20 == 0:
                bad = chance.choice([b"{", b'{"messages": []}', b'{"messages": [{"role": "user"}], "n": -1}'])
                return client.post(
                    "/v1/chat/completions", content=bad, headers={"Content-Type": "application/json"}
                ).status_code
            if number % 20 == 10:
                with client.stream(
                    "POST", "/v1/chat/completions", json=body | {"stream": True, "max_tokens": 150}
                ) as reply:
                    next(reply.iter_lines())
                return "abandoned"
            return client.post("/v1/chat/completions", json=body).status_code

        for start in range(0, 1000, 200):
            with ThreadPoolExecutor(16) as threads:
                outcomes = Counter(threads.map(send, range(start, start + 200)))
            wait_for(lambda: server.metric("running") + server.metric("waiting") == 0, seconds=10)
            sizes = [each.memory_info().rss / 2**20 for each in (psutil.Process(server.process.pid), server.worker)]
            print(f"after {start + 200}: {dict(outcomes)}; server {sizes[0]:.1f} MiB, worker {sizes[1]:.1f} MiB")


if __name__ == "__main__":
    main(sys.argv[1])
