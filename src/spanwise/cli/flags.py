"""The flags that several commands have."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from spanwise.cli.command import Flags
from spanwise.cli.display import tell
from spanwise.cli.map_file import read_device_map
from spanwise.engine.messages import Sampling
from spanwise.engine.templates import BUILT_IN, Template, find_template
from spanwise.findings import SpanwiseError, refusal
from spanwise.options import GpuChoice, MemoryLimits, Options
from spanwise.simulator.setup import FAULTS, Setup


def flag(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


def _model_if_any(
    model: Annotated[str | None, typer.Argument(help="A Hub name or a local folder.", metavar="MODEL")] = None,
    model_path: Annotated[str | None, flag("From FastChat", "The same as MODEL.", metavar="MODEL")] = None,
) -> str | None:
    if model is not None and model_path is not None:
        raise _not_one_model()
    return model_path if model is None else model


@functools.wraps(_model_if_any)
def _model(**given: str | None) -> str:
    if (model := _model_if_any(**given)) is None:
        raise _not_one_model()
    return model


def _not_one_model() -> SpanwiseError:
    return refusal("usage", "name one model.", "give a Hub name or a folder, as MODEL or with --model-path")


def _options(
    gpus: Annotated[
        str | None, flag("Placement", "0,1 or all. Default: the fewest that are enough.", metavar="LIST")
    ] = None,
    num_gpus: Annotated[int | None, flag("From FastChat", "Use the first N GPUs.", metavar="N")] = None,
    max_memory: Annotated[
        str | None,
        flag("Placement", "20GiB on each GPU, or 0=20GiB,1=8GiB.", "--max-memory", "--max-gpu-memory", metavar="SIZE"),
    ] = None,
    context: Annotated[int | None, flag("Placement", "Tokens of prompt and answer together.", metavar="N")] = None,
    batch: Annotated[int, flag("Placement", "Sequences to leave room for. Default: 1.", metavar="N")] = 1,
    images: Annotated[int | None, flag("Placement", "Pictures in a prompt. Default: 1.", metavar="N")] = None,
    links: Annotated[
        str, flag("Placement", "host, or direct: test the links, and use those that pass.", metavar="ROUTE")
    ] = "host",
    offload: Annotated[bool, flag("Placement", "Run the blocks that don't fit on the CPU.", "--offload")] = False,
    device_map: Annotated[str | None, flag("Placement", "Your own map, checked and made safe.", metavar="FILE")] = None,
    quantize: Annotated[str | None, flag("Model", "8bit or 4bit, through bitsandbytes.", metavar="BITS")] = None,
    load_8bit: Annotated[bool, flag("From FastChat", "The same as --quantize 8bit.", "--load-8bit")] = False,
    attention: Annotated[str, flag("Model", "auto, flash, sdpa or eager.", metavar="NAME")] = "auto",
    max_tiles: Annotated[int | None, flag("Model", "The most tiles that a picture is cut into.", metavar="N")] = None,
    adapter: Annotated[str | None, flag("Model", "A PEFT adapter to put on top.", metavar="PATH")] = None,
    dtype: Annotated[str, flag("Model", "auto, bfloat16, float16 or float32.", metavar="NAME")] = "auto",
    tokenizer: Annotated[str | None, flag("Model", "Take the tokenizer from here.", metavar="PATH")] = None,
    revision: Annotated[str | None, flag("Model", "A branch, tag or commit on the Hub.", metavar="NAME")] = None,
    trust_remote_code: Annotated[bool, flag("Model", "Run the model's own code.", "--trust-remote-code")] = False,
) -> Options:
    return Options.of(
        gpus=_gpus(gpus, num_gpus),
        max_memory=_limits(max_memory),
        context=context,
        batch=batch,
        images=images,
        links=links,
        offload=offload,
        device_map=read_device_map(device_map) if device_map else None,
        quantize=quantize or ("8bit" if load_8bit else None),
        attention=attention,
        max_tiles=max_tiles,
        adapter=adapter,
        dtype=dtype,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
        **{"revision": revision} if revision else {},
    )


def _gpus(listed: str | None, count: int | None) -> GpuChoice:
    if count is not None and count < 1:
        raise refusal("usage", f"--num-gpus must be at least 1, not {count}.")
    if listed is None:
        return None if count is None else list(range(count))
    if listed.strip().lower() == "all":
        return "all"
    try:
        indices = [int(index.removeprefix("cuda:")) for index in listed.replace(",", " ").split()]
    except ValueError:
        raise refusal("usage", f"--gpus takes indices such as 0,1 or the word all, not {listed!r}.") from None
    if count is not None and count > len(indices):
        raise refusal("usage", f"--num-gpus is {count}, but --gpus lists only {listed}.")
    return indices[:count]


def _limits(text: str | None) -> MemoryLimits:
    if text is None or not {"=", ":"} & set(text):
        return text
    pairs = (entry.replace("=", ":").rpartition(":") for entry in text.split(","))
    return {gpu.strip(): size for gpu, _, size in pairs}


def _sampling(
    max_new_tokens: Annotated[int, flag("Sampling", "The longest answer. Default: 512.", metavar="N")] = 512,
    temperature: Annotated[float | None, flag("Sampling", "0 always takes the likeliest token.")] = None,
    top_p: Annotated[float | None, flag("Sampling", "Keep the likeliest tokens up to this share.")] = None,
    top_k: Annotated[int | None, flag("Sampling", "Keep this many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, flag("Sampling", "Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, flag("Sampling", "Above 1 discourages repeats.")] = None,
    seed: Annotated[int | None, flag("Sampling", "Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, flag("Sampling", "End an answer at this text. Repeatable.")] = None,
) -> Sampling:
    return Sampling(max_new_tokens, temperature, top_p, top_k, min_p, repetition_penalty, seed, tuple(stop or ()))


def _template(
    chat_template: Annotated[
        str | None,
        flag("Model", f"{', '.join(BUILT_IN)} or a Jinja file.", "--chat-template", "--conv-template", metavar="NAME"),
    ] = None,
) -> Template | None:
    return find_template(chat_template) if chat_template else None


def _simulation(
    simulate: Annotated[
        str | None, flag("Simulator", "Virtual GPUs: 2xRTX4090, A100,2xT4 or 2xRTX4090:400MiB.", metavar="CARDS")
    ] = None,
    fault: Annotated[list[str] | None, flag("Simulator", f"Repeatable: {', '.join(FAULTS)}.", metavar="NAME")] = None,
    with_flash_attn: Annotated[bool, flag("Simulator", "Present a flash_attn package.", "--with-flash-attn")] = False,
) -> Setup | None:
    if simulate is None and (fault or with_flash_attn):
        given = f"--fault {fault[0]}" if fault else "--with-flash-attn"
        raise refusal("usage", f"{given} needs virtual GPUs.", "add --simulate 2xRTX4090")
    return None if simulate is None else Setup.parse(simulate, fault or (), with_flash_attn)


@contextmanager
def simulated_in_children(setup: Setup | None) -> Iterator[None]:
    if setup is None:
        yield
        return
    tell(f"Simulated GPUs: {setup}.")
    with setup.exported():
        yield


Model = Annotated[str, Flags(_model)]
ModelIfAny = Annotated[str | None, Flags(_model_if_any)]
LoadOptions = Annotated[Options, Flags(_options)]
Simulation = Annotated[Setup | None, Flags(_simulation)]
SamplingOptions = Annotated[Sampling, Flags(_sampling)]
ChatTemplate = Annotated[Template | None, Flags(_template)]
