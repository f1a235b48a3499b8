"""Describes what programs can rely on, as flat facts. A later release may add facts, and must keep every one.

To record a release, run `PYTHONPATH=tests python -m release.surface FOLDER` at its commit.
"""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path

import typer
from typer.testing import CliRunner

import spanwise
import tiny
from spanwise.cli import app
from support.servers import running

LOG = "RuntimeError: FlashAttention only supports Ampere GPUs or newer."
LAUNCH = {
    "gpus": [0, 1],
    "context": 200,
    "batch": 2,
    "images": 0,
    "quantize": None,
    "dtype": "float32",
    "offload": False,
    "chat_template": None,
}
COMPLETION = {
    "model": "tiny",
    "max_tokens": 2,
    "temperature": 1,
    "top_p": 0.9,
    "top_k": -1,
    "min_p": 0.1,
    "seed": 1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.1,
    "logit_bias": {"70": 100},
    "stop": ["zz"],
    "n": 2,
    "user": "me",
    "metadata": {},
    "best_of": 1,
    "echo": False,
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "service_tier": "auto",
    "store": False,
    "suffix": "",
}
CHAT = {
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "tools": [],
    "tool_choice": "none",
    "chat_template_kwargs": {},
    "enable_thinking": False,
    "thinking": {"type": "disabled"},
}
ASKED = {"model": "tiny", "messages": CHAT["messages"]}
OTHER_APIS = {
    "/v1/responses": {"model": "tiny", "input": "Hi", "instructions": "Be brief.", "max_output_tokens": 2},
    "/v1/messages": ASKED | {"system": "Be brief.", "max_tokens": 2, "stop_sequences": ["zz"]},
}
COUNTING = {
    "/v1/messages/count_tokens": ASKED,
    "/tokenize": ASKED,
    "/detokenize": {"model": "tiny", "tokens": [70]},
}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_NAMED_BY_THE_MODEL = ("device_map", "top_logprobs", "claims")  # objects whose keys are data


def library():
    for name in spanwise.__all__:
        exported = getattr(spanwise, name)
        for position, parameter in enumerate(inspect.signature(exported).parameters.values()):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                yield f"{name}({parameter.kind.description})"
                continue
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({place}{parameter.name}{default})"
    yield f"SpanwiseError.findings is a {type(spanwise.SpanwiseError().findings).__name__}"
    with tempfile.TemporaryDirectory() as folder, spanwise.simulate("2xT4") as rig:
        plan = spanwise.plan(tiny.save(folder), gpus="all")
        with spanwise.Engine(folder, context=64, enforce_eager=True) as engine:
            yield from _fields("Engine.generate()", list(engine.generate(["Hi"], max_tokens=2, temperature=0)))
    for name in ("peer_copies", "copies", "flash_calls", "live_memory", "peak_memory"):
        yield f"rig.{name} is a {type(getattr(rig, name)).__name__}"
    for label, value in {"Plan": plan, "Plan.gpus[]": plan.gpus[0]}.items():
        yield from (f"{label}.{name}" for name in _public(value))
    yield from _fields("Plan.as_dict()", json.loads(json.dumps(plan.as_dict())))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{name} argument {position}: {each.name}" for position, each in enumerate(arguments))
        for option in (each for each in command.params if each not in arguments):
            kind = "switch" if option.is_flag else "values" if option.multiple else "value"
            yield from (f"{name} {spelling}: {kind}" for spelling in option.opts)
            if option.envvar:
                yield f"{name} ${option.envvar}"


def command_output():
    def printed(*arguments, **options):
        return json.loads(CliRunner().invoke(app, [*arguments, "--json"], **options).stdout)

    with tempfile.TemporaryDirectory() as folder:
        yield from _fields("plan", printed("plan", tiny.save(folder), "--simulate", "2xT4", "--gpus", "all"))
        yield from _fields("plan, too large", printed("plan", folder, "--simulate", "T4:64KiB"))
    yield from _fields("plan, refused", printed("plan", "./absent"))
    yield from _fields("doctor", printed("doctor", "--simulate", "2xT4", "--fault", "peer-oneway"))
    yield from _fields("explain", printed("explain", input=LOG))


def routes():
    with tempfile.TemporaryDirectory() as folder:
        tiny.save(Path(folder, "tiny"))
        with running("--models-dir", folder, "--simulate", "2xT4") as server:
            yield from _reply(server, "/api/doctor", {"skip_links": True})  # while no GPU is in use
            yield from _reply(server, "/api/models/tiny/plan", LAUNCH)
            yield from _reply(server, "/api/models/tiny/launch", LAUNCH)
            server.settled("tiny")
            for path in ("/", "/health", "/v1/cluster/auth", "/v1/models", "/v1/models/tiny", "/v1/models/absent"):
                yield from _reply(server, path)
            for path, own in (("/v1/chat/completions", CHAT), ("/v1/completions", {"prompt": "Hi", "logprobs": 1})):
                for more in ({}, STREAM, {"temperature": 9}):
                    yield from _reply(server, path, COMPLETION | own | more)
            for path, own in OTHER_APIS.items():
                for more in ({}, {"stream": True}):
                    yield from _reply(server, path, own | {"temperature": 0} | more)
            for path, own in COUNTING.items():
                yield from _reply(server, path, own)
            yield from _reply(server, "/api/explain", {"log": LOG})
            for path in ("/api/models", "/api/machine"):
                yield from _reply(server, path)
            lines = server.call("/metrics").text.splitlines()
            yield from (f"GET /metrics {line}" for line in lines if line.startswith("# TYPE"))
            yield from _reply(server, "/api/models/tiny/stop", {})


def _reply(server, path, body=None):
    reply = server.call(path, body)
    kind = reply.headers["content-type"].partition(";")[0]
    label = f"{reply.request.method} {path} {reply.status_code}"
    yield f"{label} {kind}"
    if kind == "application/json":
        yield from _fields(label, reply.json())
    for line in reply.text.splitlines():
        if line.startswith("data: {"):
            yield from _fields(f"{label} event", json.loads(line.removeprefix("data: ")))


def _fields(path, value):
    if isinstance(value, dict) and not path.removesuffix("[]").endswith(_NAMED_BY_THE_MODEL):
        for name, item in value.items():
            yield from _fields(f"{path} .{name}", item)
    elif isinstance(value, list):
        yield f"{path}: list"
        for item in value:
            yield from _fields(f"{path}[]", item)
    else:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def _public(value):
    return {name for name in (*dir(value), *(field.name for field in dataclasses.fields(value))) if name[0] != "_"}


PARTS = (library, flags, command_output, routes)

if __name__ == "__main__":
    for part in PARTS:
        Path(sys.argv[1], f"{part.__name__}.txt").write_text("".join(f"{fact}\n" for fact in sorted(set(part()))))
