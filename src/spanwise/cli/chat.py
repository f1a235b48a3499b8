"""`spanwise chat`: its flags, and starting the engine."""

from dataclasses import replace
from typing import Annotated

from spanwise.cli.command import Debug, flag
from spanwise.cli.flags import ChatTemplate, Model, Simulation, simulated_in_children
from spanwise.cli.option_flags import LoadFlags, SamplingFlags
from spanwise.distributed.launch import running_engine
from spanwise.engine.config import EngineConfig
from spanwise.findings import refusal
from spanwise.tuning.lookup import with_tuned_layout
from spanwise.utils.terminal import show, tell


def chat(
    *,
    model: Model,
    prompt: Annotated[str | None, flag("Chat", "Answer this and exit.", metavar="TEXT")] = None,
    image: Annotated[
        list[str] | None,
        flag("Chat", "A picture for the first message. Repeatable; --images follows their number.", metavar="FILE"),
    ] = None,
    system: Annotated[str | None, flag("Chat", "The system prompt.", metavar="TEXT")] = None,
    template: ChatTemplate,
    sampling: SamplingFlags,
    options: LoadFlags,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Talk to a model. In the chat, /help lists the commands."""
    from spanwise.cli.conversation import Conversation
    from spanwise.frontend.images import read_image

    options.require_one_replica("spanwise chat")
    images = [read_image(path) for path in image or ()]
    if prompt is not None and not prompt.strip() and not images:
        raise refusal("usage", "--prompt is empty.")
    if options.images is None and len(images) > 1:
        options = replace(options, images=len(images))
    config = EngineConfig(model, options, template, needs_template=True, needs_images=bool(images), debug=debug)
    with (
        simulated_in_children(simulation),
        running_engine(with_tuned_layout(config, show, audience="one user"), show) as engine,
    ):
        model_info = engine.wait_until_ready()
        tell(f"{model}: {model_info.placement}.")
        conversation = Conversation(engine, sampling, system, images, model_info.max_images > 0)
        if prompt is None:
            conversation.run()
        else:
            conversation.ask(prompt)
