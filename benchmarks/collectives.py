"""Times the all-reduce between two processes, each on a core of its own: python -m benchmarks.collectives"""

from support import collectives

SIZES = 4 * 2**10, 2**16, 2**20, 2**24


def main():
    with collectives.rank_runner() as run:
        for name in ("Unix sockets", "gloo"):
            for size, (median, mean) in zip(SIZES, run(collectives.timed, ["cpu"] * 2, name, SIZES)[0], strict=True):
                print(f"{name:<12} {size:>10,} bytes: median {1e6 * median:,.0f} µs, mean {1e6 * mean:,.0f} µs")


if __name__ == "__main__":
    main()
