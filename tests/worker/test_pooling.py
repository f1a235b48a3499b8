"""The engine of embedding models and rerankers, split over two simulated GPUs, against the plain model on the CPU."""

from itertools import product

import pytest
import torch
from torch.nn.functional import layer_norm, linear, normalize
from transformers import BertModel

import encoders
import spanwise
import tiny
from encoders import LIMIT, MEAN, WIDTH, change, dense, save_embedder, save_reranker
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Accepted, Failed, Finished, Pooled, Started
from spanwise.engine.request import PoolingRequest
from spanwise.findings import Finding
from spanwise.frontend.pooling import encode
from spanwise.llm_engine import LLMEngine
from spanwise.worker.pooler import Pooler

pytestmark = pytest.mark.transformers4
TEXTS = ("A Bridge", "", "spans the river", "too long to be read to its end " * 3)
PAIRS = tuple(("which?", text) for text in TEXTS)


@pytest.fixture(autouse=True)
def rig():
    with spanwise.simulate("2xA40", faults=["peer-stale"]) as rig:
        yield rig
        assert rig.peer_copies == 0


class Served:
    def __init__(self, folder, **options):
        told, self.passes = [], []  # the lengths of the inputs in each
        self.engine = LLMEngine(
            EngineConfig(str(folder), LoadOptions.of(gpus="all", **options), is_serving=True), told.append
        )
        self.info, self.pooler = self.engine.load(), self.engine.core.executor
        self.notes = [each.message for each in told if isinstance(each, Finding)]
        self.pooler._model.register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, model, args, kwargs):
        self.passes.append(kwargs["attention_mask"].sum(1).tolist())

    def submit(self, inputs, **options):
        self.cancel = self.engine.add_request(PoolingRequest(inputs, options), (events := []).append)
        return events

    def run(self):
        """Returns the number of forward passes."""
        self.passes.clear()
        while self.engine.busy:
            self.engine.step()
        assert not (self.pooler._inputs or self.engine.frontend._jobs)
        return len(self.passes)

    def ask(self, inputs, **options):
        events = self.submit(inputs, **options)
        self.run()
        return results_of(events)


def results_of(events):
    if isinstance(events[-1], Failed):
        raise spanwise.SpanwiseError(*events[-1].findings)
    assert isinstance(events[-1], Finished)
    values = {each.index: each.values for each in events if isinstance(each, Pooled)}
    return torch.stack([torch.frombuffer(bytearray(values[i]), dtype=torch.float32) for i in range(len(values))])


@torch.no_grad()
def alone(model, inputs, limit=LIMIT):
    """The first output of the model for each input."""
    batches = [encoders.tokenizer()([each], truncation=True, max_length=limit, return_tensors="pt") for each in inputs]
    names = ["input_ids"] + ["token_type_ids"] * hasattr(model.config, "type_vocab_size")
    return [model(**{name: batch[name] for name in names})[0][0] for batch in batches]


def means(model, inputs, **options):
    return [states.mean(0) for states in alone(model, inputs, **options)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, torch.stack(list(expected)), atol=2e-5, rtol=0)


def test_every_pooling_mode_in_the_order_of_its_switches(tmp_path):
    names = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
    pooling = {"word_embedding_dimension": WIDTH} | {f"pooling_mode_{name}": True for name in names}
    served = Served(save_embedder(tmp_path, [("Pooling", pooling)]))

    def pooled(states):
        weights = torch.arange(1.0, len(states) + 1)[:, None]
        sums = states.mean(0), states.sum(0) / len(states) ** 0.5, (states * weights).sum(0) / weights.sum()
        return torch.cat([states[0], states.max(0).values, *sums, states[-1]])

    assert_same(served.ask(TEXTS), map(pooled, alone(encoders.model(), TEXTS)))
    assert (served.info.placement, served.info.served_context, served.notes) == ("float32 on GPU 0, 1", LIMIT, [])


def test_the_head_and_dimensions(tmp_path):
    first, second = dense(WIDTH, 16), dense(16, 16, activation_function="torch.nn.Identity", use_residual=True)
    norm = {"norm.weight": torch.rand(16), "norm.bias": torch.rand(16)}
    modules = [MEAN, first, ("LayerNorm", {"dimension": 16}, norm), ("Dropout", {"dropout": 0.5}), second]
    encoder = encoders.model()
    encoder.pooler = None
    served = Served(save_embedder(tmp_path, [*modules, ("Normalize", {})], encoder, truncate_dim=12))
    vectors = layer_norm(linear(torch.stack(means(encoder, TEXTS)), *first[2].values()).tanh(), [16], *norm.values())
    vectors = normalize(vectors + linear(vectors, *second[2].values()))
    assert_same(served.ask(TEXTS), vectors[:, :12])
    assert_same(served.ask(TEXTS, dimensions=5), normalize(vectors[:, :5]))
    with pytest.raises(spanwise.SpanwiseError, match="dimensions is 13, and this model's embeddings have 12"):
        served.ask(TEXTS, dimensions=13)


def test_prompts_lower_case_and_the_longest_input(tmp_path):
    pooling = ("Pooling", {"embedding_dimension": WIDTH, "pooling_mode": "mean", "include_prompt": False})
    settings = {"prompts": {"query": "q: ", "text": "text: "}, "default_prompt_name": "text"}
    transformer = {"max_seq_length": 20, "do_lower_case": True}
    served = Served(save_embedder(tmp_path, [pooling], transformer=transformer, **settings))
    for name, prompt in ((None, "text: "), ("query", "q: "), ("document", "")):
        states = alone(encoders.model(), [prompt + text.lower() for text in TEXTS], limit=20)
        left_out = len(prompt) + 1 if prompt else 0
        assert_same(served.ask(TEXTS, prompt_name=name), (each[left_out:].mean(0) for each in states))
    with pytest.raises(spanwise.SpanwiseError, match="Did you mean query"):
        served.ask(TEXTS, prompt_name="querry")


def test_a_language_model_embeds_when_that_is_its_task(tmp_path):
    model, last = tiny.tiny_model(), ("Pooling", {"embedding_dimension": WIDTH, "pooling_mode": "lasttoken"})
    served = Served(save_embedder(tmp_path, [last], model), task="embed")
    assert_same(served.ask(TEXTS), (states[-1] for states in alone(model.model, TEXTS)))
    assert served.notes == []


def test_a_text_is_cut_to_the_table_of_positions(tmp_path):
    model = encoders.model(model_type="roberta", max_position_embeddings=30)
    assert_same(Served(save_embedder(tmp_path, encoder=model)).ask(TEXTS), means(model, TEXTS, limit=29))


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, torch.sigmoid),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, torch.tanh),
    ],
)
def test_a_rerankers_score_has_its_activation(tmp_path, config, activation):
    change(save_reranker(tmp_path), "config.json", **config)
    assert_same(Served(tmp_path).ask(PAIRS), map(activation, alone(encoders.classifier(), PAIRS)))


def test_token_types_that_only_the_tokenizers_class_asks_for(tmp_path):
    """As transformers 5 saves BERT's tokenizer."""
    special = {"cls_token": "<s>", "sep_token": "<|im_end|>", "pad_token": "<pad>", "unk_token": "<pad>"}
    settings = {"backend": "tokenizers", "tokenizer_class": "BertTokenizer", "mask_token": "<pad>", **special}
    encoders.write(save_reranker(tmp_path), "tokenizer_config.json", settings)
    tokens = [1, *encoders.tokenizer().convert_tokens_to_ids(["a", "<|im_end|>", "b"]), 2]
    logits = encoders.classifier()(torch.tensor([tokens]), token_type_ids=torch.tensor([[0, 0, 0, 1, 1]])).logits
    assert_same(Served(tmp_path).ask((("a", "b"),)), logits.sigmoid())


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_is_cut_as_the_tokenizer_would(side):
    tokenizer, letters = encoders.tokenizer(), "abcdefghijkl"
    tokenizer.truncation_side = side
    for first, second, limit in product(range(12), range(12), (11, 12)):
        pair = letters[:first], letters.upper()[:second]
        expected = tokenizer([pair], truncation="longest_first", max_length=limit)
        assert encode(tokenizer, pair, limit) == {name: rows[0] for name, rows in expected.items()}


def test_requests_share_a_step_and_only_the_one_at_fault_fails(tmp_path, monkeypatch):
    model = encoders.model()
    model.embeddings.word_embeddings.weight.data[3] = torch.nan
    served = Served(save_embedder(tmp_path, encoder=model), context=20)
    good, not_finite = [served.submit((text,)) for text in TEXTS[:3]], served.submit(((1, 3, 2),))
    assert served.run() == 1
    assert not_finite[-1].findings[0].cause == "non-finite"

    def fails_on_four(self, inputs, run=Pooler._embed):
        assert not any(4 in each.tokens for each in inputs), "four"
        return run(self, inputs)

    monkeypatch.setattr(Pooler, "_embed", fails_on_four)
    raises, again = served.submit(((1, 4, 2), "a")), served.submit(TEXTS[:3])
    served.run()
    assert "four" in raises[-1].findings[0].message
    for results in (torch.cat([*map(results_of, good)]), results_of(again)):
        assert_same(results, means(model, TEXTS[:3]))
    for given, said in ((TEXTS[3], "--context 48 or more"), ((1, 260), "has the id 260")):
        with pytest.raises(spanwise.SpanwiseError, match=f"(?s)input 1 .*{said}"):
            served.ask(("fine", given))


def test_a_model_that_padding_changes_reads_one_input_at_a_time(tmp_path, monkeypatch):
    def without_mask(self, input_ids, attention_mask=None, token_type_ids=None, forward=BertModel.forward, **rest):
        return forward(self, input_ids, token_type_ids=token_type_ids, **rest)

    monkeypatch.setattr(BertModel, "forward", without_mask)
    served = Served(save_embedder(tmp_path))
    assert "one input at a time, because padding changes its results" in served.notes[-1]
    assert_same(served.ask(TEXTS), means(encoders.model(), TEXTS))


def test_a_full_step_stays_within_the_plan(tmp_path):
    served = Served(save_embedder(tmp_path))
    plan = spanwise.plan(tmp_path, gpus="all", task="embed")
    events = served.submit((TEXTS[3][:40], *[TEXTS[3]] * (plan.batch - 1)))
    assert (served.run(), len(results_of(events))) == (1, plan.batch)
    assert all(0 < torch.cuda.max_memory_allocated(gpu.index) <= gpu.needed for gpu in plan.gpus)


def test_requests_take_turns_and_a_pass_has_inputs_of_like_length(tmp_path):
    encoder = encoders.model(max_position_embeddings=128)
    served = Served(save_embedder(tmp_path, encoder=encoder, transformer={"max_seq_length": 128}))
    assert served.pooler.limits.prefill_tokens == 32 * 128

    def submit(*lengths):
        return served.submit(tuple((5,) * length for length in lengths))

    large, cancelled = submit(10, *[100] * 65), submit(9, 70)
    served.cancel()
    served.engine.step()
    small = submit(5, 40, 6), submit(7)
    served.run()
    assert served.passes == [[100] * 32, [40], [7], [100], [6, 5], [10]]
    assert [len(results_of(events)) for events in (large, *small)] == [66, 3, 1]
    assert [*large[:2], large[-1], *cancelled] == [Accepted(), Started(), Finished("stop", 6510, 0), Accepted()]


def test_a_request_that_is_cancelled_midway_stops(tmp_path):
    served = Served(save_embedder(tmp_path))
    events = served.submit((TEXTS[0], TEXTS[3], TEXTS[3]))
    served.engine.step()
    served.cancel()
    assert (served.run(), [type(each) for each in events]) == (0, [Accepted, Started, Pooled, Pooled])
