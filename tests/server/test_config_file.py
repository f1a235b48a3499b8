import pytest

from spanwise.config import LoadOptions, SamplingParams
from spanwise.engine.config import EngineConfig
from spanwise.findings import SpanwiseError
from spanwise.protocol.requests import TextCompletionRequest
from spanwise.server.launching.catalog import Catalog, Listing
from spanwise.server.launching.config_file import read_config
from support.launchers import INFO

FLAGS = EngineConfig("", LoadOptions(dtype="float32", requested_context=512))
TOML = """
version = 1

[models."team/coder"]
model = "weights/coder"
aliases = ["gpt-5"]
context = 65536
max-memory = { 0 = "20GiB" }
speculate = "ngram"
chat_template = "weights/chat.jinja"
trust_remote_code = true
hang_timeout = 60
launch = true
sampling = { temperature = 1, top_k = -1, max_tokens = 99, stop = "END" }

[models.small]
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
revision = "main"
"""
YAML = """
models:
  team/coder:
    model: weights/coder
    aliases: [gpt-5]
    context: 65536
    max-memory: {"0": 20GiB}
    speculate: ngram
    chat_template: weights/chat.jinja
    trust_remote_code: true
    hang_timeout: 60
    launch: yes
    sampling: {temperature: 1, top_k: -1, max_tokens: 99, stop: END}
  small:
    <<: {model: other, revision: main}
    model: HuggingFaceTB/SmolLM2-135M-Instruct
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "weights" / "coder").mkdir(parents=True)
    (tmp_path / "weights" / "chat.jinja").write_text("{{ messages }}")

    def read(text, suffix="toml", encoding="utf-8"):
        (path := tmp_path / f"models.{suffix}").write_text(text, encoding, newline="\r\n")
        return read_config(path, FLAGS)

    return read


def test_toml_and_yaml_say_the_same(read, tmp_path):
    coder, small = listings = read(TOML, encoding="utf-8-sig")
    assert read(YAML, "yml", "utf-16") == listings
    assert (coder.names, coder.stays, small.stays) == (["team/coder", "team--coder", "gpt-5"], True, False)
    assert (coder.config.model, coder.config.template.jinja) == (str(tmp_path / "weights" / "coder"), "{{ messages }}")
    expected = {"context": 65536, "max_memory": {"0": "20GiB"}, "speculate": "ngram", "trust_remote_code": True}
    assert coder.config.options.as_keywords() == expected | {"dtype": "float32"}
    sampling = coder.sampling
    assert (sampling.temperature, sampling.top_k, sampling.max_new_tokens, sampling.stop) == (1, 0, 99, ("END",))
    assert small.config.options.as_keywords() == {"dtype": "float32", "context": 512, "revision": "main"}


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("gpus: 1", {"gpus": [1]}),
        ("gpus: 1,0", {"gpus": [1, 0]}),
        ("max-memory: 0=20GiB,cpu=8GiB", {"max_memory": {"0": "20GiB", "cpu": "8GiB"}}),
        ("device_map: weights/map.json", {"device_map": {"model": 0, "lm_head": 1}}),
        ("device_map: auto", {"gpus": "all"}),
        ("revision: 2025-01-09", {"revision": "2025-01-09"}),
        ("sampling:  # nothing yet", {}),
    ],
)
def test_values_as_people_write_them(read, tmp_path, line, options):
    (tmp_path / "weights" / "map.json").write_text('{"model": 0, "lm_head": 1}')
    [listing] = read(f"models:\n  a:\n    model: x/y\n    aliases: b\n    {line}\n", "yaml")
    assert (listing.names, listing.config.options.as_keywords()) == (["a", "b"], FLAGS.options.as_keywords() | options)


@pytest.mark.parametrize(("default", "fields", "tokens"), [(99, {}, 99), (99, {"max_tokens": 5}, 5), (None, {}, 16)])
def test_a_text_completion_takes_the_configured_length(default, fields, tokens):
    body = TextCompletionRequest.model_validate({"prompt": "A"} | fields)
    [request] = body.engine_requests(INFO, SamplingParams(max_new_tokens=default), None)
    assert request.sampling.max_new_tokens == tokens


def test_a_model_given_by_a_relative_path_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "config.json").write_text('{"model_type": "llama"}')
    catalog = Catalog(FLAGS, None, [Listing(["a"], EngineConfig("here", LoadOptions()), is_alone=True)])
    assert catalog.listing("a").folder.model_type == "llama"


def test_a_configured_model_takes_the_place_of_a_folder_of_its_name(read, tmp_path):
    for name in ("small", "gpt-5", "other/small"):
        (tmp_path / "root" / name).mkdir(parents=True)
        (tmp_path / "root" / name / "config.json").write_text('{"model_type": "llama"}')
    listings = Catalog(FLAGS, tmp_path / "root", read(TOML)).listings()
    assert list(listings) == ["team--coder", "small", "other--small"]
    assert listings["other--small"].names == ["other--small", "other/small"]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("contxt = 8", r"models\.a\.contxt: .*Did you mean context\?"),
        ('context = "8k"', r"models\.a\.context: .*integer"),
        ('quantize = "3bit"', r"models\.a\.quantize: .*'4bit'"),
        ('gpus = "first"', r"models\.a\.gpus: .*such as 0,1"),
        ('device-map = "absent.json"', r"models\.a\.device-map: can't read"),
        ('tokenizer = "~no-such-user/x"', r"models\.a\.tokenizer: there is no folder"),
        ('[models.qwen2.5-1.5b]\nmodel = "x/y"', r"models\.qwen2\.5-1\.5b: .*needs quotes"),
        ("gpus = [0, 0]", r"models\.a\.gpus: GPU 0 is named twice"),
        ('max_memory = "lots"', r"models\.a\.max_memory: .*lots"),
        ("max_tiles = 1\nmax-tiles = 2", r"models\.a\.max-tiles: this key is given twice"),
        ("stages = 2\noffload = true", r"models\.a: a pipeline can't be run with --offload"),
        ('adapter = "./absent"', r"models\.a\.adapter: there is no folder"),
        ('speculate = "weights/absent"', r"models\.a\.speculate: there is no folder"),
        ('chat_template = "chatlm"', r"models\.a\.chat_template: .*Did you mean chatml\?"),
        ('chat_template = "absent.jinja"', r"models\.a\.chat_template: can't read"),
        ("temperature = 0.5", r"models\.a\.temperature: .*under sampling"),
        ("sampling.temperature = 25", r"models\.a\.sampling\.temperature: .*2"),
        ("sampling.temprature = 1", r"models\.a\.sampling\.temprature: .*Did you mean temperature\?"),
        ("aliases = 1", r"models\.a\.aliases: .*list"),
        ('aliases = ["b"]\n[models.b]\nmodel = "x/y"', r"models\.b: models\.a is called 'b' too"),
        ("[models.b]\ncontext = 8", r"models\.b\.model: Field required"),
        ("[models]\nb = 1", r"models\.b must be a table"),
        ("[server]\nport = 1", r"server: there is no key"),
        ("context = ", r"can't be read: .*line 3"),
    ],
)
def test_a_mistake_is_named_with_its_key(read, lines, said):
    with pytest.raises(SpanwiseError, match=rf"models\.toml.*{said}"):
        read(f'[models.a]\nmodel = "x/y"\n{lines}\n')


@pytest.mark.parametrize(
    ("text", "suffix", "said"),
    [
        ("models:\n  a:\n    model: x/y\n  a:\n    model: x/z", "yaml", "a is given twice, line 4"),
        ("models:\n\ta: 1", "yaml", "line 2"),
        ("models:\n- model: x/y", "yaml", "models: .*dictionary"),
        ("", "yaml", "must be a table"),
        ("", "toml", "models: Field required"),
        ('version = "1"\nmodels.a.model = "x/y"', "toml", "version: .*integer"),
        ("version = 2", "toml", "has format 2"),
        ("{}", "ini", "must be TOML or YAML"),
    ],
)
def test_a_file_that_is_no_config_is_refused(read, text, suffix, said):
    with pytest.raises(SpanwiseError, match=said):
        read(text, suffix)
