"""The columns of packs: those that `pack` makes, and those that it carries along from the documents."""

from collections.abc import Sequence

import numpy as np

from feedline._checks import listed
from feedline.dataset.base import Dataset
from feedline.dataset.packing.documents import as_vectors, read_documents, where
from feedline.dataset.pad import MASK
from feedline.dataset.request import Request
from feedline.errors import ConfigError
from feedline.formats.columns import as_array, with_numpy_rows
from feedline.native import Ints

TOKENS = "input_ids"
POSITIONS, SEGMENTS = "position_ids", "segment_ids"
BOUNDS, LONGEST = "cu_seqlens", "max_seqlen"

_PROBED = 16
_MOST_PROBED = 1 << 16


def per_token_columns(dataset: Dataset, column: str, named: Sequence[str] | None) -> dict[str, str]:
    """The columns to carry along with `column`, and the dtypes of their packs, judging by the first documents."""
    others = [name for name in (dataset.columns if named is None else named) if name != column]
    if made := [name for name in others if name in (TOKENS, POSITIONS, SEGMENTS, BOUNDS, LONGEST)]:
        raise ConfigError(f"pack makes {listed(made)} itself. Name the other columns to carry along with columns=.")
    carried = {}
    if others and len(positions := _first_documents(dataset, column)):
        table = dataset._read(Request.of(positions, 0, [column, *others]))
        lengths = as_vectors(table[column]).lengths.tolist()
        for name in others:
            arrays = [as_array(value) for value in with_numpy_rows(table[name]).rows()]
            shaped = [(a, n) for a, n in zip(arrays, lengths, strict=True) if a is not None and a.ndim and a.size]
            per_token = sum(array.shape == (length,) for array, length in shaped)
            if name == MASK and named is None:  # a model would take it to allow attention across documents
                _check_unpadded(dataset, positions, arrays)
            elif shaped and 2 * per_token >= len(shaped):  # the others will fail as bad rows
                dtype = np.result_type(*{array.dtype for array, _ in shaped})
                carried[name] = "int64" if dtype.kind in "iu" else dtype.name
            elif shaped or named is not None:
                raise ConfigError(
                    f"Column {name!r} does not have one number for each token of {column!r}, so it cannot be packed. "
                    "Name only the per-token columns with columns=, which may be []."
                )
    return carried


def _check_unpadded(dataset: Dataset, positions: Ints, masks: list[np.ndarray | None]) -> None:
    for position, mask in zip(positions.tolist(), masks, strict=True):
        if mask is not None and not mask.all():
            raise ConfigError(
                f"The {MASK} of {where(dataset, position)} shows padding, which pack would take for tokens. "
                "Cut it off first, with ds.map."
            )


def _first_documents(dataset: Dataset, column: str) -> Ints:
    """A few that are not empty."""
    start, found = 0, np.empty(0, np.int64)
    while start < len(dataset) and not len(found):
        positions = np.arange(start, min(start + min(start + _PROBED, _MOST_PROBED), len(dataset)))
        found = positions[read_documents(dataset, positions, [column])[column].lengths > 0]
        start += len(positions)
    return found[:_PROBED]
