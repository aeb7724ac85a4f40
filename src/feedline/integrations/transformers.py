"""For the Hugging Face Trainer, and the trainers of TRL and sentence-transformers that extend it."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeGuard

from feedline._checks import listed, require

# The imports below would fail obscurely with an old version.
require("transformers", "transformers", __name__)
require("accelerate", "transformers", __name__)

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import RemoveColumnsCollator

from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.labels import CausalLM, shifted_labels_error
from feedline.dataset.pack.documents import BOUNDS, SEGMENTS
from feedline.dataset.stage import VALID
from feedline.errors import ConfigError, ShortStepError, StateError
from feedline.integrations._other_trainers import (
    SENTENCE_TRANSFORMERS,
    TRL,
    Batching,
    Preparation,
    TrlCollator,
    View,
    batching_of,
    is_from,
    refusal,
    refusing_changes,
    replaced,
    rows_of,
    uncollated,
    unviewed,
    viewed,
    without_excluded,
)
from feedline.integrations._packed_inputs import packed_inputs, transformers_model_in
from feedline.integrations._resuming import OnNewData, checked_policy, resume, steps_left
from feedline.integrations._trainer_data import (
    PACK_COLUMNS,
    Adapt,
    EvaluationBatches,
    Groups,
    PackCollator,
    PackInputs,
    RepeatedBatches,
    RepeatedEvaluation,
    TrainingBatches,
    as_collated,
    check_unshifted,
    gathering_unevenly,
    has_pack_columns,
    refusing_dropped_inputs,
    with_pad_id,
)
from feedline.loader.batches import Collate
from feedline.loader.loader import BaseLoader, EvalLoader, Internals, Loader
from feedline.loader.state import from_bytes

__all__ = ["Trainer", "TrainerMixin", "packed_inputs"]

_STATE_FILE = "feedline_state.json"
_HOOKS = ("get_resumed_dataloader", "_init_training_state", "_save_checkpoint")
_OPTIONS = ("prefetch", "workers", "locality")


class TrainerMixin:
    """Put it before any Trainer class, whose datasets may then be feedline's. Other datasets work as before.

    A trainer is refused if it chooses its rows in a way that the dataset's own order would replace.

    `trainer.loader` is the training loader, and each checkpoint has its state in feedline_state.json. Its sizes follow
    from the per-device batch sizes, `gradient_accumulation_steps` and `dataloader_drop_last`. An order that never
    changes gets a warning, unless `train_sampling_strategy="sequential"`. With a tokenizer as `processing_class`,
    `ds.pad()` does the padding, labels too. In evaluation each row counts once, in the loss, in `compute_metrics` and
    in `predict`.

    Training, evaluation and prediction use `packed_inputs` on any rows with `position_ids` and `segment_ids`. Gradient
    accumulation, label smoothing and `compute_loss_func` see the labels that it gives. A collator must leave each token
    in its place. Your own `compute_loss` gets the model's inputs, and your other columns with
    `remove_unused_columns=False`. A model gets the batch as it is if it is not from transformers, or if its `forward`
    names `segment_ids` or `cu_seqlens`.

    Under GRPO, RLOO and distillation, an epoch's last prompts are left out unless they fill a step, and evaluation may
    repeat a few to fill every rank, as in TRL.

    Args:
        loader_options: `prefetch`, `workers` or `locality`, for the loaders. The Trainer's arguments set the rest.
        on_new_data: What to do with a checkpoint for other data: "error", "restart" or "remix".

    Examples:
        ```python
        class Trainer(TrainerMixin, trl.SFTTrainer):
            pass
        ```
    """

    args: Any
    state: Any
    accelerator: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise ConfigError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, ...).")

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
        self._training: TrainingBatches | None = None
        self._evaluating: EvaluationBatches | RepeatedEvaluation | None = None
        self._is_uneven = False  # whether the ranks' batches may differ in size in this training step
        self._preparation: Preparation | None = None
        if self._insists_on_datasets:
            self._init_on_views(args, options)
        else:
            super().__init__(*args, **options)

    @property
    def _insists_on_datasets(self) -> bool:
        """Whether the trainer takes only the classes of the datasets library, and so is shown views of ours."""
        return is_from(self, TRL) or is_from(self, SENTENCE_TRANSFORMERS)

    def _init_on_views(self: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        with refusing_changes(self):
            self._base.__init__(*map(viewed, args), **{name: viewed(value) for name, value in options.items()})
        self.train_dataset, self.eval_dataset = unviewed(self.train_dataset), unviewed(self.eval_dataset)
        if _is_ours(options.get("train_dataset")) and self.train_dataset is not options["train_dataset"]:
            raise refusal(self, "it trains on a dataset that it makes itself")

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        """TRL tokenizes a whole dataset here. One of ours gets the same preparation later, batch by batch."""
        prepare = self._base._prepare_dataset
        if self._preparation is None and is_from(self, TRL):
            self._preparation = Preparation(lambda rows: prepare(rows, *args, **options), set(next(iter(dataset))))
        return dataset if isinstance(dataset, View) else prepare(dataset, *args, **options)

    def add_model_card_callback(self: Any, *args: Any, **options: Any) -> None:
        """sentence-transformers describes its datasets here, which it can do only for Arrow tables."""
        ours = [
            name for name in ("train_dataset", "eval_dataset") if unviewed(vars(self)[name]) is not vars(self)[name]
        ]
        with replaced(self, **dict.fromkeys(ours)):
            self._base.add_model_card_callback(*args, **options)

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

    def evaluate(self, eval_dataset: Any = None, *args: Any, **options: Any) -> Any:
        with refusing_changes(self):
            shown = viewed(eval_dataset) if self._insists_on_datasets else eval_dataset
            return self._base.evaluate(shown, *args, **options)

    def get_train_dataloader(self: Any) -> Any:
        self.loader = self._training = None
        if isinstance(ds := self.train_dataset, dict) and any(map(_is_ours, ds.values())):
            remedy = "Make one dataset of them with fl.mix, whose group_size= keeps each batch to one source"
            raise refusal(self, "it was given a dict of them to train on", remedy)
        if not _is_ours(ds):
            return self._base.get_train_dataloader()
        if self._preparation:
            self._preparation.check(self, ds)
        batching = batching_of(self, ds, self._own_train_dataloader)
        self._check_order(ds, batching)
        self._training = (self._repeated_batches if batching.repeats else self._training_batches)(ds, batching)
        self.loader = self._training.loader
        return self._training

    def _own_train_dataloader(self, dataset: Any) -> Any:
        with replaced(self, train_dataset=dataset):
            return self._base.get_train_dataloader()

    def _training_batches(self: Any, ds: Dataset, batching: Batching) -> TrainingBatches:
        ds, options, adapt = self._reading(ds, batching)
        step = batching.size * self.args.gradient_accumulation_steps * options["world_size"]
        last: Any = "drop" if batching.drops_last else "short"
        try:
            return TrainingBatches(Loader(ds, batching.size, global_batch_size=step, last=last, **options), adapt)
        except ShortStepError as error:
            raise ConfigError(f"{error.problem} Set dataloader_drop_last=True.") from None

    def _repeated_batches(self: Any, ds: Dataset, batching: Batching) -> RepeatedBatches:
        """Like TRL's sampler, it leaves out the prompts at an epoch's end that do not fill a batch."""
        repeats, accumulated = batching.repeats, self.args.gradient_accumulation_steps
        assert repeats
        prompts, options, adapt = self._reading_groups(ds, batching, repeats.copies)
        if prompts != repeats.prompts:
            raise refusal(self, f"its sampler repeats {repeats.prompts} rows at a time, and its batches hold {prompts}")
        if (step := RepeatedBatches.prompts_per_read(repeats, accumulated)) > len(ds):
            raise ConfigError(f"A step needs {step:,} prompts, but the dataset has {len(ds):,}. Use a smaller batch.")
        loader = Loader(ds, prompts, global_batch_size=step, last="drop", **options)
        return RepeatedBatches(loader, adapt, repeats.times, accumulated)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self.loader is not None else self._base.get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *args: Any, **options: Any) -> Any:
        """The loader ends the epoch. After a change of batch size, the Trainer would misjudge its last step."""
        if self.loader is not None:
            num_batches = self.args.gradient_accumulation_steps
            self._is_uneven = steps_left(self.loader) == 1 or Internals(self.loader).stage.traits.is_bucketed
        return self._base.get_batch_samples(epoch_iterator, num_batches, *args, **options)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        ds = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        ds = self.eval_dataset if ds is None else unviewed(ds)
        own_loader = self._base.get_eval_dataloader
        return self._evaluation(ds, own_loader) if _is_ours(ds) else own_loader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        own_loader = self._base.get_test_dataloader
        return self._evaluation(test_dataset, own_loader) if _is_ours(test_dataset) else own_loader(test_dataset)

    def evaluation_loop(self: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationBatches | RepeatedEvaluation):
            return self._base.evaluation_loop(dataloader, *args, **options)
        with replaced(self, gather_function=dataloader.gather, _evaluating=dataloader), dataloader.loader:
            return self._base.evaluation_loop(dataloader, *args, **options)

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        with self._step_on(model, inputs, self._is_uneven):
            return self._base.training_step(model, inputs, *args, **options)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """In a short step each rank's loss must be the mean of its own rows, since that is how it is weighted."""
        is_short = self._evaluating is not None and self._evaluating.is_short
        averages = self.args.average_tokens_across_devices and not is_short
        with (
            replaced(self.args, average_tokens_across_devices=averages),
            self._step_on(model, inputs, is_short),
        ):
            return self._base.prediction_step(model, inputs, *args, **options)

    @contextmanager
    def _step_on(self: Any, model: Any, inputs: Any, is_uneven: bool) -> Iterator[None]:
        """A subclass that computes the loss itself may drop inputs that it does not know, or gather a value by row."""
        with ExitStack() as stack:
            if type(self).compute_loss is not transformers.Trainer.compute_loss:
                if isinstance(inputs, PackInputs):
                    stack.enter_context(refusing_dropped_inputs(model, inputs))
                if is_uneven and self.args.world_size > 1:
                    stack.enter_context(gathering_unevenly(self.accelerator))
            yield

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """The Trainer would add up a pack's mask, which marks pairs of tokens, as if it marked tokens."""
        if isinstance(inputs, Mapping) and len(getattr(inputs.get("attention_mask"), "shape", ())) != 2:
            inputs = {name: values for name, values in inputs.items() if name != "attention_mask"}
        self._base._track_num_input_tokens(inputs)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, *args: Any
    ) -> Any:
        """Returns the epoch to start in and its batches done, which the Trainer would work out from its step."""
        place = self._base._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, *args)
        if (batches := self._training) is None:
            return place
        if checkpoint is not None and not self.args.ignore_data_skip:
            self._load_loader(batches.loader, Path(checkpoint, _STATE_FILE))
        left = batches.start(self.state.global_step, goes_on=not self.args.ignore_data_skip)
        epoch, done = batches.loader.epoch, max(steps_per_epoch - left, 0)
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
        if self._training is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_bytes(self._training.state_at(self.state.global_step))
        self._base._save_checkpoint(model, trial, *args, **options)

    def _evaluation(self: Any, ds: Dataset, own_loader: Callable[[Any], Any]) -> EvaluationBatches | RepeatedEvaluation:
        if self.args.eval_use_gather_object:
            raise ConfigError("eval_use_gather_object=True cannot leave out filler rows. Return tensors instead.")
        if stage_of(ds).traits.is_bucketed:
            raise ConfigError(
                "The Trainer gathers predictions by a fixed batch size, and bucketed batches differ. Evaluate on the "
                "dataset from before bucket."
            )
        batching = batching_of(self, ds, own_loader)
        if batching.repeats:
            prompts, options, adapt = self._reading_groups(ds, batching, batching.repeats.copies)
            return RepeatedEvaluation(Loader(ds, prompts, **options), adapt, self.accelerator)
        ds, options, adapt = self._reading(ds, batching)
        return EvaluationBatches(
            EvalLoader(ds, batching.size, **options | {"locality": False}), adapt, self.accelerator
        )

    def _check_order(self, ds: Dataset, batching: Batching) -> None:
        strategy = getattr(self.args, "train_sampling_strategy", "random")
        if strategy not in ("random", "sequential"):
            raise ConfigError(
                f"A feedline dataset has its own order, so train_sampling_strategy={strategy!r} cannot apply. "
                "Leave it out. To spare padding, use ds.pack or ds.bucket."
            )
        if strategy == "random" and batching.shuffles and not stage_of(ds).traits.varies_by_epoch:
            warnings.warn(
                "The Trainer does not shuffle a feedline dataset, and this one has the same order in every epoch. "
                "Pass ds.shuffle(seed=0), or set train_sampling_strategy='sequential' if that is meant.",
                stacklevel=3,
            )

    def _options(self: Any) -> dict[str, Any]:
        if self.accelerator.split_batches:
            raise ConfigError("split_batches does not apply to a feedline dataset. Give each device's own batch size.")
        if self.get_sp_size() > 1:
            raise ConfigError("DeepSpeed's sequence parallelism needs a torch DataLoader, not a feedline dataset.")
        peers = self.get_tp_size() * self.get_cp_size()  # these axes are the innermost
        rank, world_size = self.args.process_index // peers, self.args.world_size // peers
        return {"rank": rank, "world_size": world_size, "output": "torch", **self._loader_options}

    def _reading(self: Any, ds: Dataset, batching: Batching) -> tuple[Dataset, dict[str, Any], Adapt]:
        """Returns the dataset to read, the loader's options, and what turns its batches into the model's inputs."""
        self._set_signature_columns_if_needed()
        options, collate = self._options(), batching.collate
        holds_packs = is_from(self, TRL) and (_is_packed(ds) or has_pack_columns(dict.fromkeys(ds.columns)))
        if self._preparation and getattr(self.args, "packing", False) and not holds_packs:
            raise refusal(self, "packing=True packs a whole dataset", "Use ds.tokenize(...).pack(length) instead")
        if self._stacks(ds, collate, holds_packs):
            if holds_packs and "labels" not in ds.columns:
                ds = ds.map_batches(CausalLM())
            return ds, options, self._adapter(ds, stacks=True)
        if is_from(self, SENTENCE_TRANSFORMERS):  # its collator uses the model, as evaluators do in this thread
            return ds, options | {"collate": uncollated}, lambda batch: collate(rows_of(self, batch))
        if is_from(self, TRL):
            collate = TrlCollator(self, ds, collate, self._preparation)
        if self._needs_packed_inputs():
            collate = PackCollator(collate, _is_packed(ds))
        return ds, options | {"collate": collate}, self._adapter(ds, stacks=False)

    def _reading_groups(self: Any, ds: Dataset, batching: Batching, copies: int) -> tuple[int, dict[str, Any], Adapt]:
        """Returns the prompts in a batch over all ranks, and the options and adapter of a loader for them all."""
        options = self._options()
        groups = Groups(copies, options["rank"], options["world_size"])
        prompts, rest = divmod(batching.size * groups.world_size, copies)
        if rest:
            raise ConfigError(f"A batch of {batching.size * groups.world_size} rows does not hold groups of {copies}.")
        if self._preparation:
            raise refusal(self, "it both prepares its rows and repeats them")

        def adapt(batch: Any) -> Any:
            return batching.collate(groups.own_rows(rows_of(self, batch)))

        return prompts, options | {"rank": 0, "world_size": 1, "collate": uncollated}, adapt

    def _stacks(self: Any, ds: Dataset, collate: Collate, holds_packs: bool) -> bool:
        """Whether the loader stands in for a collator that the trainer chose.

        With a tokenizer the Trainer chooses one that pads tokens but not labels. Packs and padded rows need neither.
        TRL's would take a pack for one document.
        """
        collator = collate.data_collator if isinstance(collate, RemoveColumnsCollator) else collate
        if holds_packs and type(collator).__module__ == "trl.trainer.sft_trainer":
            return True
        pads = collator == transformers.DataCollatorWithPadding(self.processing_class)
        is_full = _is_packed(ds) or stage_of(ds).traits.is_padded
        is_default = collator is transformers.default_data_collator or (pads and is_full)
        return is_default and (is_full or not self._preparation)

    def _needs_packed_inputs(self: Any) -> bool:
        """Whether the model is a transformers model that does not read the documents' bounds from a batch itself."""
        parameters = inspect.signature(self.model.forward).parameters
        return transformers_model_in(self.model) is not None and SEGMENTS not in parameters and BOUNDS not in parameters

    def _adapter(self: Any, ds: Dataset, stacks: bool) -> Adapt:
        """Returns the function that turns a loader's batch into the model's inputs."""
        is_packed, separates = _is_packed(ds), self._needs_packed_inputs()
        if shifts := _is_causal_lm(transformers_model_in(self.model)):
            _check_no_shift(ds)
        wanted = self._signature_columns if self.args.remove_unused_columns else None
        pad_id = getattr(getattr(self.data_collator, "tokenizer", None), "pad_token_id", None)
        has_own_loss = type(self).compute_loss is not transformers.Trainer.compute_loss
        takes_valid = VALID in self._signature_columns or (has_own_loss and wanted is None)
        has_stand_ins = stage_of(ds).traits.excludes and not is_packed

        def adapt(batch: Any) -> Any:
            inputs = with_pad_id(as_collated(batch, wanted), pad_id) if stacks else batch
            if not stacks and VALID in batch and is_from(self, TRL):
                inputs = without_excluded(self, batch)
            if separates and (is_packed or has_pack_columns(batch)):
                return self._inputs_for_packs(batch, inputs)
            if has_stand_ins and VALID in batch and not (takes_valid or is_from(self, TRL)):
                inputs = without_excluded(self, {**inputs, VALID: batch[VALID]})  # `label` has become `labels` by now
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
    """This is `transformers.Trainer` with `TrainerMixin`, so it takes feedline datasets and that class's arguments.

    Examples:
        ```python
        trainer = Trainer(model, args, train_dataset=fl.open("data/web").shuffle(seed=0))
        trainer.train(resume_from_checkpoint=True)
        ```
    """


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
