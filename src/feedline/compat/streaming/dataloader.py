"""`StreamingDataLoader`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from feedline.compat.streaming.dataset import StreamingDataset
from feedline.compat.streaming.state import state_at
from feedline.errors import ConfigError
from feedline.integrations._fit_loop import load_overlooked_states


class StreamingDataLoader(DataLoader[Any]):
    """torch's DataLoader, with a state that counts the batches delivered. Other datasets have no state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_samples_yielded, self._has_begun = 0, False
        if not isinstance(self.dataset, StreamingDataset):
            return
        if self.dataset.batch_size != (self.batch_size or 1):
            raise ConfigError(
                f"The dataset has batch_size={self.dataset.batch_size} and the loader batch_size={self.batch_size}. "
                "Give both the same, or no state could say which rows have been consumed."
            )
        if not getattr(self, "in_order", True):
            raise ConfigError("With in_order=False, no state could say which rows have been consumed. Leave it out.")
        vars(self.sampler)["set_epoch"] = _on_epoch  # the one call that Lightning makes before the first batch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.num_samples_yielded, self._has_begun = 0, True
        for batch in super().__iter__():
            self.num_samples_yielded += self.batch_size or 1  # a collate function may pack rows, or hide them
            yield batch

    def state_dict(self) -> dict[str, Any] | None:
        """The position after the last batch delivered. After an epoch's last, it is the next epoch's start."""
        if not isinstance(dataset := self.dataset, StreamingDataset):
            return None
        current, upcoming = dataset._passes.starts()
        if current is None or not self._has_begun:
            return state_at(dataset._ordered, upcoming["epoch"], upcoming["position"])
        ranks = dataset._coordinates.world_size
        consumed = self.num_samples_yielded * ranks
        left_per_rank = -(-(dataset.epoch_size - current["position"] - consumed) // ranks)
        smallest_batch = (self.batch_size or 1) if self.drop_last else 1
        if left_per_rank < smallest_batch:
            return dataset.state_dict(0, True)
        return dataset.state_dict(consumed, False)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        if isinstance(self.dataset, StreamingDataset):
            self.dataset.load_state_dict(obj)
            self.num_samples_yielded, self._has_begun = 0, False


def _on_epoch(epoch: int) -> None:
    load_overlooked_states()
