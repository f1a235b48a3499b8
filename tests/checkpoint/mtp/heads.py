"""What the tests of MTP heads share."""

import torch
from safetensors.torch import load_file, save_file

from spanwise.checkpoint.model import read_checkpoint
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.config import LoadOptions
from spanwise.runtime.mtp import read_head
from support.mtp import save_with_head, tiny_base

TOKENS = 7


@torch.no_grad()
def saved(folder, model="qwen3_5_text", **options):
    """Norms and biases are random too, so that a wrong one shows. Returns the model and its head."""
    model = tiny_base(model) if isinstance(model, str) else model
    head = MtpHead.for_model(model)
    for tensor in (*model.state_dict().values(), *head.state_dict().values()):
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    save_with_head(folder, model, head, **options)
    return model, head


def checkpoint_at(path, **options):
    return read_checkpoint(path, LoadOptions(**options))


def loaded(path, **options):
    checkpoint = checkpoint_at(path, **options)
    return read_head(checkpoint, checkpoint.skeleton("float32"), torch.device("cpu"))


def inputs_for(head):
    generator = torch.Generator().manual_seed(0)
    sizes = head.state_size, head.config.hidden_size
    return *(torch.randn(1, TOKENS, size, generator=generator) for size in sizes), torch.arange(TOKENS)[None]


@torch.no_grad()
def output_of(head):
    return head(*inputs_for(head))[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def edit(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, {"format": "pt"})
