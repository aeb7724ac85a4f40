"""Batch sizes and their warm-up, in rows of `max_seq_len` over all ranks."""

import math
import re
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from feedline._checks import check_int
from feedline.config.modernbert.block import Block, Keywords
from feedline.errors import ConfigError
from feedline.loader.schedule import step_sizes

_TOKENS = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e\+?\d{1,2})?)(?:tok)?")
_MOST_PHASES = 1 << 16


class Sizes(NamedTuple):
    final: int
    microbatch: int | None  # of one rank
    warm_up: range = range(0)  # the sizes before the final one
    warm_up_tokens: int = 0

    def schedule(self, tokens_per_row: Fraction) -> int | list[tuple[int, int]]:
        """Each size of the warm-up lasts equally many steps, so its share of the tokens grows with it."""
        if not self.warm_up:
            return self.final
        steps_per_size = self.warm_up_tokens / tokens_per_row / sum(self.warm_up)
        first_rows = (math.ceil(steps_per_size * before) for before in accumulate(self.warm_up, initial=0))
        return list(dict(zip(first_rows, [*self.warm_up, self.final], strict=True)).items())


def sizes_of(block: Block, keywords: Keywords, world_size: int) -> Sizes | None:
    """None if no batch size was passed, which the commands that only look at data do not need."""
    per_device, per_step = keywords.device_batch_size, keywords.global_batch_size
    if per_device is None and per_step is None:
        return None
    if per_device is not None and per_step is not None:
        raise ConfigError("Pass device_batch_size or global_batch_size, not both.")
    per_device = None if per_device is None else check_int("device_batch_size", per_device, 1)
    ((_, final),) = step_sizes(per_device, per_step, world_size)
    least, tokens = block.batch_size_warmup_min_size, block.batch_size_warmup_tokens
    if (least is None) != (tokens is None):
        raise ConfigError("A warm-up needs both batch_size_warmup_min_size and batch_size_warmup_tokens.")
    if least is None and not block.sequence_packing:
        return Sizes(final, None)
    micro = _microbatch(keywords.device_microbatch_size, final // world_size)
    if least is None or tokens is None:
        return Sizes(final, micro)
    if least % micro or not 0 < least <= final // world_size:
        raise ConfigError(
            f"batch_size_warmup_min_size={least} must be a multiple of device_microbatch_size={micro}, "
            f"and at most the device's batch size, {final // world_size}."
        )
    warm_up = range(least * world_size, final, micro * world_size)
    check_int("The number of batch sizes in a warm-up", len(warm_up), 0, _MOST_PHASES)
    count = _tokens(tokens)
    return Sizes(final, micro, warm_up, count) if count else Sizes(final, micro)


def _microbatch(given: int | str | None, device_batch_size: int) -> int:
    if given is None or given == "auto":
        raise ConfigError(f"Packing and warm-up need a number as device_microbatch_size, not {given!r}.")
    if device_batch_size % (micro := check_int("device_microbatch_size", given, 1)):
        raise ConfigError(f"device_microbatch_size={micro} must divide the device's batch size, {device_batch_size}.")
    return micro


def _tokens(given: int | str) -> int:
    if not (parts := _TOKENS.fullmatch(str(given).replace("_", "").strip().lower())):
        raise ConfigError(f"batch_size_warmup_tokens must be a number of tokens, such as '5e9tok', not {given!r}.")
    return int(Fraction(parts[1]))
