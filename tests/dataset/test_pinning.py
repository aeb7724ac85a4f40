"""Rebuilding a pipeline over an earlier version of its table. tests/loader/test_versions.py has the usual cases."""

import pytest
from columnar import write_lance
from support import ids

import feedline as fl
from feedline.samplers import Cached, LabelWeighted, Weighted


def labelled(ds):
    return ds.map_batches(lambda batch: {**batch, "label": batch["id"] % 2})


def mixed(ds, weights, **options):
    return fl.mix({"a": ds.shuffle(), "b": ds.select(range(100))}, weights, **options)


PIPELINES = {
    "weights in a column": lambda ds: ds.sample(Weighted("id")),
    "cached weights": lambda ds: ds.sample(Cached(Weighted("id"))),
    "labels without replacement": lambda ds: labelled(ds).sample(LabelWeighted("label", replacement=False)),
    "sizes as weights": lambda ds: mixed(ds, [len(ds), 100]),
    "sizes as weights of a fixed mix": lambda ds: mixed(ds, [len(ds), 100], redraw=False),
    "weights that only now equal the sizes": lambda ds: mixed(ds, [3, 1]),
    "the same in a fixed mix": lambda ds: mixed(ds, [3, 1], redraw=False),
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_a_loader_that_has_read_the_latest_version_goes_back(tmp_path, pipeline):
    path = tmp_path / "a.lance"
    write_lance(path, 0, 203)
    with fl.Loader(pipeline(fl.open(path)), 8) as unbroken:
        write_lance(path, 203, 300)
        with fl.Loader(pipeline(fl.open(path)), 8) as resumed:
            next(iter(resumed))
            resumed.load_state_dict(unbroken.state_dict())
            assert ids(resumed) == ids(unbroken)
