"""Whether the engine can prefill a prompt's pictures one at a time. A model's class tells, before loading."""

import inspect
from typing import Any

from spanwise.compat.own_code import is_own_code


def reads_pictures_apart(model: Any) -> bool:
    """Whether each picture can have a step of its own, with the text around it in chunks. The start-up trial checks it.

    A model that can be given its pictures already encoded does no more than put them in place of their placeholder
    tokens. For any other, a prompt is prefilled in one step up to the end of its last picture.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT's wrapper
    kind, config = type(model), model.config
    takes_features = "mm_encoder_outputs" in inspect.signature(kind.forward).parameters
    has_placeholder = isinstance(getattr(config, "image_token_id", None), int)
    return takes_features and has_placeholder and not config.is_encoder_decoder and not is_own_code(kind)
