import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from spanwise.planning.partition import fastest_partition, partition

SIZES = st.integers(0, 40)


@given(st.lists(st.tuples(SIZES, SIZES), max_size=8), st.lists(st.integers(1, 120), min_size=1, max_size=4), SIZES)
def test_no_split_leaves_the_fullest_gpu_emptier(blocks, capacities, non_block):
    def need(gpu, start, stop):
        run = blocks[start:stop]
        return non_block * (gpu == 0) + sum(weights for weights, _ in run) + max((peak for _, peak in run), default=0)

    def fullest(bounds):
        return max(need(gpu, *pair) / capacities[gpu] for gpu, pair in enumerate(itertools.pairwise(bounds)))

    runs = partition(len(blocks), capacities, need)
    assert [block for run in runs for block in run] == list(range(len(blocks)))
    assert len(runs) == len(capacities)

    every_split = itertools.combinations_with_replacement(range(len(blocks) + 1), len(capacities) - 1)
    splits = [(0, *cuts, len(blocks)) for cuts in every_split]
    using_all = [bounds for bounds in splits if all(a < b for a, b in itertools.pairwise(bounds[1:]))]
    fitting = [bounds for bounds in using_all if fullest(bounds) <= 1]
    assert fullest([0, *(run.stop for run in runs)]) == min(map(fullest, fitting or splits))
    assert all(runs[1:]) or not fitting


@given(
    st.lists(SIZES, max_size=7), st.lists(st.tuples(st.integers(1, 120), SIZES), min_size=1, max_size=3), st.booleans()
)
def test_no_split_that_fits_is_faster(blocks, gpus, overlap):
    capacities, slowness = zip(*gpus, strict=True)

    def need(gpu, start, stop):
        return sum(blocks[start:stop])

    def time(gpu, start, stop):
        return slowness[gpu] * need(gpu, start, stop)

    def total(bounds):
        pairs = list(enumerate(itertools.pairwise(bounds)))
        if any(need(gpu, *pair) / capacities[gpu] > 0.9 or (gpu and pair[0] == pair[1]) for gpu, pair in pairs):
            return math.inf
        return (max if overlap else sum)(time(gpu, *pair) for gpu, pair in pairs)

    every_split = itertools.combinations_with_replacement(range(len(blocks) + 1), len(gpus) - 1)
    runs = fastest_partition(len(blocks), capacities, need, time, 0.9, overlap)
    found = total([0, *(run.stop for run in runs)]) if runs else math.inf
    assert found == min(total((0, *cuts, len(blocks))) for cuts in every_split)
