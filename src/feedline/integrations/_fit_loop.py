"""What keeps a loader right under Lightning with no callback. Lightning is not imported here.

`import feedline` imports this module, which adds its hook to every loader. The hook runs as Lightning announces an
epoch, which is the last moment before it takes a batch.
"""

from typing import Any

from feedline._callers import caller
from feedline._checks import check_version
from feedline.errors import ConfigError, StateError
from feedline.loader.loader import EPOCH_HOOKS, Internals, Loader


def load_overlooked_states() -> None:
    """Loads the loaders' states from a checkpoint where Lightning has not.

    It loads none between epochs, nor if `estimated_stepping_batches` made it set the loaders up early.
    """
    if (loop := _resuming_loop()) is None:
        return
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    # With reloading, an unbroken run would have new loaders here too, perhaps over other data.
    if not states or (loop.trainer.reload_dataloaders_every_n_epochs and not loop.restarting):
        return
    try:
        loop._combined_loader._load_state_dicts(states)
    except StateError as error:
        error.add_note("To keep the model and start on new data, use the callback ExactResume(on_new_data='restart').")
        raise
    iter(loop._data_fetcher)  # torchdata's loaders apply a state only to a new iterator


def _on_epoch(loader: Loader) -> None:
    internals = Internals(loader)
    if _resuming_loop() and internals.is_fresh:
        load_overlooked_states()
    if internals.is_fresh:
        _check_fresh_start(loader.world_size if internals.rank_is_detected else None)


def _check_fresh_start(detected_ranks: int | None) -> None:
    """Checks a loader that no state has reached against Lightning's ranks, and that no epoch starts again."""
    if (loop := _fit_loop()) is None:
        return
    strategy, batches = loop.trainer.strategy, loop.epoch_loop.batch_progress
    ranks = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
    if ranks and detected_ranks and ranks != detected_ranks:
        raise ConfigError(
            f"The loader splits the data among {detected_ranks} ranks, but {type(strategy).__name__} has {ranks} "
            "data-parallel ranks. Give the loader mesh=self.device_mesh, or rank and world_size."
        )
    if _resuming_loop() and loop.restarted_mid_epoch and batches.current.processed and not batches.is_last_batch:
        raise StateError(
            f"The checkpoint is {batches.current.processed:,} batches into an epoch, but has no state for this "
            "loader, so that epoch's data would start again. Switch loaders at the end of an epoch, or accept that "
            "with the callback ExactResume(on_new_data='restart')."
        )


def _fit_loop() -> Any:
    loop = caller("_FitLoop")
    return loop if loop is not None and loop.trainer.training else None


def _resuming_loop() -> Any:
    """Returns the fit loop if it began from a checkpoint. An old Lightning can train, but miscounts when it resumes."""
    if (loop := _fit_loop()) is None or loop.trainer.ckpt_path is None:
        return None
    check_version(type(loop).__module__, "Resuming a loader under Lightning")
    return loop


EPOCH_HOOKS.append(_on_epoch)
