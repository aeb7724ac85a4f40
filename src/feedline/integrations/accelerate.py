"""For Hugging Face accelerate."""

from collections.abc import Iterator, Mapping
from typing import Any

from feedline._checks import require
from feedline.errors import ConfigError
from feedline.integrations._resuming import OnNewData, batches_done, checked_policy, resume
from feedline.loader.loader import EvalLoader, Internals, Loader

require("accelerate", "accelerate", __name__)

from accelerate.utils import send_to_device

__all__ = ["PreparedLoader", "prepare"]


def prepare(accelerator: Any, loader: Loader | EvalLoader, *, on_new_data: OnNewData = "error") -> "PreparedLoader":
    """Does what `accelerator.prepare` does for a DataLoader, less the sharding, which the loader has done.

    Batches go to the device, `accumulate` steps at an epoch's end, `gather_for_metrics` leaves out filler rows,
    and `save_state` and `load_state` include a `Loader`.

    Args:
        on_new_data: What `load_state` does with a checkpoint for other data: "error", "restart" or "remix".

    Examples:
        ```python
        batches = prepare(accelerator, fl.Loader(ds, batch_size=8, output="torch"))
        accelerator.load_state("checkpoint")
        ```
    """
    prepared = PreparedLoader(accelerator, loader, checked_policy(on_new_data))
    if isinstance(loader, Loader):
        accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader:
    """This is what `prepare` returns, to iterate over. `loader` is the one that it wraps, for `epoch` and the like.

    Examples:
        ```python
        while batches.loader.epoch < 3:
            for batch in batches:
                train_on(batch)
        ```
    """

    def __init__(self, accelerator: Any, loader: Any, on_new_data: OnNewData) -> None:
        if not isinstance(loader, Loader | EvalLoader):
            raise ConfigError(f"prepare takes an fl.Loader or an fl.EvalLoader, not a {type(loader).__name__}.")
        self._internals = internals = Internals(loader)
        internals.check_rank()
        peers = accelerator.parallelism_config.non_data_parallel_size if accelerator.parallelism_config else 1
        if peers > 1 and internals.rank_is_detected:
            raise ConfigError(
                f"The accelerator has model-parallel groups of {peers}, whose members need the same rows. "
                "Give the loader mesh=accelerator.torch_device_mesh."
            )
        timeline, sharding = internals.schedule
        self._has_micro_batches = any(sharding.batches_in(size, size) > 1 for size in timeline.sizes)
        if sharding.pad and (self._has_micro_batches or len(timeline.sizes) > 1):
            raise ConfigError(
                "gather_for_metrics can leave out filler rows only if all steps are one batch of one size. "
                "Give a padded loader batch_size or one global_batch_size, not both."
            )
        if sharding.pad and internals.stage.traits.is_bucketed and loader.world_size > 1:
            raise ConfigError(
                "gather_for_metrics needs as many rows on each rank, and bucketed batches differ. Evaluate on the "
                "dataset from before bucket, or leave this loader unprepared and add up the rows that are _valid."
            )
        self.loader: Any = loader
        self._accelerator, self._on_new_data = accelerator, on_new_data
        # accelerate reads these two: the real rows, over all ranks, come first in a padded last batch.
        self.end_of_dataloader, self.remainder = False, 0
        # Where peers have the same rows, a gather has them again, and trimming its end would cut real ones.
        self._trims = sharding.pad and loader.world_size == accelerator.num_processes

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        accelerator, timeline = self._accelerator, self._internals.schedule.timeline
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch, rows_left in self._batches():
                self.end_of_dataloader = rows_left is not None
                self.remainder = (rows_left or 0) % timeline.sizes[0] if self._trims else 0
                yield send_to_device(batch, accelerator.device) if accelerator.device_placement else batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self.loader.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        resume(self.loader, state, self._on_new_data)
        # accelerate's own count of batches is for the old sizes, and ranks that are new have none.
        delivered = self._internals.cursor.delivered
        self._accelerator.step = delivered if self._has_micro_batches else batches_done(self.loader)

    def _batches(self) -> Iterator[tuple[Any, int | None]]:
        """Yields each batch, and for an epoch's last, the rows that the epoch had left over all ranks."""
        loader, rows = self.loader, len(self._internals.dataset)
        if isinstance(loader, EvalLoader):
            last = len(loader) - 1
            for number, batch in enumerate(loader):
                yield batch, (rows if number == last else None)
            return
        before = self._internals.cursor
        for batch in loader:
            yield batch, (rows - before.position if loader.epoch > before.epoch else None)
            before = self._internals.cursor
