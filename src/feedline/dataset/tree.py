"""A pipeline drawn as a tree, for `print(ds)`."""

from collections.abc import Iterator

from feedline.dataset.stage import Stage

_MOST_INPUTS = 20


def tree_lines(dataset: Stage, caption: str) -> Iterator[str]:
    yield f"{caption}{dataset._label()}: {len(dataset):,} rows"
    inputs = dataset._inputs()
    for number, (name, child) in enumerate(inputs[:_MOST_INPUTS], start=1):
        first, rest = ("└─ ", "   ") if number == len(inputs) else ("├─ ", "│  ")
        for index, line in enumerate(tree_lines(child, name)):
            yield (rest if index else first) + line
    if len(inputs) > _MOST_INPUTS:
        yield f"└─ and {len(inputs) - _MOST_INPUTS:,} more"
