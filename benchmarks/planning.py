"""How long `spanwise plan` takes, and its peak memory, beside importing the libraries alone.

python -m benchmarks.planning MODEL --simulate 4xA40 --context 8192
"""

import os
import subprocess
import sys
import time

IMPORTS = "from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedModel"


def run(*arguments):
    """The fastest of three runs, in seconds, and its peak resident memory in GB."""
    results = []
    for _ in range(3):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        results.append((time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9))
    return min(results)


if __name__ == "__main__":
    (base, base_memory), (whole, memory) = run("-c", IMPORTS), run("-m", "spanwise", "plan", *sys.argv[1:])
    print(f"imports alone  {base:.1f} s  {base_memory:.2f} GB")
    print(f"spanwise plan  {whole:.1f} s  {memory:.2f} GB  (+{whole - base:.1f} s, {whole / base:.2f} times the time)")
