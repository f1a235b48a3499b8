"""The flags that several commands have, other than the load options and the sampling settings."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from spanwise.cli.command import Flags, flag
from spanwise.engine.config import Template
from spanwise.findings import SpanwiseError, refusal
from spanwise.frontend.templates import BUILT_IN, find_template
from spanwise.simulator.config import FAULTS, SimulatorConfig
from spanwise.utils.terminal import tell

MODEL_HELP = "A Hub name, a folder, a GGUF file or REPO:Q4_K_M."


def _model_if_any(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP, metavar="MODEL")] = None,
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
    return refusal(
        "usage", "name one model.", "give a Hub name, a folder or a GGUF file, as MODEL or with --model-path"
    )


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
    real_kernels: Annotated[
        bool, flag("Simulator", "Run the Triton kernels in Triton's interpreter. Slow.", "--real-kernels")
    ] = False,
) -> SimulatorConfig | None:
    if simulate is None and (fault or with_flash_attn or real_kernels):
        given = f"--fault {fault[0]}" if fault else "--with-flash-attn" if with_flash_attn else "--real-kernels"
        raise refusal("usage", f"{given} needs virtual GPUs.", "add --simulate 2xRTX4090")
    return None if simulate is None else SimulatorConfig.parse(simulate, fault or (), with_flash_attn, real_kernels)


@contextmanager
def simulated_in_children(config: SimulatorConfig | None) -> Iterator[None]:
    if config is None:
        yield
        return
    tell(f"Simulated GPUs: {config}.")
    with config.exported():
        yield


Model = Annotated[str, Flags(_model)]
ModelIfAny = Annotated[str | None, Flags(_model_if_any)]
Simulation = Annotated[SimulatorConfig | None, Flags(_simulation)]
ChatTemplate = Annotated[Template | None, Flags(_template)]
