"""A feedline `Loader` in the one shape in which Composer saves a position: a DataLoader's `dataset`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from feedline.compat.states import NEW_PHASE, composer_state, is_at_time_zero, malformed
from feedline.errors import ConfigError, StateError
from feedline.loader.loader import Internals, Loader

_EPOCH_IS_OPEN = "epoch_is_open"


class ComposerDataLoader(DataLoader[Any]):
    """Yields a `Loader`'s batches as they are. Composer's checkpoints then hold its state, and replay nothing.

    The position is the loader's own, so an epoch that `train_subset_num_batches` cuts short goes on in the next. A
    state for other data is refused when training starts, unless `fit(reset_time=True)` begins a new phase.

    Examples:
        ```python
        composer.Trainer(model=model, train_dataloader=ComposerDataLoader(fl.Loader(ds, 8, output="torch")))
        ```
    """

    def __init__(self, loader: Loader) -> None:
        if not isinstance(loader, Loader):
            raise ConfigError(
                f"ComposerDataLoader takes a fl.Loader, not a {type(loader).__name__}. "
                "A fl.EvalLoader has no position to save: give it to Composer as it is."
            )
        super().__init__(CheckpointedBatches(loader), batch_size=None, collate_fn=_unchanged)
        # Composer reads this for its default micro-batch. Passed to torch, it would batch the batches.
        timeline, sharding = Internals(loader).schedule
        vars(self)["batch_size"] = sharding.batch_size or max(timeline.sizes) // loader.world_size
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)


class CheckpointedBatches(IterableDataset[Any]):
    """This dataset yields a loader's batches and saves its state.

    The loader counts for itself, so Composer's count of samples may be in any unit, as it is with packing.
    Under Composer, a state that does not fit is refused when training starts, unless the time has been reset by then.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._pass_is_empty = False
        self._composer: Any = None  # from its loading a state until that is used
        self._refusal: str | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise ConfigError("Each DataLoader worker would repeat the loader's batches. Use fl.Loader(workers=).")
        self._use_loaded_state()
        is_empty, self._pass_is_empty = self._pass_is_empty, False
        return iter(() if is_empty else self.loader)

    def state_dict(self, num_samples: int = 0, from_beginning: bool = True) -> dict[str, Any]:
        self._use_loaded_state()
        # After an epoch's last batch the loader is in the next epoch, but Composer is not until it finds no more.
        state = self.loader.state_dict()
        at_epoch_start = not (state["position"] or state["micro_batches"])
        is_open = bool(num_samples and from_beginning and at_epoch_start)
        return {**state, _EPOCH_IS_OPEN: is_open}

    def load_state_dict(self, obj: Mapping[str, Any] | None) -> None:
        composer, refusal = composer_state(), None
        try:
            self._load(obj)
        except StateError as error:
            refusal = f"{error} {NEW_PHASE}"
            if composer is None:
                raise StateError(refusal) from None
        self._composer, self._refusal = composer, refusal

    def _use_loaded_state(self) -> None:
        if is_at_time_zero(self._composer):
            self._pass_is_empty = False  # Composer no longer has an epoch to end
        elif self._refusal:
            raise StateError(self._refusal)
        self._composer = self._refusal = None

    def _load(self, obj: Mapping[str, Any] | None) -> None:
        if obj is None or (isinstance(obj, Mapping) and "sample_in_epoch" in obj):
            raise StateError("The checkpoint is from another loader, whose order is not this one's.")
        if not isinstance(obj, Mapping):
            raise malformed(f"it is a {type(obj).__name__}, not a dict")
        self.loader.load_state_dict({key: value for key, value in obj.items() if key != _EPOCH_IS_OPEN})
        self._pass_is_empty = bool(obj.get(_EPOCH_IS_OPEN))


def _unchanged(batch: Any) -> Any:
    return batch
