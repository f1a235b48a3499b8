"""`--speculate` beside plain decoding, on the CPU in float32: answers that quote their prompt, and free prose.

    python -m benchmarks.speculation [MODEL [DRAFTER]]

The two engines take turns, and each figure is the median of its turns. The time includes reading the prompt, which is
new to the engine every time.
"""

import os
import sys
import time
from statistics import median

from spanwise.engine.events import ModelInfo
from spanwise.protocol.requests import API_DEFAULTS, ChatCompletionRequest
from support.llm_engines import answers_to, started

CONTEXT = 1024
TURNS = 3
PASSAGE = (
    "The lighthouse at the end of the northern pier was built in 1874, after three colliers had been lost on the "
    "bar in one winter. Its first keeper, a retired ship's carpenter, kept a daily record of the wind, the tides "
    "and every vessel that passed. The lamp burned whale oil until 1890, then paraffin, and was wired for "
    "electricity only after the war. Today the tower is closed to visitors, but the cottage beside it holds a small"
    " museum, where the old lens and the keeper's books can be seen on Saturdays from April to September."
)
QUOTING = {"task": f"Repeat the following text word for word.\n\n{PASSAGE}"}
PROSE = {"task": "Write a long story about a lighthouse keeper and the sea."}
SAMPLED = PROSE | {"temperature": 1, "top_p": 0.9, "seed": 0}
TASKS = {  # the requests that run together
    "prose": [PROSE],
    "quoting": [QUOTING],
    "quoting under a grammar": [QUOTING | {"guided_regex": "The lighthouse [A-Za-z0-9 ,.']+"}],
    "quoting beside sampled prose": [QUOTING, SAMPLED],
}


def request_for(turn, task, **settings):
    messages = [
        {"role": "system", "content": f"{turn}. You are a helpful assistant."},
        {"role": "user", "content": task},
    ]
    body = ChatCompletionRequest(messages=messages, max_tokens=128, **{"temperature": 0} | settings)
    return body.engine_requests(ModelInfo("CPU", CONTEXT, has_template=True), API_DEFAULTS, bytes)[0]


def run(engine, turn, tasks):
    """The answers, and their tokens a second."""
    start = time.perf_counter()
    answers = answers_to(engine, [request_for(turn, **each) for each in tasks])
    return answers, sum(answer.ending.new_tokens for answer in answers) / (time.perf_counter() - start)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", speculate="ngram"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    engines = [started(model, dtype="float32", context=CONTEXT, speculate=each) for each in ("none", speculate)]
    for number, (name, tasks) in enumerate(TASKS.items()):
        speeds, counts = [], []
        for turn in range(number * TURNS, (number + 1) * TURNS):
            (plain, without), (drafted, with_drafts) = (run(engine, turn, tasks) for engine in engines)
            assert [each.text for each in plain] == [each.text for each in drafted], "drafts have changed an answer"
            speeds.append((without, with_drafts, with_drafts / without))
            counts += (answer.ending.acceptance for answer in drafted)
        without, with_drafts, ratio = map(median, zip(*speeds, strict=True))
        accepted, made = sum(each.accepted_tokens for each in counts), sum(each.draft_tokens for each in counts)
        rates = f"{without:.1f} tokens/s plain, {with_drafts:.1f} with drafts, ratio {ratio:.2f}"
        print(f"{name}: {rates}; {accepted} of {made} draft tokens accepted", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
