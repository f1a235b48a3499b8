"""`spanwise chat`: its flags, and starting the engine."""

from contextlib import closing
from dataclasses import replace
from typing import Annotated

from spanwise.cli.command import Debug
from spanwise.cli.conversation import Conversation
from spanwise.cli.display import show, tell
from spanwise.cli.flags import (
    ChatTemplate,
    LoadOptions,
    Model,
    SamplingOptions,
    Simulation,
    flag,
    simulated_in_children,
)
from spanwise.engine.images import read_image
from spanwise.engine.supervisor import Engine, Job
from spanwise.findings import refusal


def chat(
    *,
    model: Model,
    prompt: Annotated[str | None, flag("Chat", "Answer this and exit.")] = None,
    image: Annotated[list[str] | None, flag("Chat", "A picture for the first message.", metavar="FILE")] = None,
    system: Annotated[str | None, flag("Chat", "The system prompt.")] = None,
    template: ChatTemplate,
    sampling: SamplingOptions,
    options: LoadOptions,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Talk to a model. In the chat, /help lists the commands."""
    images = [read_image(path) for path in image or ()]
    if prompt is not None and not prompt.strip() and not images:
        raise refusal("usage", "--prompt is empty.")
    if options.images is None and len(images) > 1:
        options = replace(options, images=len(images))
    job = Job(model, options, template, needs_template=True, needs_images=bool(images), debug=debug)
    with simulated_in_children(simulation), closing(Engine(job, show)) as engine:
        ready = engine.wait_until_ready()
        tell(f"{model}: {ready.placement}.")
        conversation = Conversation(engine, sampling, system, images, ready.most_images > 0)
        if prompt is None:
            conversation.run()
        else:
            conversation.ask(prompt)
