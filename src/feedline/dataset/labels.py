"""Labels for language models. Padding and filler rows never get one, and none crosses from document to document."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_int, columns_among
from feedline.dataset.map import ReadyMade
from feedline.dataset.pad import IGNORED_LABEL, LOSS_MASKS
from feedline.dataset.stage import VALID, Batch
from feedline.errors import ConfigError
from feedline.native import Words, mix
from feedline.order.keys import subkeys

_DRAWS = 1 << 16  # a token is chosen by 16 bits, so one hash serves four
_LARGEST_ID = 2**32 - 1


class CausalLM(ReadyMade):
    """Adds `labels` for next-token prediction. It leaves out what `labels` or a mask such as `completion_mask` does.

    The masks are `loss_mask`, `label_mask`, `completion_mask` and `assistant_masks`. Labels are int64, and none
    predicts one document from another. `segment_ids` or `eos_id` tells the documents apart.

    Args:
        shift: Whether label t is token t + 1. By default it is token t, since transformers' models shift.
        eos_id: The token that ends a document, for rows that were not packed by `ds.pack`.

    Examples:
        >>> ds = fl.from_arrays({"input_ids": np.array([[5, 6, 7]])})
        >>> ds.map_batches(fl.transforms.CausalLM(shift=True))[0]["labels"]
        array([   6,    7, -100])
    """

    def __init__(self, shift: bool = False, eos_id: int | None = None) -> None:
        self.shift, self._eos_id = bool(shift), None if eos_id is None else check_int("eos_id", eos_id)

    def __call__(self, batch: Batch, keys: Words | None = None) -> Batch:
        tokens = _matrix(batch, "input_ids")
        real = real_tokens(batch)
        predicted = real[:, 1:] & real[:, :-1]  # each token but the first, from the one before it
        if "segment_ids" in batch:
            predicted &= np.diff(_matrix(batch, "segment_ids")) == 0
        if self._eos_id is not None:
            predicted &= tokens[:, :-1] != self._eos_id
        for name in batch.keys() & LOSS_MASKS:
            predicted &= _matrix(batch, name)[:, 1:] != 0
        labels = np.full(tokens.shape, IGNORED_LABEL, np.int64)
        targets = _matrix(batch, "labels") if "labels" in batch else tokens
        np.copyto(labels[:, :-1] if self.shift else labels[:, 1:], targets[:, 1:], "unsafe", where=predicted)
        return {**batch, "labels": labels}


class MaskedLM(ReadyMade):
    """Hides tokens of `input_ids` as BERT does, and adds `labels` for them. Special tokens are never hidden.

    Args:
        tokenizer: A tokenizer or its name, which supplies whichever of the three ids below are not given.
        probability: The chance that a token gets a label.
        mask_share, random_share: The shares of those that become the mask token and a random token.

    Examples:
        >>> ds = fl.from_arrays({"input_ids": np.array([[5, 6, 7, 8]])})
        >>> hide = fl.transforms.MaskedLM(probability=0.5, mask_id=1, vocab_size=10, special_ids=[0, 1])
        >>> ds.map_batches(hide, seed=0)[0]
        {'input_ids': array([1, 1, 1, 8]), 'labels': array([   5,    6,    7, -100])}
    """

    def __init__(
        self,
        tokenizer: Any = None,
        probability: float = 0.15,
        *,
        mask_id: int | None = None,
        vocab_size: int | None = None,
        special_ids: Iterable[int] | None = None,
        mask_share: float = 0.8,
        random_share: float = 0.1,
    ) -> None:
        if tokenizer is not None:
            from feedline.dataset.tokenizers.tokenizer import own_copy

            tokenizer = own_copy(tokenizer)
            its_size, its_specials = tokenizer.size_and_special_ids()
            mask_id = tokenizer.id_for("mask_token") if mask_id is None else mask_id
            vocab_size = its_size if vocab_size is None else vocab_size
            special_ids = its_specials if special_ids is None else special_ids
        if mask_id is None or vocab_size is None:
            raise ConfigError("MaskedLM needs a tokenizer that has a mask token, or else mask_id= and vocab_size=.")
        self._vocab_size = check_int("vocab_size", vocab_size, 1, _LARGEST_ID)
        self._mask_id = check_int("mask_id", mask_id, 0, _LARGEST_ID)
        specials = () if special_ids is None else special_ids
        self._special_ids = np.array([check_int("A special id", id) for id in specials], np.int64)
        self._chosen_below = round(_share("probability", probability) * _DRAWS)
        self._masked_below = _share("mask_share", mask_share)
        both_shares = round(mask_share + _share("random_share", random_share), 9)
        self._random_below = _share("mask_share + random_share", both_shares)

    def __call__(self, batch: Batch, keys: Words) -> Batch:
        tokens = _matrix(batch, "input_ids")
        width = tokens.shape[1]
        draws = mix(subkeys(keys[:, None], np.arange(-(-width // 4)))).view("<u2")[:, :width]
        chosen = (draws < np.uint32(self._chosen_below)) & real_tokens(batch)
        for name in batch.keys() & LOSS_MASKS:
            chosen &= _matrix(batch, name) != 0
        places = np.flatnonzero(chosen)
        places = places[~np.isin(tokens.reshape(-1)[places], self._special_ids)]
        labels = np.full(tokens.shape, IGNORED_LABEL, np.int64)
        labels.reshape(-1)[places] = tokens.reshape(-1)[places]
        return {**batch, "input_ids": self._hidden(tokens, places, keys), "labels": labels}

    def _hidden(self, tokens: np.ndarray, places: np.ndarray, keys: Words) -> np.ndarray:
        fits = np.iinfo(tokens.dtype).max >= max(self._mask_id, self._vocab_size - 1)
        hidden = tokens.astype(tokens.dtype if fits else np.int64, order="C")
        rows, columns = np.divmod(places, max(tokens.shape[1], 1))
        # Of each place's hash, one half decides what happens to it, and the other picks a random token.
        action_bits, token_bits = mix(subkeys(~keys[rows], columns)).view("<u4").reshape(-1, 2).T
        masked, replaced = action_bits < self._masked_below * 2.0**32, action_bits < self._random_below * 2.0**32
        randoms = token_bits.astype(np.uint64) * np.uint64(self._vocab_size) >> np.uint64(32)
        hidden.reshape(-1)[places[replaced]] = np.where(masked, np.uint64(self._mask_id), randoms)[replaced]
        return hidden


def refuse_shifted_labels(tokens: Any, labels: Any, continues: Any) -> None:
    """Raises an error if a row's labels are its next tokens. `continues` marks tokens that follow one of their text."""
    labelled = (labels[:, :-1] != IGNORED_LABEL) & continues[:, 1:]
    is_next, is_own = labels[:, :-1] == tokens[:, 1:], labels[:, :-1] == tokens[:, :-1]
    if ((labelled & is_next & ~is_own).sum(1) > (labelled & ~is_next).sum(1)).any():
        raise shifted_labels_error()


def shifted_labels_error() -> ConfigError:
    return ConfigError(
        "The labels are already shifted: label t is token t + 1. Shifted again, they would teach the model to "
        "skip a token. Make label t token t, as CausalLM() does without shift=True."
    )


def _share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def _matrix(batch: Batch, name: str) -> np.ndarray:
    columns_among(name, list(batch))
    values = batch[name]
    kinds = "iu" if name == "input_ids" else "biuf"
    if not isinstance(values, np.ndarray) or values.ndim != 2 or values.dtype.kind not in kinds:
        raise ConfigError(f"Labels need {name!r} as integers in rows of one length. Call pad or pack first.")
    if values.shape != batch["input_ids"].shape:
        raise ConfigError(f"{name!r} has shape {values.shape}, and 'input_ids' {batch['input_ids'].shape}.")
    return values


def real_tokens(batch: Batch) -> NDArray[np.bool_]:
    """Tells which tokens are neither padding nor filler."""
    real = np.ones(batch["input_ids"].shape, bool)
    for name in batch.keys() & ("attention_mask", "segment_ids"):
        real &= _matrix(batch, name) != 0
    if VALID in batch:
        real &= batch[VALID][:, None]
    return real
