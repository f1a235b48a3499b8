"""`spanwise chat`: its flags, and starting the engine."""

from contextlib import closing
from dataclasses import replace
from typing import Annotated

from spanwise.cli.command import Debug, Flags
from spanwise.cli.conversation import Conversation
from spanwise.cli.display import show, tell
from spanwise.cli.flags import LoadOptions, Model, Simulation, flag, simulated_in_children
from spanwise.engine.images import read_image
from spanwise.engine.messages import Sampling
from spanwise.engine.supervisor import Engine, Job
from spanwise.engine.templates import BUILT_IN, find_template
from spanwise.findings import refusal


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


def chat(
    *,
    model: Model,
    prompt: Annotated[str | None, flag("Chat", "Answer this and exit.")] = None,
    image: Annotated[list[str] | None, flag("Chat", "A picture for the first message.", metavar="FILE")] = None,
    system: Annotated[str | None, flag("Chat", "The system prompt.")] = None,
    chat_template: Annotated[
        str | None,
        flag("Chat", f"{', '.join(BUILT_IN)} or a Jinja file.", "--chat-template", "--conv-template", metavar="NAME"),
    ] = None,
    sampling: Annotated[Sampling, Flags(_sampling)],
    options: LoadOptions,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Talk to a model. In the chat, /help lists the commands."""
    images = [read_image(path) for path in image or ()]
    if prompt is not None and not prompt.strip() and not images:
        raise refusal("usage", "--prompt is empty.")
    template = find_template(chat_template) if chat_template else None
    if options.images is None and len(images) > 1:
        options = replace(options, images=len(images))
    job = Job(model, options, template, needs_images=bool(images), debug=debug)
    with simulated_in_children(simulation), closing(Engine(job, show)) as engine:
        ready = engine.start()
        tell(f"{model}: {ready.placement}.")
        conversation = Conversation(engine, sampling, system, images, ready.takes_images)
        if prompt is None:
            conversation.run()
        else:
            conversation.ask(prompt)
