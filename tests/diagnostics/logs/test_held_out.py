import json
from pathlib import Path

import spanwise


def test_logs_that_the_rules_were_not_written_for():
    logs = map(json.loads, (Path(__file__).parent / "held_out" / "logs.jsonl").read_bytes().splitlines())
    verdicts = [
        (each["cause"], next((found.cause for found in spanwise.explain(each["log"])), "none")) for each in logs
    ]
    assert sum(label == first for label, first in verdicts) >= 0.9 * len(verdicts)
    assert {first for label, first in verdicts if label == "none"} == {"none"}
