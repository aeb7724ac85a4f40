"""feedline, through the whole Loader."""

import resource
from importlib import import_module
from pathlib import Path

from corpora import TOKENS
from harness import BATCH

WINDOW = 8
TOKEN_OPTIONS = {"dtype": "uint16", "seq_len": TOKENS}


def load(dataset, column="input_ids", **options):
    import feedline as fl

    loader = fl.Loader(dataset, BATCH, **options)
    return lambda: (batch[column] for batch in loader)


def shuffled(path, window=None, **options):
    import feedline as fl

    return load(fl.open(path).shuffle(window=window), **options)


def lance(path, window=None):
    import_module("lance")  # before the clock starts, as for its own readers
    return shuffled(path, window)


def token_file(path):
    import feedline as fl

    return load(fl.open(path, **TOKEN_OPTIONS).shuffle())


def array_record(path):
    import feedline as fl

    return load(fl.open(path, dtypes={"record": "uint16"}).shuffle(), "record")


def few_open_files(path, read=shuffled):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return read(path)


def few_open_token_files(path):
    return few_open_files(path, token_file)


def mixed(path, **options):
    import feedline as fl

    return load(fl.mix({source.name: fl.open(source, **options).shuffle() for source in Path(path).iterdir()}))


def mixed_token_files(path):
    return mixed(path, **TOKEN_OPTIONS)
