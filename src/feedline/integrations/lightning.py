"""For Lightning, under either of its package names."""

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

import torch

from feedline._checks import require
from feedline.dataset.stage import VALID
from feedline.errors import ConfigError, StateError
from feedline.integrations._resuming import OnNewData, batches_done, checked_policy, resume
from feedline.integrations.torch import TrackedLoader
from feedline.loader.loader import Loader

__all__ = ["ExactResume", "log_mean"]

_COUNTERS = ("ready", "started", "processed", "completed")


def _package() -> Any:
    """Imports Lightning under the name that the user has, since a Trainer takes only its own package's callbacks."""
    old_name = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    has_only_old = not importlib.util.find_spec("lightning") and importlib.util.find_spec("pytorch_lightning")
    name = "pytorch_lightning" if old_name or has_only_old else "lightning.pytorch"
    require(name, "lightning", __name__)
    return sys.modules[name]


class ExactResume(_package().Callback):  # type: ignore[misc]
    """Resumes the training loader from any checkpoint of `Trainer.fit`, on any number of ranks.

    Lightning alone keeps its count of batches, which is wrong at another size, and loses a step that was under way.

    A run that resumes after an epoch's last batch starts with the next epoch, and does not validate the last one again.
    With `limit_train_batches`, each of Lightning's epochs reads on from the one before. A mid-epoch checkpoint from
    another kind of loader needs `on_new_data="restart"`, which starts that epoch's data again.

    This module works with `lightning` or `pytorch_lightning`. Import yours first.

    Args:
        on_new_data: What to do with a checkpoint for other data: "error", "restart" or "remix".

    Examples:
        ```python
        L.Trainer(callbacks=[ExactResume()]).fit(model, ckpt_path="last")
        ```
    """

    def __init__(self, *, on_new_data: OnNewData = "error") -> None:
        self._on_new_data = checked_policy(on_new_data)
        self._states_to_load: list[Any] | None = None
        self._states_after_last_step: list[Any] = []

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not (loop := checkpoint.get("loops", {}).get("fit_loop")):
            return
        self._states_to_load = loop["state_dict"].pop("combined_loader", [])
        batches = loop["epoch_loop.batch_progress"]
        if batches["is_last_batch"] and batches["current"]["processed"] == batches["current"]["ready"]:
            _finish_epoch(loop)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        states, self._states_to_load = self._states_to_load, None
        if states is not None:
            self._load(trainer, states)
        self._states_after_last_step = _states(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not trainer.fit_loop._should_accumulate():
            self._states_after_last_step = _states(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Saves the states from before a step that is under way, since a checkpoint holds no gradients."""
        loop = checkpoint.get("loops", {}).get("fit_loop")
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        under_way = batches.processed < batches.ready or trainer.fit_loop._should_accumulate()
        if loop and self._states_after_last_step and under_way:
            loop["state_dict"]["combined_loader"] = self._states_after_last_step

    def _load(self, trainer: Any, states: list[Any]) -> None:
        fit_loop, loaders = trainer.fit_loop, _stateful(trainer)
        if len(states) != len(loaders):
            if self._on_new_data != "restart":
                raise StateError(
                    f"The checkpoint has the states of {len(states)} loaders, but training uses {len(loaders)}. "
                    "To keep the model and start the data afresh, use ExactResume(on_new_data='restart')."
                )
            states = _states(trainer)
        for loader, state in zip(loaders, states, strict=True):
            if (ours := _our_loader(loader)) is not None:
                resume(ours, state, self._on_new_data)
            else:
                loader.load_state_dict(state)
        iter(fit_loop._data_fetcher)  # torchdata's loaders apply a state only to a new iterator
        # With limit_train_batches or several loaders, Lightning's epochs are not a loader's.
        ours = _our_loader(loaders[0]) if len(loaders) == 1 else None
        if ours is not None and trainer.num_training_batches == len(ours):
            _count_from(fit_loop.epoch_loop.batch_progress, batches_done(ours))


def log_mean(module: Any, name: str, values: torch.Tensor, batch: Mapping[str, Any], **options: Any) -> None:
    """Logs the mean of one value for each row, over the real rows of all ranks and batches.

    Every rank must call it. `options` go to `module.log`.

    Examples:
        ```python
        def validation_step(self, batch):
            log_mean(self, "val_loss", self.loss_of_each_row(batch), batch)
        ```
    """
    valid = torch.as_tensor(batch[VALID], device=values.device) if VALID in batch else None
    if values.ndim != 1 or (valid is not None and len(values) != len(valid)):
        raise ConfigError(f"log_mean takes one value for each row, not a tensor of shape {tuple(values.shape)}.")
    real = values.detach().float() if valid is None else values.detach().float()[valid]
    sums = torch.stack([real.sum(), real.new_tensor(len(real))])
    total, rows = module.trainer.strategy.reduce(sums, reduce_op="sum")
    module.log(name, total / rows, batch_size=int(rows), **{"sync_dist": True, **options})


def _stateful(trainer: Any) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader.flattened
    return [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


def _states(trainer: Any) -> list[Any]:
    return [loader.state_dict() for loader in _stateful(trainer)]


def _our_loader(loader: Any) -> Loader | None:
    inner = loader._loader if isinstance(loader, TrackedLoader) else loader
    return inner if isinstance(inner, Loader) else None


def _finish_epoch(loop: dict[str, Any]) -> None:
    """Marks a checkpoint's epoch as finished.

    Several hooks save after an epoch's last batch, and from some Lightning would go on in the same epoch.
    """
    for tracker in loop["epoch_progress"].values():
        tracker.update(dict.fromkeys(_COUNTERS, tracker["started"]))
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"], batches["current"] = False, dict.fromkeys(_COUNTERS, 0)
    batches["total"] = dict.fromkeys(_COUNTERS, batches["total"]["processed"])
    for tracker in loop["epoch_loop.val_loop.batch_progress"].values():
        if isinstance(tracker, dict):
            tracker.update(dict.fromkeys(_COUNTERS, tracker["completed"]))


def _count_from(progress: Any, done: int) -> None:
    """Sets Lightning's count of the batches done in this epoch.

    The counters keep their differences, from which Lightning tells in which hook it was stopped.
    """
    shift = done - progress.current.processed
    for name in _COUNTERS:
        setattr(progress.current, name, getattr(progress.current, name) + shift)
    progress.is_last_batch = False
