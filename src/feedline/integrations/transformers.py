"""For the Hugging Face Trainer."""

import inspect
import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeGuard

from feedline._checks import listed, require

# The imports below would fail obscurely with an old version.
require("transformers", "transformers", __name__)
require("accelerate", "transformers", __name__)

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.labels import CausalLM, shifted_labels_error
from feedline.dataset.pack.documents import BOUNDS, SEGMENTS
from feedline.dataset.stage import VALID
from feedline.errors import ConfigError, ShortStepError, StateError
from feedline.integrations._packed_inputs import packed_inputs, transformers_model_in
from feedline.integrations._resuming import OnNewData, checked_policy, resume, steps_left
from feedline.integrations._trainer_data import (
    PACK_COLUMNS,
    Adapt,
    EvaluationBatches,
    PackCollator,
    PackInputs,
    TrainingBatches,
    as_collated,
    check_unshifted,
    has_pack_columns,
    refusing_dropped_inputs,
    with_pad_id,
)
from feedline.loader.loader import BaseLoader, EvalLoader, Loader
from feedline.loader.state import from_bytes

__all__ = ["Trainer", "TrainerMixin", "packed_inputs"]

_STATE_FILE = "feedline_state.json"
_HOOKS = ("get_resumed_dataloader", "_init_training_state", "_save_checkpoint")
_OPTIONS = ("prefetch", "workers", "locality")


class TrainerMixin:
    """Put it before any Trainer class, whose datasets may then be feedline's. Other datasets work as before.

    Args:
        loader_options: `prefetch`, `workers` or `locality`, for the loaders. The Trainer's arguments set the rest.
        on_new_data: What to do with a checkpoint for other data: "error", "restart" or "remix".
    """

    args: Any
    state: Any
    accelerator: Any

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        on_new_data: OnNewData = "error",
        **options: Any,
    ) -> None:
        if missing := [hook for hook in _HOOKS if not hasattr(transformers.Trainer, hook)]:
            raise ConfigError(
                f"The Trainer of transformers {transformers.__version__} no longer has {missing[0]}, which an exact "
                "resume needs. Upgrade feedline, or install an earlier transformers."
            )
        self._loader_options, self._on_new_data = dict(loader_options or {}), checked_policy(on_new_data)
        if unknown := [name for name in self._loader_options if name not in _OPTIONS]:
            raise ConfigError(f"loader_options takes {listed(_OPTIONS)}, not {listed(unknown)}.")
        self.loader: Loader | None = None
        """The training loader, once `train` has begun."""
        self._evaluating: EvaluationBatches | None = None
        self._steps_ahead = 0  # the loader's steps less the Trainer's, which differ after a change of data
        super().__init__(*args, **options)

    @property
    def _base(self) -> Any:
        """The Trainer class after this mixin, of which a type checker knows nothing."""
        return super()

    def train(self, *args: Any, **options: Any) -> Any:
        try:
            return self._base.train(*args, **options)
        finally:
            if self.loader is not None:
                self.loader.close()

    def get_train_dataloader(self: Any) -> Any:
        self.loader = None
        if not _is_ours(ds := self.train_dataset):
            return self._base.get_train_dataloader()
        self._check_order(ds)
        options, size = self._options(ds), self._train_batch_size
        step = size * self.args.gradient_accumulation_steps * options["world_size"]
        last: Any = "drop" if self.args.dataloader_drop_last else "short"
        try:
            self.loader = Loader(ds, size, global_batch_size=step, last=last, **options)
        except ShortStepError as error:
            raise ConfigError(f"{error.problem} Set dataloader_drop_last=True.") from None
        return TrainingBatches(self.loader, self._adapter(ds))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self.loader is not None else self._base.get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *args: Any, **options: Any) -> Any:
        """The loader ends the epoch. After a change of batch size, the Trainer would misjudge its last step."""
        most = num_batches if self.loader is None else self.args.gradient_accumulation_steps
        return self._base.get_batch_samples(epoch_iterator, most, *args, **options)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        ds = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        ds = self.eval_dataset if ds is None else ds
        return self._evaluation(ds) if _is_ours(ds) else self._base.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_ours(test_dataset):
            return self._evaluation(test_dataset)
        return self._base.get_test_dataloader(test_dataset)

    def evaluation_loop(self: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationBatches):
            return self._base.evaluation_loop(dataloader, *args, **options)
        gather = self.gather_function
        self.gather_function, self._evaluating = dataloader.gather, dataloader
        try:
            with dataloader.loader:
                return self._base.evaluation_loop(dataloader, *args, **options)
        finally:
            self.gather_function, self._evaluating = gather, None

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        with self._checking_calls(model, inputs):
            return self._base.training_step(model, inputs, *args, **options)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """In a short step each rank's loss must be the mean of its own rows, since that is how it is weighted."""
        averages = self.args.average_tokens_across_devices
        if self._evaluating is not None and self._evaluating.is_short:
            self.args.average_tokens_across_devices = False
        try:
            with self._checking_calls(model, inputs):
                return self._base.prediction_step(model, inputs, *args, **options)
        finally:
            self.args.average_tokens_across_devices = averages

    def _checking_calls(self: Any, model: Any, inputs: Any) -> AbstractContextManager[None]:
        """A subclass that computes the loss itself may hand the model only the inputs that it knows of."""
        has_own_loss = type(self).compute_loss is not transformers.Trainer.compute_loss
        if has_own_loss and isinstance(inputs, PackInputs):
            return refusing_dropped_inputs(model, inputs)
        return nullcontext()

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """The Trainer would add up a pack's mask, which marks pairs of tokens, as if it marked tokens."""
        if len(getattr(inputs.get("attention_mask"), "shape", ())) != 2:
            inputs = {name: values for name, values in inputs.items() if name != "attention_mask"}
        self._base._track_num_input_tokens(inputs)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, *args: Any
    ) -> Any:
        """Returns the epoch to start in and its batches done, which the Trainer would work out from its step."""
        place = self._base._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, *args)
        if (loader := self.loader) is None:
            return place
        if checkpoint is not None and not self.args.ignore_data_skip:
            self._load_loader(loader, Path(checkpoint, _STATE_FILE))
        self._steps_ahead = loader.step - self.state.global_step
        epoch, done = loader.epoch, max(steps_per_epoch - steps_left(loader), 0)
        if self.state.global_step >= max_steps:  # the Trainer would take one step before it noticed
            epoch = epochs
        elif self.args.max_steps > 0:  # leave its loop enough epochs to get there
            epoch = min(epoch, epochs - math.ceil((done + max_steps - self.state.global_step) / steps_per_epoch))
        return epoch, done * self.args.gradient_accumulation_steps

    def _load_loader(self, loader: Loader, path: Path) -> None:
        if path.exists():
            resume(loader, from_bytes(path.read_bytes()), self._on_new_data)
        elif self._on_new_data != "restart":
            raise StateError(
                f"{path} does not exist, so the place in the data is unknown. "
                "To keep the model and start the data afresh, pass on_new_data='restart'."
            )

    def _save_checkpoint(self: Any, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        """The loader's state goes first, so a checkpoint that the Trainer has finished always has it."""
        if (loader := self.loader) is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            step, trained = loader.step, self.state.global_step + self._steps_ahead
            if step > trained:  # on a signal, the Trainer saves with a step's batches drawn but not yet trained on
                loader.seek(trained)
            (folder / _STATE_FILE).write_bytes(loader.get_state())
            if step > trained:
                loader.seek(step)
        self._base._save_checkpoint(model, trial, *args, **options)

    def _evaluation(self, ds: Dataset) -> EvaluationBatches:
        if self.args.eval_use_gather_object:
            raise ConfigError("eval_use_gather_object=True cannot leave out filler rows. Return tensors instead.")
        if stage_of(ds).traits.is_bucketed:
            raise ConfigError(
                "The Trainer gathers predictions by a fixed batch size, and bucketed batches differ. Evaluate on the "
                "dataset from before bucket."
            )
        loader = EvalLoader(ds, self.args.eval_batch_size, **{**self._options(ds), "locality": False})
        return EvaluationBatches(loader, self._adapter(ds), self.accelerator)

    def _check_order(self, ds: Dataset) -> None:
        strategy = getattr(self.args, "train_sampling_strategy", "random")
        if strategy not in ("random", "sequential"):
            raise ConfigError(
                f"A feedline dataset has its own order, so train_sampling_strategy={strategy!r} cannot apply. "
                "Leave it out. To spare padding, use ds.pack or ds.bucket."
            )
        if strategy == "random" and not stage_of(ds).traits.varies_by_epoch:
            warnings.warn(
                "The Trainer does not shuffle a feedline dataset, and this one has the same order in every epoch. "
                "Pass ds.shuffle(seed=0), or set train_sampling_strategy='sequential' if that is meant.",
                stacklevel=3,
            )

    def _options(self: Any, ds: Dataset) -> dict[str, Any]:
        if self.accelerator.split_batches:
            raise ConfigError("split_batches does not apply to a feedline dataset. Give each device's own batch size.")
        if self.get_sp_size() > 1:
            raise ConfigError("DeepSpeed's sequence parallelism needs a torch DataLoader, not a feedline dataset.")
        peers = self.get_tp_size() * self.get_cp_size()  # these axes are the innermost
        collate = None if self._stacks(ds) else self._get_collator_with_removed_columns(self.data_collator)
        if collate is not None and self._needs_packed_inputs():
            collate = PackCollator(collate, _is_packed(ds))
        rank, world_size = self.args.process_index // peers, self.args.world_size // peers
        return {"rank": rank, "world_size": world_size, "output": "torch", "collate": collate, **self._loader_options}

    def _stacks(self: Any, ds: Dataset) -> bool:
        """Whether the loader stands in for a collator that the Trainer chose.

        With a tokenizer it chooses one that pads tokens but not labels. Packs and padded rows need neither.
        """
        pads = self.data_collator == transformers.DataCollatorWithPadding(self.processing_class)
        return self.data_collator is transformers.default_data_collator or (
            pads and (_is_packed(ds) or stage_of(ds).traits.is_padded)
        )

    def _needs_packed_inputs(self: Any) -> bool:
        """Whether the model is a transformers model that does not read the documents' bounds from a batch itself."""
        parameters = inspect.signature(self.model.forward).parameters
        return transformers_model_in(self.model) is not None and SEGMENTS not in parameters and BOUNDS not in parameters

    def _adapter(self: Any, ds: Dataset) -> Adapt:
        """Returns the function that turns a loader's batch into the model's inputs."""
        stacks, is_packed, separates = self._stacks(ds), _is_packed(ds), self._needs_packed_inputs()
        if shifts := _is_causal_lm(transformers_model_in(self.model)):
            _check_no_shift(ds)
        self._set_signature_columns_if_needed()
        wanted = self._signature_columns if self.args.remove_unused_columns else None
        pad_id = getattr(getattr(self.data_collator, "tokenizer", None), "pad_token_id", None)

        def adapt(batch: Any) -> Any:
            inputs = with_pad_id(as_collated(batch, wanted), pad_id) if stacks else batch
            if separates and (is_packed or has_pack_columns(batch)):
                return self._inputs_for_packs(batch, inputs)
            if shifts:
                check_unshifted(inputs)
            return inputs

        return adapt

    def _inputs_for_packs(self: Any, batch: Any, collated: Any) -> PackInputs:
        """Returns the model's inputs for a packed batch, and the other collated columns, which a subclass may use."""
        if self.get_cp_size() > 1:
            raise ConfigError(
                "Under context parallelism the Trainer takes each row for one document, so those of a pack would see "
                "each other. Use ds.pad(length) in place of ds.pack(length)."
            )
        # It has DataParallel around it only inside the Trainer's loops.
        model = torch.nn.DataParallel(self.model) if self.args.n_gpu > 1 else self.model_wrapped
        layout = {name: batch[name] for name in (*PACK_COLUMNS, VALID) if name in batch}
        inputs = packed_inputs(model, {**layout, **collated})
        others = {name: values for name, values in collated.items() if name not in inputs and name != "attention_mask"}
        if self.args.remove_unused_columns and SEGMENTS not in self._signature_columns:
            others.pop(SEGMENTS, None)
        return PackInputs(inputs | others)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with `TrainerMixin`."""


def _is_ours(ds: Any) -> TypeGuard[Dataset]:
    if isinstance(ds, BaseLoader):
        raise ConfigError(f"The Trainer makes its own loaders. Give it the dataset, not an fl.{type(ds).__name__}.")
    return isinstance(ds, Dataset)


def _is_packed(ds: Dataset) -> bool:
    return bool(stage_of(ds).traits.packs)


def _is_causal_lm(model: Any) -> bool:
    """Whether this is a language model that shifts its labels. Those cut from an encoder-decoder, as BART's, do not."""
    names = {kind.__name__ for kind in type(model).__mro__}
    is_listed = any(
        name.endswith("ForCausalLM") or name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for name in names
    )
    return is_listed and not hasattr(model.config, "decoder_layers")


def _check_no_shift(ds: Dataset) -> None:
    functions = [function.call for function in stage_of(ds).traits.functions]
    if any(isinstance(fn, CausalLM) and fn.shift for fn in functions) and "shift_labels" not in ds.columns:
        raise shifted_labels_error()
