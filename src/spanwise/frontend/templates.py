"""Chat templates for checkpoints that ship none."""

import json
from pathlib import Path

from spanwise.engine.config import Template
from spanwise.findings import refusal, unknown
from spanwise.utils.textfiles import read_text


def _built_in(default_system: str, body: str, *stop: str) -> Template:
    head = (
        "{% set given = messages[0].role == 'system' %}"
        f"{{% set system = messages[0].content if given else {json.dumps(default_system)} %}}"
        "{% set turns = messages[1:] if given else messages %}"
    )
    return Template(head + body, stop, add_special_tokens=True)


BUILT_IN = {
    "vicuna": _built_in(
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
        "{{ system + ' ' }}{% for turn in turns %}"
        "{{ 'USER: ' + turn.content + ' ' if turn.role == 'user' else 'ASSISTANT: ' + turn.content + eos_token }}"
        "{% endfor %}ASSISTANT:",
        "USER:",
    ),
    "llama-2": _built_in(
        "",
        "{% for turn in turns %}{% if turn.role == 'user' %}"
        "{{ '[INST] ' if loop.first else bos_token + '[INST] ' }}"
        "{{ '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if loop.first and system else '' }}"
        "{{ turn.content + ' [/INST]' }}"
        "{% else %}{{ ' ' + turn.content + ' ' + eos_token }}{% endif %}{% endfor %}",
        "[INST]",
    ),
    "alpaca": _built_in(
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.",
        "{{ system + '\\n\\n' }}{% for turn in turns %}{% if turn.role == 'user' %}"
        "{{ '### Instruction:\\n' + turn.content + '\\n\\n' }}"
        "{% else %}{{ '### Response:\\n' + turn.content + eos_token }}{% endif %}{% endfor %}{{ '### Response:\\n' }}",
        "### Instruction:",
    ),
    "chatml": _built_in(
        "",
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
        "{% endfor %}{{ '<|im_start|>assistant\\n' }}",
        "<|im_end|>",
        "<|im_start|>",
    ),
    "plain": _built_in("", "{{ messages | map(attribute='content') | join('\\n') }}"),
}
_FASTCHAT_NAMES = {"vicuna_v1.1": "vicuna", "llama2": "llama-2", "raw": "plain"}


def is_built_in(name: str) -> bool:
    return name.lower() in BUILT_IN | _FASTCHAT_NAMES


def find_template(name_or_path: str) -> Template:
    """A built-in template, or one from a Jinja file or from a JSON file with a `chat_template` field."""
    name = name_or_path.lower()
    if template := BUILT_IN.get(_FASTCHAT_NAMES.get(name, name)):
        return template
    path = Path(name_or_path).expanduser()
    if not path.exists() and not path.suffix and len(path.parts) < 2:
        raise unknown("chat template", name_or_path, BUILT_IN)
    text = read_text(path, "chat template")
    if path.suffix.lower() == ".json":
        try:
            text = json.loads(text)["chat_template"]
        except (ValueError, KeyError, TypeError) as error:
            raise refusal("chat-template", f"{path} is not JSON with a chat_template field.") from error
    if not isinstance(text, str) or "messages" not in text:
        raise refusal("chat-template", f"{path} is not a chat template: it never uses `messages`.")
    return Template(text)
