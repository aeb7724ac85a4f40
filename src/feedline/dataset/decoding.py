"""What `DecodeImages` and `DecodeAudio` share, `DecodeAudio` itself, and the stage behind `fl.open(decode=False)`."""

import copy
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from feedline._checks import check_flag, check_int, columns_among, require
from feedline.dataset.map import MOST_THREADS, ReadyMade, Unstacked, on_threads, once_each
from feedline.dataset.pipeline import explained
from feedline.dataset.stage import Batch, Request, Transformed
from feedline.errors import ConfigError, FeedlineError, RowError
from feedline.formats.columns import RowProblem, Table
from feedline.formats.media import Media, NamedFile, undecodable
from feedline.native import Words, mix
from feedline.order.keys import subkeys
from feedline.order.layout import cumulative
from feedline.storage.threads import usable_cores

_DEFAULT_THREADS = 8  # at most; beyond that they mostly wait for the GIL
_HIGHEST_RATE = 1 << 20
_FRAMES_PER_READ = 1 << 20
_SIZE_IN_LOG = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7F000000  # a writer to a pipe cannot go back to its header, and leaves at least this there


class Undecoded(Transformed):
    """This gives the stored bytes of images, audio and video."""

    op = "undecoded"
    is_described = False  # a run may take to `decode=False` when it resumes

    def read(self, request: Request) -> Table:
        table = self.input.read(request)
        for name, column in table.items():
            try:
                table[name] = column.undecoded() if isinstance(column, Media) else column
            except RowProblem as problem:
                raise explained(self, problem, name, request) from None
        return table

    def settings(self) -> dict[str, Any]:
        return {}


class Files(NamedTuple):
    """These are the files of one batch, with the row that holds each, and a key for each if the rows have keys."""

    values: Sequence[Any]
    rows: Sequence[int]
    keys: Words | None


class FileDecoder(ReadyMade, ABC):
    """Such a transform decodes the files in one column, on threads. A row holds a file, or a list of them."""

    noun: str  # what errors call a file
    is_row_wise = True
    _memo: dict[Any, Any] | None = None

    def __init__(self, column: str, threads: int | None) -> None:
        if not isinstance(column, str):
            raise ConfigError(
                f"{type(self).__name__} takes the name of one column, not {column!r}. If a row's file may be in any of "
                "several, put it in one with ds.map first."
            )
        self._column = column
        self._threads = None if threads is None else check_int("threads", threads, 1, MOST_THREADS)

    def __call__(self, batch: Batch, keys: Words | None = None) -> Batch:
        columns_among(self._column, list(batch))
        values = list(batch[self._column])
        if not any(isinstance(value, list | tuple) for value in values):
            return {**batch, **self._columns_from(Files(values, range(len(values)), keys), batch)}
        lists = [value if isinstance(value, list | tuple) else [value] for value in values]
        bounds = cumulative(np.array(list(map(len, lists))))
        rows = np.repeat(np.arange(len(lists)), np.diff(bounds))
        if keys is not None:
            keys = mix(subkeys(keys[rows], np.arange(len(rows)) - bounds[rows]))
        made = self._columns_from(Files([file for each in lists for file in each], rows.tolist(), keys), batch)
        return {**batch, **{name: Unstacked(made[name][a:b] for a, b in pairwise(bounds)) for name in made}}

    def remembering(self, memo: dict[Any, Any]) -> Self:
        decoder = copy.copy(self)
        decoder._memo = memo if self.is_row_wise else None
        return decoder

    @abstractmethod
    def _columns_from(self, files: Files, batch: Batch) -> Batch:
        """Returns the new columns, with a value for each file."""

    def _each(self, files: Files, decode: Callable[[int, Any], Any]) -> list[Any]:
        """Returns `decode(number, file)` for each file. It gets bytes in place of Hugging Face's dicts."""

        def decoded(number: int) -> Any:
            file = files.values[number]
            if isinstance(file, Mapping) and "bytes" in file:
                file = NamedFile(dict(file))
            if isinstance(file, NamedFile):
                file = file.stored()
            is_bytes = isinstance(file, np.ndarray) and file.ndim == 1 and file.dtype == np.uint8
            return decode(number, bytes(file) if is_bytes or isinstance(file, bytearray | memoryview) else file)

        action: Callable[[int], Any] = decoded
        if self._memo is not None and files.keys is not None:
            action = once_each(decoded, self._memo, files.keys.tolist(), Exception)

        def one(number: int) -> Any:
            file, row = files.values[number], files.rows[number]
            if file is None:
                raise RowProblem(row, f"its {self.noun} does not decode (it is null)", RowError)
            try:
                return action(number)
            except NoFileError:
                holds = f"holds a {type(file).__name__}, not an {self.noun} file's bytes"
                raise RowProblem(row, f"column {self._column!r} {holds}") from None
            except (FeedlineError, MemoryError):  # no fault of the row
                raise
            except Exception as error:  # decoders raise many kinds
                raise undecodable(row, f"its {self.noun}", error) from error

        return on_threads(one, len(files.values), self._threads or min(usable_cores(), _DEFAULT_THREADS))


class NoFileError(Exception):
    """A column holds something else than files, which is a mistake in the pipeline and not a bad row."""


class DecodeAudio(FileDecoder):
    """Turns a column of WAV, FLAC, MP3, Ogg or Opus files into float32 waveforms. Call `pad` or `ragged` after it.

    Args:
        sampling_rate: The rate to resample to. With None each clip keeps its own, and a column `sampling_rate` has it.
        mono: Whether to average the channels. If not, a waveform has the shape (samples, channels).
        threads: How many clips to decode at once. By default one for each core, up to 8.

    Examples:
        ```python
        clips = fl.open("data/speech").map_batches(fl.transforms.DecodeAudio("flac", 16_000)).pad(columns=["flac"])
        ```
    """

    noun = "audio"

    def __init__(
        self, column: str = "audio", sampling_rate: int | None = None, mono: bool = True, *, threads: int | None = None
    ) -> None:
        super().__init__(column, threads)
        require("soundfile", "audio", "Decoding audio")
        require("soxr", "audio", "Decoding audio")
        self._rate = None if sampling_rate is None else check_int("sampling_rate", sampling_rate, 1, _HIGHEST_RATE)
        self._mono = check_flag("mono", mono)

    def _columns_from(self, files: Files, batch: Batch) -> Batch:
        clips = self._each(files, self._clip)
        made: Batch = {self._column: [samples for samples, _ in clips]}
        if self._rate is None or "sampling_rate" in batch:  # a stored rate would now be wrong
            made["sampling_rate"] = np.array([rate for _, rate in clips], np.int64)
        return made

    def _clip(self, number: int, data: Any) -> tuple[np.ndarray, int]:
        import soundfile
        import soxr

        if not isinstance(data, bytes):
            raise NoFileError
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                # A damaged header may promise any length, so memory is taken only as samples arrive.
                parts = [file.read(_FRAMES_PER_READ, "float32", always_2d=True)]
                while len(parts[-1]) == _FRAMES_PER_READ:
                    parts.append(file.read(_FRAMES_PER_READ, "float32", always_2d=True))
                if _is_cut_short(file, sum(map(len, parts)), data):
                    raise ValueError("the file is cut short")
        except soundfile.LibsndfileError as error:  # its own text has an address in memory
            raise ValueError(error.error_string) from error
        samples = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if self._mono:
            samples = samples[:, 0] if file.channels == 1 else sum(samples.T) / np.float32(file.channels)
        rate = self._rate or file.samplerate
        return samples if rate == file.samplerate else soxr.resample(samples, file.samplerate, rate), rate


def _is_cut_short(file: Any, frames: int, data: bytes) -> bool:
    """libsndfile would give a shorter clip, which no longer matches its transcript."""
    if file.format == "MP3":  # without a Xing header, its length is only an estimate
        return frames < 0.99 * file.frames and re.search(rb"(Xing|Info)\0\0\0", data) is not None
    if file.format == "OGG":  # the last page must be whole, and have the flag that ends a stream
        page = data[data.rfind(b"OggS") :]
        return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return any(int(found) + 1 < int(told) < _UNKNOWN_SIZE for told, found in _SIZE_IN_LOG.findall(file.extra_info))
