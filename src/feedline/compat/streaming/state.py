"""The state of a `StreamingDataset`, and what can be made of one that MosaicML Streaming saved."""

from collections.abc import Mapping
from typing import Any

from feedline.compat.states import KEY, decode_fields, encode_fields, malformed, number_in
from feedline.dataset.base import Dataset
from feedline.dataset.difference import difference
from feedline.errors import StateError

_LEAVE_IT_OUT = (
    "leave the data's state out (in Composer, load_ignore_keys=['state/dataset_state']). The interrupted epoch then "
    "repeats some rows and misses others"
)


def state_at(dataset: Dataset, epoch: int, position: int) -> dict[str, Any]:
    return {"epoch": epoch, "sample_in_epoch": position, KEY: encode_fields(pipeline=dataset._describe())}


def place_in(state: Any, dataset: Dataset) -> tuple[int, int]:
    """The epoch and position at which a state resumes."""
    if state is None:
        raise StateError(f"The checkpoint has no state for the data. To resume all the same, {_LEAVE_IT_OUT}.")
    if not isinstance(state, Mapping):
        raise malformed(f"it is a {type(state).__name__}, not a dict")
    if KEY not in state and "num_canonical_nodes" in state:
        return _place_in_theirs(state, len(dataset))
    if found := difference(decode_fields(state).get("pipeline"), dataset._describe()):
        raise StateError(
            f"The state is for other data or other arguments: {found}. Resume with the streams, weights and shuffle "
            "settings that it was saved with, or leave the state out to start afresh."
        )
    if (position := number_in(state, "sample_in_epoch")) > len(dataset):
        raise malformed(f"sample_in_epoch is {position:,}, in an epoch of {len(dataset):,} rows")
    return number_in(state, "epoch"), position


def _place_in_theirs(state: Mapping[str, Any], rows: int) -> tuple[int, int]:
    epoch, position = max(number_in(state, "epoch", -1), 0), number_in(state, "sample_in_epoch")
    if 0 < position < rows:
        raise StateError(
            f"MosaicML Streaming saved this state {position:,} samples into epoch {epoch}. feedline has its own "
            "order, so it cannot tell which rows those were. Switch at a checkpoint from the end of an epoch, or "
            f"{_LEAVE_IT_OUT}."
        )
    return epoch, min(position, rows)
