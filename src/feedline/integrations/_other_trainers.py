"""What the subclasses of the Hugging Face Trainer do with their data, and how feedline's datasets get the same.

A subclass may have its own sampler or collator. So it is asked to make its DataLoader, which is looked at and never
run. A feedline loader then does what that one would, or else the trainer is refused.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from feedline._checks import listed
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.pack.documents import TOKENS
from feedline.dataset.pad import IGNORED_LABEL, LOSS_MASKS, mask_of
from feedline.dataset.pipeline import by_row, read_rows
from feedline.dataset.stage import VALID, Request
from feedline.dataset.tokenize import PAIR_COLUMNS
from feedline.errors import ConfigError, RowError
from feedline.formats.columns import RowProblem
from feedline.loader.batches import Collate

Row = dict[str, Any]

TRL, SENTENCE_TRANSFORMERS = "trl", "sentence_transformers"

_PROMPT, _CHOSEN, _REJECTED = PAIR_COLUMNS
_PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_WITHOUT_WORKERS = {
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
}
_RAISE_MAX_LENGTH = "Raise max_length, set it to None, or filter such rows out"


def is_from(value: object, package: str) -> bool:
    """Tells whether a value's class, or one that it extends, belongs to a package."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Gives an object other attributes for a while."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def refusal(trainer: object, reason: str, remedy: str = "Give it a datasets.Dataset") -> ConfigError:
    return ConfigError(f"{type(trainer).__name__} cannot take a feedline dataset: {reason}. {remedy}.")


# Trainers that insist on a datasets.Dataset


class View:
    """This shows a feedline dataset as a `datasets.Dataset` whose rows can be read. It has no Arrow table to change."""

    cache_files = ()

    def __init__(self, ds: Dataset) -> None:
        self.ds = ds

    @property
    def column_names(self) -> list[str]:
        return self.ds.columns

    def __len__(self) -> int:
        return len(self.ds)

    def __iter__(self) -> Iterator[Row]:
        stage = stage_of(self.ds)
        for position in range(len(self)):
            yield from map(as_python, read_rows(stage, by_row(stage, Request.of(np.array([position]), 0))))

    def __repr__(self) -> str:
        return repr(self.ds)


@cache
def _view_class() -> type[View]:
    import datasets  # only the trainers that need it have installed it

    return type("View", (View, datasets.Dataset), {})


def viewed(value: Any) -> Any:
    """Returns a trainer's argument, with a view in the place of each feedline dataset."""
    if isinstance(value, Dataset):
        return _view_class()(value)
    holds_ours = isinstance(value, dict) and any(isinstance(each, Dataset) for each in value.values())
    return {name: viewed(each) for name, each in value.items()} if holds_ours else value


def unviewed(value: Any) -> Any:
    """Undoes `viewed`."""
    if isinstance(value, View):
        return value.ds
    holds_views = isinstance(value, dict) and any(isinstance(each, View) for each in value.values())
    return {name: unviewed(each) for name, each in value.items()} if holds_views else value


@contextmanager
def refusing_changes(trainer: object) -> Iterator[None]:
    """Explains the error that a trainer meets when it does more with a view than to read it."""
    try:
        yield
    except AttributeError as error:
        if not isinstance(error.obj, View):
            raise
        reason = "it rewrites the whole dataset before training, as precompute_ref_log_probs=True and some trainers do"
        raise refusal(trainer, reason) from error


def as_python(row: Row) -> Row:
    """Returns a row with lists and plain numbers, as `datasets` gives it."""
    return {name: v.tolist() if isinstance(v, np.ndarray | np.generic) else v for name, v in row.items()}


# What a trainer's own DataLoader would do


class Repeats(NamedTuple):
    """This is the order of TRL's `RepeatSampler`, with which GRPO makes several completions for each prompt."""

    prompts: int  # in a generation batch, over all ranks
    copies: int  # of each prompt, one after another
    times: int  # that the whole batch is given


class Batching(NamedTuple):
    """This is all that a feedline loader takes over from a trainer's own."""

    size: int
    drops_last: bool
    shuffles: bool
    collate: Collate
    repeats: Repeats | None


def batching_of(trainer: Any, ds: Dataset, make_loader: Callable[[Any], Any]) -> Batching:
    """Returns how a trainer batches a dataset, or refuses one that does more. `make_loader` is its method for that."""
    given = viewed(ds) if is_from(trainer, SENTENCE_TRANSFORMERS) else ds
    args = copy.copy(trainer.args)
    vars(args).update(_WITHOUT_WORKERS)
    if args.train_sampling_strategy != "random":  # sampling by length would read every row
        args.train_sampling_strategy = "sequential"
    unprepared = dict.fromkeys(("prepare", "prepare_data_loader"), lambda loader, *_, **__: loader)
    try:
        with replaced(trainer, args=args), replaced(trainer.accelerator, **unprepared):
            loader = make_loader(given)
    except Exception as error:
        raise refusal(trainer, f"it has its own sampler or loader, which needs more than rows ({error!r})") from error
    if not _iterates_as(loader, data.DataLoader) or loader.dataset is not given or loader.batch_sampler is None:
        raise refusal(trainer, "it has its own loader, which does more than to batch the dataset's rows")
    batches = loader.batch_sampler
    sampler = batches.sampler if _iterates_as(batches, data.BatchSampler) else batches
    repeats = None
    if (utilities := sys.modules.get("trl.trainer.utils")) and _iterates_as(sampler, utilities.RepeatSampler):
        repeats = Repeats(sampler.batch_size, sampler.mini_repeat_count, sampler.repeat_count)
    elif not _takes_each_row_once(sampler, len(ds)):
        raise refusal(
            trainer,
            f"it chooses rows with its own {type(sampler).__name__}, and the dataset's order would replace that",
            "Give it a datasets.Dataset, or leave that sampler out and order the rows with ds.sample or fl.mix",
        )
    shuffles = isinstance(sampler, data.RandomSampler) or getattr(sampler, "shuffle", False)
    return Batching(batches.batch_size, batches.drop_last, shuffles, loader.collate_fn, repeats)


def _iterates_as(value: object, *kinds: Any) -> bool:
    """A subclass counts unless it has its own way to iterate."""
    return any(isinstance(value, kind) and type(value).__iter__ is kind.__iter__ for kind in kinds)


def _takes_each_row_once(sampler: Any, rows: int) -> bool:
    if isinstance(sampler, data.RandomSampler) and (sampler.replacement or sampler.num_samples != rows):
        return False
    if not _iterates_as(sampler, *_PLAIN_SAMPLERS):
        return False
    source: Any = sampler.dataset if isinstance(sampler, data.DistributedSampler) else sampler.data_source
    return len(source) == rows


# TRL's preparation of rows


class Preparation(NamedTuple):
    """This is how a trainer of TRL tokenizes, labels and truncates its dataset."""

    apply: Callable[[Any], Any]  # to a dataset of `datasets`
    columns: set[str]  # of the dataset that it was made with, from which it has chosen how to train

    def check(self, trainer: object, ds: Dataset) -> None:
        """Refuses a training set that was put in the place of another kind, unless it needs no preparing."""
        columns = set(ds.columns) - {VALID}
        if not (columns == self.columns - {VALID} or {TOKENS, "labels"} <= columns or {*PAIR_COLUMNS} <= columns):
            reason = f"it was set up for a dataset with the columns {listed(sorted(self.columns))}"
            raise refusal(trainer, reason, "Pass the dataset as train_dataset= when you make the trainer")


class TrlCollator:
    """This gives a batch's rows the preparation that TRL gives to a whole dataset, and then calls its collator.

    TRL prepares a streamed dataset lazily. So it is given one that holds only the rows of the present batch.
    """

    def __init__(self, trainer: Any, ds: Dataset, collate: Collate, preparation: Preparation | None) -> None:
        import datasets

        self._collate, self._unpads = collate, is_from(trainer.data_collator, TRL)
        has_pairs, takes_prompts = _PROMPT in ds.columns, _PROMPT in trainer._signature_columns
        self._joins_pairs = has_pairs and not takes_prompts  # a reward model scores each whole text
        self._longest_prompt, self._prepared = None, None
        if has_pairs and takes_prompts:  # they are prepared, and only the collator's truncation is left
            cuts_end = getattr(trainer.args, "truncation_mode", None) == "keep_start"
            self._longest_prompt = trainer.args.max_length - 1 if cuts_end and trainer.args.max_length else None
        elif preparation:
            self._rows = rows = [self._as_stored(next(iter(View(ds))))]
            with replaced(trainer.args, shuffle_dataset=False):
                self._prepared = preparation.apply(datasets.IterableDataset.from_generator(lambda: map(dict, rows)))

    def __call__(self, rows: list[Row]) -> Any:
        rows = [self._as_stored(as_python(row)) for row in rows]
        for number, row in enumerate(rows):
            if self._longest_prompt is not None and len(row[_PROMPT]) > self._longest_prompt:
                raise RowProblem(number, f"its prompt alone fills max_length. {_RAISE_MAX_LENGTH}", RowError)
        return self._collate(rows if self._prepared is None else self._prepare(rows))

    def _as_stored(self, row: Row) -> Row:
        """TRL's collators pad for themselves, and would take padding for text."""
        for tokens in (TOKENS, *PAIR_COLUMNS) if self._unpads else ():
            if (mask := row.pop(mask_of(tokens), None)) is not None:
                names = [tokens, "labels", *LOSS_MASKS] if tokens == TOKENS else [tokens]
                row |= {name: list(compress(row[name], mask)) for name in names if name in row}
        if self._joins_pairs:
            prompt = row.pop(_PROMPT)
            row |= {name: prompt + row[name] for name in (_CHOSEN, _REJECTED)}
        return row

    def _prepare(self, rows: list[Row]) -> list[Row]:
        """TRL would drop an excluded row, which has no labels. It keeps its place, so that ranks stay in step."""
        learnt = {number: row for number, row in enumerate(rows) if set(row.get("labels", ())) != {IGNORED_LABEL}}
        prepared = self._run(list(learnt.values()))
        if len(prepared) > len(learnt):
            raise ConfigError(
                "This trainer makes several rows of each one. Store the rows in the form that it trains on."
            )
        if len(prepared) < len(learnt):
            number = next((number for number, row in learnt.items() if not self._run([row])), 0)
            raise RowProblem(number, f"TRL would drop it, as too long for max_length. {_RAISE_MAX_LENGTH}", RowError)
        by_number = dict(zip(learnt, prepared, strict=True))
        return [by_number.get(number) or _shortened(row) for number, row in enumerate(rows)]

    def _run(self, rows: list[Row]) -> list[Row]:
        self._rows[:] = rows
        return list(self._prepared or ())


def _shortened(row: Row) -> Row:
    return row | {name: row[name][:2] for name in (TOKENS, "labels")}


# Rows that stand in for excluded ones


def uncollated(rows: list[Row]) -> dict[str, Any]:
    """Stands for a collator that the trainer's own thread calls later, on `rows_of` the batch."""
    return {"rows": list(map(as_python, rows))}


def rows_of(trainer: object, batch: Mapping[str, Any]) -> list[Row]:
    rows: list[Row] = batch["rows"]
    if VALID in batch:
        raise _cannot_exclude(trainer)
    return rows


def without_excluded(trainer: object, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a collated batch in which the rows that stand in for excluded ones have nothing to learn."""
    inputs = dict(batch)
    valid = inputs.pop(VALID)
    name, blank = ("labels", IGNORED_LABEL) if "labels" in inputs else ("completion_mask", 0)
    if name not in inputs or len(inputs[name]) % len(valid) or (blank and inputs[name].is_floating_point()):
        raise _cannot_exclude(trainer)
    are_valid = valid.repeat(len(inputs[name]) // len(valid))  # all chosen answers come first, and then all rejected
    return inputs | {name: inputs[name].masked_fill(~are_valid.view(-1, *[1] * (inputs[name].ndim - 1)), blank)}


def _cannot_exclude(trainer: object) -> ConfigError:
    reason = "its batches have no integer labels to blank, so it would learn from rows that replace excluded ones"
    return refusal(trainer, reason, "Use ds.filter in place of ds.exclude")
