"""Which files of a tree are the rows of a split, and which label, caption or metadata goes with each."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from feedline._checks import listed
from feedline.errors import ConfigError, DataError, printable
from feedline.formats.finding import USUAL_SPLITS, paths_of_split, splits_named_by
from feedline.formats.source import Source
from feedline.formats.trees import CAPTIONS, Tree
from feedline.native import Ints
from feedline.order.layout import cumulative
from feedline.storage.derived import Arrays
from feedline.storage.stores.base import media_kind, stem_of

NO_FILE = -1

_ROWS_PER_READ = 1 << 16


class Rows(msgspec.Struct):
    """A dataset's rows, as arrays with a number for each row."""

    files: dict[str, Any]  # for each column of files, their numbers in the tree, or NO_FILE
    starts: dict[str, Any] = {}  # for each column with a list of files in a row, where each row's list starts
    labels: Any = None
    in_metadata: Any = None  # each row's number there
    classes: list[str] = []
    remarks: list[str] = []  # what the user should be warned of

    def as_arrays(self) -> Arrays:
        """Returns the arrays, and after them the rest as JSON, in which each array is its number."""
        arrays: list[np.ndarray] = []

        def number_of(array: np.ndarray) -> int:
            arrays.append(array)
            return len(arrays) - 1

        rest = msgspec.json.encode(self, enc_hook=number_of)
        return [*arrays, np.frombuffer(rest, np.uint8)]

    @classmethod
    def of_arrays(cls, arrays: Arrays) -> Rows:
        rows = msgspec.json.decode(arrays[-1].data, type=cls)
        rows.files, rows.starts = ({name: arrays[n] for name, n in each.items()} for each in (rows.files, rows.starts))
        rows.labels, rows.in_metadata = (None if n is None else arrays[n] for n in (rows.labels, rows.in_metadata))
        return rows


def media_in(tree: Tree, paths: Sequence[str], kind: str, split: str | None) -> list[int]:
    """Returns the numbers of a split's files of one kind. Each folder is judged alone, and named files together."""
    bounds, is_named = cumulative(np.abs(tree.counts)).tolist(), tree.counts < 0
    of_kind = [[n for n in range(*span) if media_kind(paths[n]) == kind] for span in pairwise(bounds)]
    named = [number for numbers, flag in zip(of_kind, is_named, strict=True) if flag for number in numbers]
    folders = [numbers for numbers, flag in zip(of_kind, is_named, strict=True) if numbers and not flag]
    if not (named or folders):
        raise DataError(f"There are no {kind} files in {tree.root.url}, only {listed(paths, 5) or 'folders'}.")
    if split is None:
        for numbers in folders:
            paths_of_split(_without_class_names(paths[number] for number in numbers), None, tree.root.url)
        return [number for numbers in of_kind for number in numbers]
    numbers = [number for numbers in of_kind for number in numbers]
    chosen = set(paths_of_split([paths[number] for number in numbers], split, tree.root.url))
    return [number for number in numbers if paths[number] in chosen]


def _without_class_names(paths: Iterable[str]) -> list[str]:
    """Returns a path for each way in which splits are named, leaving out a word like the class "test tube".

    A word names a split if it is a whole name, or if half of the names beside it have such a word.
    """
    names_in: dict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        while path:
            path, _, name = path.rpartition("/")
            if name in names_in[path]:
                break
            names_in[path][name] = None

    def under(folder: str) -> set[str]:
        words = {name: splits_named_by(name) for name in names_in[folder]}
        are_splits, examples = 2 * sum(map(bool, words.values())) >= len(words), dict[tuple[str, ...], str]()
        for name, found in words.items():
            shown = name if not found or are_splits or name.lower() in USUAL_SPLITS else "*"
            path = f"{folder}/{name}" if folder else name
            for example in [f"{shown}/{rest}" for rest in sorted(under(path))] if path in names_in else [shown]:
                examples.setdefault(tuple(splits_named_by(example) if example != name else found), example)
        return set(examples.values())

    return sorted(under(""))


def rows_of_files(
    paths: Sequence[str],
    chosen: list[int],
    kind: str,
    drop_labels: bool | None,
    classes: Sequence[str] | None,
    where: str,
) -> Rows:
    """Returns a row for each of the chosen files, with the caption beside it and the label of its folder."""
    rows, beside = Rows({kind: np.array(chosen, np.int64)}), defaultdict[str, dict[str, int]](dict)
    for number, path in enumerate(paths):
        if column := CAPTIONS.get(path[path.rfind(".") :].lower()):
            beside[column][path.rpartition(".")[0]] = number
    for column in sorted(beside, reverse=True):  # a caption is a.txt or a.jpg.txt
        found = [beside[column].get(paths[n], beside[column].get(stem_of(paths[n]), NO_FILE)) for n in chosen]
        if max(found) != NO_FILE:
            rows.files[column] = np.array(found, np.int64)
    if drop_labels:
        return rows

    # The classes are those of all splits, so that a label means the same in each.
    folders = [paths[number].rpartition("/")[0] for number in chosen]
    depths = {_depth(folder): folder for folder in set(folders)}
    others = {path.rpartition("/")[0] for path in paths if media_kind(path) == kind}
    name_of = {folder: posixpath.basename(folder or where) for folder in others if _depth(folder) in depths}
    names = sorted(set(name_of.values())) if classes is None else list(classes)
    if drop_labels is None and classes is None:
        splits = [words[0] for name in names if (words := splits_named_by(name))]
        if len(names) < 2 or (len(set(splits)) > 1 and 2 * len(splits) > len(names)):
            return rows
        if len(depths) > 1:
            first, second = sorted(depths.values())[:2]
            rows.remarks.append(
                f"{printable(where)} has {kind} files at several depths, as in {first or '.'!r} and {second!r}, so it "
                "gets no labels. Pass drop_labels=False to label each file by its folder, or True to silence this."
            )
            return rows
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := sorted({name_of[folder] for folder in set(folders)} - numbers.keys()):
        raise ConfigError(f"{where} has the classes {listed(unknown, 5)}, which classes= lacks.")
    rows.labels = np.array([numbers[name_of[folder]] for folder in folders], np.int64)
    rows.classes = list(map(printable, names))
    return rows


def _depth(folder: str) -> int:
    return folder.count("/") + bool(folder)


# Metadata


def file_column(name: str, kind: str) -> str | None:
    """Returns the column that the metadata's column of file names becomes, or None for any other column."""
    if name in ("file_name", "file_names"):
        return kind + "s" * name.endswith("s")
    return name.rpartition("_file_name")[0] if name.endswith(("_file_name", "_file_names")) else None


def rows_of_metadata(tree: Tree, paths: Sequence[str], chosen: list[int], kind: str, metadata: Source) -> Rows:
    """Returns the metadata's rows, less those whose files are of another split."""
    columns = {name: column for name in metadata.columns if (column := file_column(name, kind))}
    if not columns:
        raise DataError(
            f"{metadata.files[0].url} has no column 'file_name' to say which file each row is about, only "
            f"{listed(metadata.columns, 8)}. Add one, pass drop_metadata=True to read the {kind} files alone, or name "
            "the file to read it alone."
        )
    numbers = {path: number for number, path in enumerate(paths)}
    folders = {
        file.url: posixpath.dirname(file.location.path[len(tree.root.path) :].lstrip("/")) for file in metadata.files
    }
    found: dict[str, list[list[int]]] = {name: [] for name in columns}
    for start in range(0, metadata.layout.rows, _ROWS_PER_READ):
        part = np.arange(start, min(start + _ROWS_PER_READ, metadata.layout.rows))
        table, (urls, in_file) = metadata.read(part, list(columns)), metadata.origins(part)
        for name in columns:
            for value, url, row in zip(table[name].rows(), urls, in_file.tolist(), strict=True):
                values = list(value) if name.endswith("s") and isinstance(value, list | np.ndarray) else [value]
                try:
                    found[name].append([_number_of(each, folders[url or ""], numbers) for each in values])
                except KeyError as error:
                    raise DataError(
                        f"Row {row} of {url} names {error}, which is not among the files in its folder. Add the "
                        "file, or mend the row."
                    ) from None
    elsewhere = {number for number, path in enumerate(paths) if media_kind(path) == kind}.difference(chosen)
    kept = [row for row, lists in enumerate(zip(*found.values(), strict=True)) if all(map(elsewhere.isdisjoint, lists))]
    rows, named = Rows({}, in_metadata=np.array(kept, np.int64)), set[int]()
    for name, column in columns.items():
        named.update(files := [number for row in kept for number in found[name][row]])
        rows.files[column] = np.array(files, np.int64)
        if name.endswith("s"):
            rows.starts[column] = cumulative(np.array([len(found[name][row]) for row in kept], np.int64))
    if unnamed := [paths[number] for number in chosen if number not in named]:
        rows.remarks.append(
            f"{printable(metadata.files[0].url)} has no row for {listed(unnamed, 3)}, so they are passed over. Add "
            "rows for them, or pass drop_metadata=True to read every file without it."
        )
    return rows


def _number_of(name: Any, folder: str, numbers: dict[str, int]) -> int:
    """Looks a file up in the listing, so that no name can lead out of the dataset. Raises KeyError."""
    if name is None or name == "":
        return NO_FILE
    path = f"{folder}/{name}" if folder else str(name)
    if (number := numbers.get(path, numbers.get(posixpath.normpath(path.replace("\\", "/"))))) is None:
        raise KeyError(name)
    return number


def metadata_for(paths: Sequence[str], chosen: list[int], metadata: Iterable[int]) -> Ints:
    """Returns those of the metadata files that lie in or above a folder of the chosen files."""
    above = {""}
    for folder in {paths[number].rpartition("/")[0] for number in chosen}:
        while folder not in above:
            above.add(folder)
            folder = folder.rpartition("/")[0]
    return np.array([number for number in metadata if posixpath.dirname(paths[number]) in above], np.int64)
