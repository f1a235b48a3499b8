import spanwise
import tiny

TEMPLATE = "{{ tools | tojson }}" + tiny.CHATML


def test_requests_that_only_compare_equal_get_their_own_prompts(tmp_path):
    tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=1), tiny.byte_tokenizer(TEMPLATE))
    schemas = [{"default": 1, "title": "a"}, {"default": True, "title": "a"}, {"title": "a", "default": True}]
    rows = [
        {"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
        for schema in schemas
    ]
    with spanwise.Engine(tmp_path, enforce_eager=True) as engine:

        def logprobs(rows):
            results = engine.generate(rows, max_tokens=1, temperature=0, logprobs=True)
            return [round(each["choices"][0]["logprobs"]["content"][0]["logprob"], 3) for each in results]

        together = logprobs(rows)
        assert together == [logprobs([row])[0] for row in rows]
    assert len(set(together)) == 3
