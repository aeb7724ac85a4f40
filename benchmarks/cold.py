"""A full shuffle of more data than a short run can bring into the page cache. Usage: cold.py [rows]

`throughput.py` reads so few rows that they are soon all in memory. Here nearly every row must come from the disk.
"""

import statistics
import sys
import warnings

import corpora
from harness import evict, forked, rate, stay_offline, table, target
from peers import memmap, mosaic, ours

SECONDS, ROUNDS = 1.5, 3
READERS = {
    "feedline, token file": (corpora.flat_tokens, ours.token_file, {}),
    "NumPy gather": (corpora.flat_tokens, memmap.gather, {}),
    "Memmap under DataLoader, 8 workers": (corpora.flat_tokens, memmap.under_torch, {"workers": 8}),
    "feedline, MDS": (corpora.mds_tokens, ours.shuffled, {}),
    "Bare MDS reader, no workers": (corpora.mds_tokens, mosaic.bare, {"workers": 0}),
    "Bare MDS reader, 8 workers": (corpora.mds_tokens, mosaic.bare, {"workers": 8}),
}


def measure(open_reader, setting, path, rows):
    warnings.filterwarnings("ignore", "This DataLoader will create")  # workers that wait for a disk need no core
    epoch = open_reader(path, **setting)
    evict(path)
    return rate(epoch, rows, warm_up=False, seconds=SECONDS)


def main():
    stay_offline()
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000
    rates = {name: [] for name in READERS}
    for _ in range(ROUNDS):
        for name, (corpus, open_reader, setting) in READERS.items():
            path = forked(corpus, rows, with_peers=True)
            rates[name].append(forked(measure, open_reader, setting, path, rows, with_peers=True))
    medians = {name: statistics.median(found) for name, found in rates.items()}
    table(["Reader, cold", "Thousand rows/s"], [[name, f"{found / 1000:.3g}"] for name, found in medians.items()])
    print()
    for name, peers in ("feedline, token file", ("NumPy", "Memmap")), ("feedline, MDS", "Bare"):
        best = max(found for peer, found in medians.items() if peer.startswith(peers))
        target(f"{name} / its fastest peer", medians[name] / best, 4)


if __name__ == "__main__":
    main()
