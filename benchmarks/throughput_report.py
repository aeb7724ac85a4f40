"""The throughput benchmark's table, chart and targets."""

import statistics
import sys

from corpora import TOKENS
from harness import HERE, markdown, target
from readers import FULL

PAGE = HERE.parent / "docs" / "benchmarks.md"
CHART = HERE.parent / "docs" / "throughput.png"
START, END = "<!-- throughput -->", "<!-- /throughput -->"
DISK = "disk"

# A name, feedline's reader, the readers whose fastest it is compared with, and the least ratio.
WARM_TARGETS = [
    ("MDS / NumPy gather", "fl-mds", ["numpy"], 0.8),
    ("Arrow / NumPy gather", "fl-arrow", ["numpy"], 0.8),
    ("token file / NumPy gather", "fl-tokens", ["numpy"], 0.8),
    ("int64 torch tensors / a gather that widens", "fl-torch", ["numpy-int64"], 0.8),
    ("MDS / fastest fully shuffled peer", "fl-mds", ["bare", "streaming", "zephon"], 5),
    ("Arrow / fastest fully shuffled peer", "fl-arrow", ["datasets"], 5),
    ("token file / fastest fully shuffled peer", "fl-tokens", ["memmap"], 5),
    ("Arrow / datasets", "fl-arrow", ["datasets"], 4),
    ("Lance window / take(64)", "fl-lance-window", ["lance-take"], 10),
    ("Lance window / ShardedBatchSampler", "fl-lance-window", ["lance-sampler"], 0.8),
    ("fragment sampler / Lance's own", "fl-fragments", ["lance-fragments"], 0.8),
    ("Parquet window / pyarrow", "fl-parquet-window", ["pyarrow"], 0.5),
    ("ArrayRecord / Grain", "fl-array-record", ["grain"], 2),
    ("5,000 MDS shards / large ones", "fl-shards", ["fl-mds"], 0.5),
    ("5,000 Arrow files / one", "fl-arrow-shards", ["fl-arrow"], 0.5),
    ("5,000 token files / one", "fl-tokens-shards", ["fl-tokens"], 0.5),
    ("100 MDS sources / one", "fl-mix", ["fl-mds"], 0.5),
    ("100 Arrow sources / one", "fl-arrow-mix", ["fl-arrow"], 0.5),
    ("100 token files / one", "fl-tokens-mix", ["fl-tokens"], 0.5),
]
COLD_TARGETS = [
    ("cold MDS / bare reader (this or the next will do)", "fl-mds", ["bare"], 4),
    ("cold MDS / the disk", "fl-mds", [DISK], 0.8),
]


class Rounds(list):
    """For each round, the rows per second of each reader."""

    def has(self, *keys):
        return bool(self) and all(key in self[0] for key in keys)

    def median(self, key):
        return statistics.median(rates[key] for rates in self)

    def ratio(self, key, others):
        return statistics.median(rates[key] / max(rates[other] for other in others) for rates in self)


def figure(number):
    return f"{number:,.0f}" if number >= 10 else f"{number:#.2g}"


def table_text(readers, warm, cold):
    def row(reader):
        key = reader.key
        return [
            reader.name.replace("feedline", "**feedline**"),
            reader.format,
            reader.shuffle + (", first epoch" if reader.first_epoch else ""),
            *(figure(rounds.median(key) / 1000) if rounds else "" for rounds in (warm, cold)),
            figure(warm.ratio(key, ["numpy"])),
        ]

    header = ["Reader", "Format", "Shuffle", "Warm, thousand rows/s", "Cold", "Warm, x NumPy"]
    text = markdown(header, map(row, readers))
    if cold:
        disk = cold.median(DISK)
        text += f"\n\nThe disk read one file in order at {disk * 2 * TOKENS / 1e6:,.0f} MB/s, "
        text += f"or {figure(disk / 1000)} thousand rows/s."
    return text


def print_targets(warm, cold):
    for rounds, targets in (warm, WARM_TARGETS), (cold, COLD_TARGETS):
        for name, key, others, goal in targets:
            if rounds.has(key, *others):
                target(name, rounds.ratio(key, others), goal)


def write_table(text):
    before, _, rest = PAGE.read_text().partition(START)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{PAGE} needs the lines {START} and {END} around its table.")
    PAGE.write_text(f"{before}{START}\n{text}\n\n{END}{after}")


def draw(readers, warm, cold):
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    formats = list(dict.fromkeys(reader.format for reader in readers))
    places = [number + 1.3 * formats.index(reader.format) for number, reader in enumerate(readers)]
    chart = Figure(figsize=(11, 8.5), layout="constrained")
    left, right = chart.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    draw_bars(left, "Warm page cache", readers, places, warm)
    draw_bars(right, "Cold page cache", readers, places, cold)
    disk = right.axvline(cold.median(DISK) / 1000, color="0.3", linestyle=":", label="The disk, read in order")
    left.set_yticks(places, [reader.name.replace("`", "") for reader in readers])
    left.invert_yaxis()
    for name in formats:
        first = next(place for place, reader in zip(places, readers, strict=True) if reader.format == name)
        left.text(-0.015, first - 0.95, name, transform=left.get_yaxis_transform(), ha="right", va="center", weight=700)
    weaker = Patch(facecolor="white", edgecolor="0.4", hatch="///", label="Less than a full shuffle")
    handles = [Patch(color="C0", label="feedline"), Patch(color="0.6", label="Others"), weaker, disk]
    chart.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    chart.suptitle("Thousand rows a second: rows of 2 KB, in batches of 64")
    chart.savefig(CHART, dpi=110)


def draw_bars(axes, title, readers, places, rounds):
    rates = [rounds.median(reader.key) / 1000 for reader in readers]
    colors = ["C0" if reader.ours else "0.6" for reader in readers]
    hatches = ["" if reader.shuffle.startswith(FULL) else "///" for reader in readers]
    bars = axes.barh(places, rates, color=colors, hatch=hatches, edgecolor="white", linewidth=0)
    axes.bar_label(bars, map(figure, rates), padding=3, fontsize=9)
    axes.set_title(title)
    axes.margins(x=0.12, y=0.03)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
