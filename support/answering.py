"""Takes a chat request through everything but the model, whose tokens are given or drawn."""

import json
from types import SimpleNamespace

import numpy as np

from spanwise.engine.batch import Sample
from spanwise.engine.events import ModelInfo
from spanwise.frontend.generation import Generation, Stops, end_tokens
from spanwise.frontend.grammar.compiler import GrammarCompiler
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.output_processor import OutputProcessor
from spanwise.protocol.requests import API_DEFAULTS, ChatCompletionRequest
from spanwise.worker.request_state import RequestState

QUESTION = [{"role": "user", "content": "When is high tide?"}]
CONTEXT = 16384


class Answering:
    def __init__(self, tokenizer):
        self.tokenizer, self.inputs = tokenizer, InputProcessor("tiny", tokenizer, None)
        self.model = ModelInfo("CPU", CONTEXT, 0, True, self.inputs.takes_tools)
        self.grammars = GrammarCompiler(tokenizer, end_tokens(tokenizer, None, self.inputs.output_format.calls.stop))

    def prepare(self, **body):
        [request] = self._body(body).engine_requests(self.model, API_DEFAULTS, bytes)
        return request, self.inputs.process(request, CONTEXT)

    def state_of(self, request, prompt):
        """The worker's record of the answer, before its first token."""
        stops = Stops(request, self.inputs, None)
        generation = Generation.of(request, prompt, self.inputs, stops.tokens, CONTEXT)
        if request.output.is_constrained:
            compiled = self.grammars.submit(request.output, self.inputs.output_format, prompt.reasoning)
            generation.grammar = compiled.result()
        return RequestState(0, generation, None, None)

    def rendered(self, message, **body):
        """What the model would write for this message, by its own template."""
        _, opened = self.prepare(**body)
        _, whole = self.prepare(
            messages=[*QUESTION, {"role": "assistant", **message}], add_generation_prompt=False, **body
        )
        assert whole.text.startswith(opened.text)
        return whole.text.removeprefix(opened.text)

    def given(self, text, **body):
        """The answer if the model writes this text and then ends. A grammar has to allow every token."""
        tokens = iter([*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id])

        def choose(allowed):
            token = next(tokens)
            assert allowed[token], f"{self.tokenizer.decode(token)!r} isn't allowed"
            return token

        return self._answer(body, choose)

    def drawn(self, seed, **body):
        """The answer of a model that writes at random, with a liking for what ends things."""
        chance, weights = np.random.default_rng(seed), np.ones(len(self.tokenizer))
        for text in ['"', "}", "]", ",", "\n", *self.tokenizer.added_tokens_encoder]:
            weights[self.tokenizer.encode(text, add_special_tokens=False)] = 40
        closers = [
            self.tokenizer.encode(text, add_special_tokens=False)
            for text in ("</think>", "</arg_value>", "</parameter>", "</｜DSML｜parameter>", "</｜DSML｜ parameter>")
        ]
        planned = []

        def choose(allowed):
            if not planned and chance.random() < 0.1:
                planned.extend(closers[chance.integers(len(closers))])
            if planned and allowed[token := planned.pop(0)]:
                return token
            planned.clear()
            return int(chance.choice(len(weights), p=weights * allowed / (weights @ allowed)))

        return self._answer(body, choose)

    def _body(self, body):
        return ChatCompletionRequest.model_validate({"messages": QUESTION} | body)

    def _answer(self, body, choose):
        (request, prompt), events, size = self.prepare(**body), [], len(self.tokenizer)
        state, stops = self.state_of(request, prompt), Stops(request, self.inputs, None)
        output = OutputProcessor(request, prompt, self.inputs, stops, events.append)
        while not output.is_done:
            grammar = state.sampling.grammar
            state.append(Sample(choose(grammar.allowed(size) if grammar else np.ones(size, bool))))
            output.take(state.take_output())
        *deltas, finished = events
        [choice] = self._body(body).formatter("").whole([deltas], {0: finished})["choices"]
        message = choice["message"]
        calls = [
            (f["name"], json.loads(f["arguments"])) for f in (c["function"] for c in message.get("tool_calls", ()))
        ]
        return SimpleNamespace(
            text=message["content"] or "",
            reasoning=message.get("reasoning_content", ""),
            calls=calls,
            reason=choice["finish_reason"],
            deltas=deltas,
            written=self.tokenizer.decode(state.tokens[prompt.length :]),
        )
