import io
import re

import pytest
from PIL import Image
from transformers import AutoProcessor, Qwen2VLImageProcessor

import tiny
from spanwise import SpanwiseError
from spanwise.compat.families.family import Family
from spanwise.config import SamplingParams
from spanwise.engine.events import ModelInfo
from spanwise.engine.request import Media, Message, Request
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.repairs.rewrites import with_fewer_system_messages
from spanwise.frontend.templates import find_template
from spanwise.protocol.data_urls import from_data_url
from spanwise.protocol.requests import ChatCompletionRequest
from support.engines import as_inputs

CHAT = [
    Message.of("system", "Be brief."),
    Message.of("user", "A"),
    Message.of("assistant", "B"),
    Message.of("user", "C"),
]


def rendered(messages, template=None, tokenizer=None):
    tokenizer = tokenizer or tiny.byte_tokenizer()
    return tokenizer.decode(InputProcessor("tiny", tokenizer, template).encode(messages).inputs["input_ids"][0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vicuna_v1.1", "Be brief. USER: A ASSISTANT: B</s>USER: C ASSISTANT:"),
        ("Llama-2", "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST]"),
        ("alpaca", "Be brief.\n\n### Instruction:\nA\n\n### Response:\nB</s>### Instruction:\nC\n\n### Response:\n"),
        ("plain", "Be brief.\nA\nB\nC"),
        (
            "chatml",
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nA<|im_end|>\n"
            "<|im_start|>assistant\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_built_in_templates(name, expected):
    assert rendered(CHAT, find_template(name), tiny.byte_tokenizer(None, eos_token="</s>")) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "my template.jinja"
    path.write_bytes("é\r\n{{ messages[-1].content }}".encode(encoding))
    assert rendered(CHAT[-1:], find_template(str(path))) == "é\nC"


@pytest.mark.parametrize(("template", "named"), [(None, "--chat-template"), ("{% for m in messages %}", "failed")])
def test_a_missing_or_broken_template_is_refused(template, named):
    with pytest.raises(SpanwiseError, match=named):
        InputProcessor("tiny", tiny.byte_tokenizer(template), None).require_template()


def test_a_template_without_a_system_role_still_gets_the_text():
    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}[{{ m.content }}]{% endfor %}"
    assert rendered(CHAT, tokenizer=tiny.byte_tokenizer(template)) == "[Be brief.\n\nA][B][C]"


def test_a_full_context_drops_whole_turns_and_keeps_the_system_prompt():
    tokenizer = tiny.byte_tokenizer()
    input_processor = InputProcessor("tiny", tokenizer, None)
    request = Request(tuple(CHAT), SamplingParams(max_new_tokens=4), drops_old_turns=True)
    assert input_processor.process(request, served_context=100).dropped_turns == 0
    prompt = input_processor.process(request, served_context=60)
    assert prompt.dropped_turns == 1
    assert tokenizer.decode(prompt.inputs["input_ids"][0]) == rendered([CHAT[0], CHAT[3]])
    with pytest.raises(SpanwiseError, match="context-overflow"):
        input_processor.process(request, served_context=20)


def test_as_few_turns_are_dropped_as_leave_room_and_the_template_keeps_its_arguments():
    tokenizer = tiny.byte_tokenizer("{{ flavour }}" + tiny.CHATML)
    input_processor = InputProcessor("tiny", tokenizer, None)
    messages = [Message.of(role, "x" * (n % 7)) for n in range(20) for role in ("user", "assistant")][:-1]
    request = Request(tuple(messages), SamplingParams(max_new_tokens=4), {"flavour": "mint"}, drops_old_turns=True)
    lengths = [input_processor.encode(messages[2 * n :], {"flavour": "mint"}).length for n in range(20)]
    for dropped, length in enumerate(lengths):
        prompt = input_processor.process(request, served_context=length + 4)
        assert (prompt.dropped_turns, prompt.length) == (dropped, length)
    assert input_processor.process(request, served_context=lengths[-1] + 1).dropped_turns == 19


@pytest.mark.slow
def test_texts_and_pictures_reach_the_model_in_their_order(red_circle):
    picture = tiny.picture_part(red_circle.read_bytes())
    content = [{"type": "text", "text": "Before"}, picture, {"type": "text", "text": "After"}, picture]
    request = ChatCompletionRequest(model="model", messages=[{"role": "user", "content": content}])
    processor = AutoProcessor.from_pretrained(tiny.SMOLVLM, do_image_splitting=False)
    model = ModelInfo("CPU", served_context=8192, max_images=2, has_template=True, takes_tools=False)
    [sent] = request.engine_requests(model, SamplingParams(), from_data_url)
    ids = InputProcessor("smolvlm", processor, None).encode(sent.prompt).inputs["input_ids"][0]
    assert re.findall("Before|After|<global-img>", processor.decode(ids)) == [
        "Before",
        "<global-img>",
        "After",
        "<global-img>",
    ]


def test_a_text_far_too_long_is_not_tokenized_whole():
    with pytest.raises(SpanwiseError, match=r"context-overflow.*over 65,536 tokens"):
        InputProcessor("tiny", tiny.byte_tokenizer(), None).process(Request("a" * 10**6, SamplingParams()), 100)


def test_whatever_a_template_raises_is_the_request_s_fault():
    tokenizer = tiny.byte_tokenizer("{{ 1 / messages[0].content | length }}")
    with pytest.raises(SpanwiseError, match=r"chat-template.*ZeroDivisionError"):
        rendered([Message.of("user", "")], tokenizer=tokenizer)


def test_a_picture_that_the_processor_refuses_is_the_request_s_fault(red_circle):
    class Processor:
        tokenizer, image_processor, chat_template = tiny.byte_tokenizer(), None, None

        def __call__(self, text, images=None, **options):
            if images:
                raise ValueError("absolute aspect ratio must be smaller than 200")
            return self.tokenizer(text, **options)

    with pytest.raises(SpanwiseError, match=r"error\[image\].*aspect ratio"):
        InputProcessor("tiny", Processor(), None).encode([Message.of("user", "A", [red_circle.read_bytes()])])


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (3000, 2)])
def test_a_speck_or_a_sliver_is_answered(size):
    class Processor:
        tokenizer, image_processor, chat_template = tiny.byte_tokenizer(), Qwen2VLImageProcessor(), None
        image_token = "<pad>"

        def __call__(self, text, images=None, **options):
            return {**self.tokenizer(text, **options), **(self.image_processor(images[0]) if images else {})}

    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    prompt = InputProcessor("tiny", Processor(), None).encode([Message.of("user", "A", [file.getvalue()])])
    assert len(prompt.inputs["pixel_values"]) > 0


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("{{ raise_exception('only first') }}", "system:A user:B\n\nC assistant:D user:E\n\nF "),
        ("", "system:A user:B\n\nC assistant:D user:E\n\nF "),
        ("system:{{ m.content | lower }} ", "system:A user:B system:c assistant:D system:e user:F "),
    ],
)
def test_a_later_system_message_reaches_the_model(later, expected):
    turn = (
        "{% if m.role == 'system' and not loop.first %}" + later + "{% else %}{{ m.role }}:{{ m.content }} {% endif %}"
    )
    inputs = InputProcessor("tiny", tiny.byte_tokenizer(f"{{% for m in messages %}}{turn}{{% endfor %}}"), None)
    roles = ("system", "user", "system", "assistant", "system", "user")
    assert inputs.encode([*map(Message.of, roles, "ABCDEF")]).text == expected


def test_results_that_a_template_ignores_reach_the_model_and_so_does_a_system_message_that_is_quoted():
    template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}:{{ m.content }} {% endfor %}"
    inputs = InputProcessor("tiny", tiny.byte_tokenizer(template), None)
    messages = [*map(Message.of, ("system", "user", "assistant", "tool", "tool"), ("A", "A?", "B", "C", "D"))]
    assert inputs.encode(messages).text == "user:A\n\nA? assistant:B user:C\n\nD "
    assert inputs.encode(messages[:1]).text == "user:A "


def test_every_system_message_at_the_start_outlasts_the_oldest_turns():
    request = Request((Message.of("system", "Be kind."), *CHAT), SamplingParams(4), drops_old_turns=True)
    prompt = InputProcessor("tiny", tiny.byte_tokenizer(), None).process(request, served_context=70)
    assert prompt.text == rendered([*request.prompt[:2], CHAT[3]])


@pytest.mark.parametrize("large", [0, 100, 199])
def test_dropping_turns_tokenizes_a_large_one_only_a_few_times(large, monkeypatch):
    tokenizer, read = tiny.byte_tokenizer(), []
    inputs, encode = InputProcessor("tiny", tokenizer, None), type(tokenizer).tokenize
    call = type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "tokenize", lambda self, text: read.append(len(text)) or encode(self, text))
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda s, text, **o: read.append(len(text[0])) or call(s, text, **o)
    )
    messages = [Message.of("user", "x" * (300_000 if number == large else 20)) for number in range(200)]
    request = Request(tuple(messages), SamplingParams(4), drops_old_turns=True)
    if large == 199:
        with pytest.raises(SpanwiseError, match="context-overflow"):
            inputs.process(request, served_context=8000)
    else:
        assert inputs.process(request, served_context=8000).dropped_turns == large + 1
    assert sum(read) < 300_000


class OnePicture(Family):
    max_images = 1

    def encode(self, system, turns):
        self.texts = [turn.text for turn in turns]
        return as_inputs([5] * sum(len(turn.parts) for turn in turns))


def test_a_family_gets_each_message_on_its_own_side():
    inputs = InputProcessor("tiny", tiny.byte_tokenizer(None), None, family := OnePicture())
    inputs.encode([*map(Message.of, ("assistant", "user", "user", "assistant", "tool"), "ABCDE")])
    assert family.texts == ["", "A", "B\nC", "D", "E"]


def test_a_picture_is_left_out_only_if_the_request_allows_it(red_circle):
    inputs = InputProcessor("tiny", tiny.byte_tokenizer(None), None, OnePicture())
    messages = (Message.of("user", "Which is redder?", [red_circle.read_bytes()] * 2),)
    with pytest.raises(SpanwiseError, match="takes one picture"):
        inputs.process(Request(messages, SamplingParams()), 100)
    assert inputs.process(Request(messages, SamplingParams(), drops_old_turns=True), 100).dropped_images == 1


def test_a_system_message_that_is_moved_keeps_pictures_in_their_order():
    first, second = Media("image", b"1"), Media("image", b"2")
    messages = [Message("user", ("A", first, "B")), Message("system", ("C", second)), Message.of("user", "D")]
    assert with_fewer_system_messages(messages) == [Message("user", ("A", first, "B\n\nC", second, "D"))]
    assert with_fewer_system_messages(messages[1:]) == [Message("user", ("C", second, "D"))]
