"""What is asked of the tiny models in gguf_originals.tar.xz, which `benchmarks.gguf_projectors --fixtures` writes.

Each folder there has the files that llama.cpp's converter made of a random model, and that model's own answer.
"""

import torch
from PIL import Image

IDS = torch.arange(3, 67)[None] * 7 % 256  # twice as many as any model's RoPE was trained for


def picture():
    return Image.fromarray((torch.arange(120 * 150 * 3).view(120, 150, 3) ** 2 // 977 % 251).byte().numpy())


def picture_inputs(processor):
    content = [{"type": "image", "image": picture()}, {"type": "text", "text": "What is it?"}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)


@torch.no_grad()
def answer_of(model, inputs=None):
    """The last tokens' logits, without the rows of padding that the converter may cut off."""
    return model(**inputs or {"input_ids": IDS}).logits[0, -2:, :256].cpu().clone()
