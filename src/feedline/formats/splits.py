"""Splits that only the paths of files tell of, as in train/a.parquet, train-00000.parquet and val.bin."""

import re
from collections.abc import Collection

from feedline._checks import listed
from feedline.errors import ConfigError, DataError, SplitNeededError

USUAL_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "eval", "test")

_USUAL = re.compile(rf"(?<![a-z0-9])({'|'.join(USUAL_SPLITS)})(?![a-z])")


def of_split(paths: Collection[str], split: str | None, where: str) -> list[str]:
    """A split is a subfolder, or else a word in the paths. Files that may be of different splits are refused."""
    if split is None:
        _refuse_mixed(paths, where)
        return list(paths)
    if in_folder := [path for path in paths if path.startswith(f"{split}/")]:
        return in_folder
    goes_on = "[a-z0-9]" if split[-1:].isdigit() else "[a-z]"  # train2 is of the split train, but part10 not of part1
    word = re.compile(rf"(?<![a-z0-9]){re.escape(split.lower())}(?!{goes_on})")
    kept = [path for path in paths if split and word.search(path.lower())]
    if not kept:
        known = sorted({*_splits_named_by_any(paths), *(path.partition("/")[0] for path in paths if "/" in path)})
        advice = f"The splits are {listed(known)}." if known else "It has no splits: leave split= out."
        raise DataError(f"{where} has no split {split!r}. {advice}")
    examples = {tuple(name for name in _splits_named_by(path) if name != split.lower()): path for path in kept}
    if len(examples) > 1:
        raise ConfigError(
            f"In {where}, split={split!r} fits {listed(examples.values(), 4)}, which seem to be of different splits. "
            "Choose the files with a pattern, and leave split= out."
        )
    return kept


def _refuse_mixed(paths: Collection[str], where: str) -> None:
    examples = {tuple(_splits_named_by(path)): path for path in paths}  # a path for each combination of splits
    if len(examples) < 2:
        return
    if len(splits := _splits_named_by_any(paths)) > 1:
        raise SplitNeededError(
            f"{where} holds the splits {listed(splits)}. Pass split= with one of them, or a pattern "
            "to read them together.",
            splits,
        )
    if () in examples and not splits[0].startswith("train"):
        held_out = next(path for names, path in examples.items() if names)
        raise ConfigError(
            f"{where} holds {held_out!r}, which seems to be held out from files such as {examples[()]!r}. "
            "Choose the files with a pattern, which may also name them all."
        )


def _splits_named_by(path: str) -> list[str]:
    return _USUAL.findall(path.lower())


def _splits_named_by_any(paths: Collection[str]) -> list[str]:
    found = {name for path in paths for name in _splits_named_by(path)}
    return [name for name in USUAL_SPLITS if name in found]
