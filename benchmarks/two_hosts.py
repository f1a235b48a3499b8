"""A pipeline across two network namespaces, each with its own torchrun, and what becomes of it when things break.

    python -m benchmarks.two_hosts [MODEL]

Needs root and iproute2. It makes its own namespaces, joined by nothing but a veth pair, and removes them.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import openai
from huggingface_hub import snapshot_download

from support.servers import Server, end, is_healthy, serving, wait_for

HOSTS = {f"spanwise-{os.environ.get('HOSTS_ID', os.getpid())}-{number}": f"10.77.0.{number + 1}" for number in (0, 1)}
FIRST, SECOND = HOSTS
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def torchrun(host, folder, log):
    flags = ["--nnodes", "2", "--node-rank", str(list(HOSTS).index(host)), "--master-addr", HOSTS[FIRST]]
    launcher = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", *flags]
    command = [*launcher, "-m", "spanwise", "serve", folder, "--name", "model", "--dtype", "float32"]
    return subprocess.Popen(command, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"})


def answer(server):
    reply = server.client.chat.completions.create(model="model", messages=STORY, max_tokens=24, temperature=0)
    return reply.choices[0].message.content


def survives(server, expected, name, harm, mend):
    stream = server.client.chat.completions.create(model="model", messages=STORY, temperature=0, stream=True)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    harm()
    start = time.monotonic()
    try:
        list(stream)
    except openai.APIError as error:
        print(f"{name}: after {time.monotonic() - start:.1f} s the answer ended with: {error.message}")
        assert "rank 1" in error.message
    else:
        raise AssertionError("the answer went on")
    refused = server.call("/v1/completions", {"prompt": "Hi"})
    assert (refused.status_code, "rank 1" in refused.text) == (503, True)
    time.sleep(20)
    mend()
    start = time.monotonic()
    wait_for(lambda: is_healthy(server.url), seconds=300)
    assert answer(server) == expected
    print(f"{name}: the same answer again, {time.monotonic() - start:.0f} s after the mending", flush=True)


def inside_the_first(folder):
    with serving(folder, "--dtype", "float32") as alone:
        expected = answer(alone)
    with tempfile.NamedTemporaryFile() as log:
        nodes = [torchrun(host, folder, log) for host in HOSTS]
        server = Server(nodes[0], Path(log.name), "http://127.0.0.1:8000")
        try:
            wait_for(lambda: is_healthy(server.url))
            assert answer(server) == expected
            print("two hosts: the single process's answer")

            def link(state):
                return lambda: ip("-n", SECOND, "link", "set", "wire", state)

            def start_again():
                nodes[1] = torchrun(SECOND, folder, log)

            survives(server, expected, "link cut", link("down"), link("up"))
            survives(server, expected, "torchrun killed", lambda: end(nodes[1]), start_again)
            nodes[0].terminate()
            print(f"rank 0 stopped: the other torchrun ended with status {nodes[1].wait(120)}")
        finally:
            print(server.log.read_text(), file=sys.stderr)
            for node in nodes:
                end(node)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    if "HOSTS_ID" in os.environ:
        return inside_the_first(model)
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    with ExitStack() as stack:
        for host in HOSTS:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("link", "add", "wire", "netns", FIRST, "type", "veth", "peer", "wire", "netns", SECOND)
        for host, address in HOSTS.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", host, "link", "set", device, "up")
        command = ["ip", "netns", "exec", FIRST, sys.executable, "-m", __spec__.name, folder]
        return subprocess.run(command, env=os.environ | {"HOSTS_ID": str(os.getpid())}, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
