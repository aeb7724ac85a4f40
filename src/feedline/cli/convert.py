"""`feedline convert`."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path

from feedline.cli.common.arguments import add_data, comma_separated, pairs_of, pipeline_of, whole_number
from feedline.cli.common.output import Report, counted, size, table
from feedline.dataset.dataset import Dataset
from feedline.errors import ConfigError
from feedline.writing import write
from feedline.writing.staging import local_folder

_FOR_TOKENIZER = ("text_column", "eos", "no_special_tokens", "max_length", "truncate")
_AS_FLAGS = {  # the library's errors name Python's keywords
    r"\b(overwrite|restart|truncate)=True": r"--\1",
    r"\bworkers=0": "--workers 0",
    r"encodings=\{'(.*)': '(\w+)'\}": r"--encoding \1=\2",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, shuffle=True)
    group = parser.add_argument_group("the output")
    group.add_argument("--out", required=True, metavar="FOLDER", help="a local folder; run it again to resume")
    group.add_argument("--to", choices=("mds", "tokens"), default="mds", help="by default mds")
    group.add_argument("--shard-size", metavar="SIZE", help="such as 256MB; by default 64MiB at most")
    group.add_argument("--workers", type=whole_number(0), metavar="N", help="by default one for each core")
    group.add_argument("--ray", action="store_true", help="use the Ray cluster that is running")
    group.add_argument("--overwrite", action="store_true", help="replace a dataset there, once the new one is whole")
    group.add_argument("--restart", action="store_true", help="discard unfinished work there")
    group = parser.add_argument_group("for MDS")
    group.add_argument("--compression", metavar="CODEC", help="zstd, snappy, gz, br or bz2, perhaps as in zstd:9")
    group.add_argument("--hashes", action="extend", type=comma_separated, metavar="A,B", help="such as sha1,xxh64")
    group.add_argument("--encoding", action="append", metavar="COLUMN=ENCODING", help="such as x=float32; may repeat")
    group = parser.add_argument_group("for token files")
    group.add_argument("--token-column", metavar="NAME", help="by default input_ids")
    group.add_argument("--dtype", metavar="TYPE", help="by default the narrowest that holds the ids")
    group = parser.add_argument_group("tokenizing")
    group.add_argument("--tokenizer", metavar="NAME", help="a tokenizer's file or folder, or its name on the Hub")
    group.add_argument("--text-column", metavar="NAME", help="by default text")
    group.add_argument("--eos", action="store_true", help="end each document with the tokenizer's end token")
    group.add_argument("--no-special-tokens", action="store_true", help="leave out such tokens as [CLS]")
    group.add_argument("--max-length", type=whole_number(1), metavar="N", help="refuse a row with more tokens")
    group.add_argument("--truncate", action="store_true", help="cut it instead")


def run(args: argparse.Namespace) -> Report:
    folder = local_folder(args.out)
    pipeline = pipeline_of(args)
    for source in pipeline.sources:
        _refuse_nesting(folder, source["path"], source.get("split"))
    if not args.tokenizer and (flags := [key for key in _FOR_TOKENIZER if getattr(args, key)]):
        raise ConfigError(f"--{flags[0].replace('_', '-')} needs --tokenizer.")
    encodings = pairs_of(args.encoding, "--encoding", str) or None
    try:
        return write(
            _tokenized(pipeline.dataset(), args),
            folder,
            format=args.to,
            encodings=encodings,
            compression=args.compression,
            hashes=args.hashes,
            column=args.token_column,
            dtype=args.dtype,
            shard_size=args.shard_size,
            workers=args.workers,
            ray=args.ray,
            overwrite=args.overwrite,
            restart=args.restart,
        )
    except ConfigError as error:
        message = str(error)
        for keyword, flag in _AS_FLAGS.items():
            message = re.sub(keyword, flag, message)
        raise ConfigError(message) from error


def lines(report: Report) -> Iterator[str]:
    files = f"{counted(report['files'], 'file')}, {size(report['bytes'])}"
    yield f"Wrote {counted(report['rows'], 'row')} to {report['folder']} as {report['format']}: {files}."
    if resumed := report["rows_resumed"]:
        yield f"An earlier run had written {resumed:,} of them."
    yield from table(["column", "encoding"], report["encodings"].items())


def _refuse_nesting(folder: str, paths: str | list[str], split: str | None) -> None:
    """Refuses an output folder inside a source.

    A folder is searched at any depth, so the output would be found in place of the source from then on.
    """
    for given in paths if isinstance(paths, list) else [paths]:
        path = os.path.expanduser(str(given))  # `fl.open` refuses what is no path
        split_folder = Path(path, split or "")
        searched = split_folder if os.path.isfile(split_folder / "index.json") else path  # an index spares the search
        if os.path.isdir(searched) and Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(searched)):
            raise ConfigError(f"{folder} is, or lies in, {path}, which is being read. Write to a folder outside it.")


def _tokenized(ds: Dataset, args: argparse.Namespace) -> Dataset:
    if not args.tokenizer:
        return ds
    return ds.tokenize(
        args.tokenizer,
        args.text_column or "text",
        special_tokens=not args.no_special_tokens,
        eos=args.eos,
        max_length=args.max_length,
        truncate=args.truncate,
    )
