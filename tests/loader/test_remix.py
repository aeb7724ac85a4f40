"""Changing a mixture on restore, and the counts by source."""

import collections
import itertools
import json

import numpy as np
import pytest
from support import flat, global_steps, ids, numbered, order, ranks, rows_of, through_json

import feedline as fl

SOURCES = {
    name: numbered(number, rows).shuffle(number)
    for number, (name, rows) in enumerate(zip("abcd", (90, 55, 70, 30), strict=True))
}


def mixed(weights, sources=SOURCES, **options):
    return fl.mix({name: sources[name] for name in weights}, weights, **options)


def take(loader, steps):
    return flat(ids(itertools.islice(loader.stream(), steps)))


def remixed(previous, ds, *args, **options):
    loader = fl.Loader(ds, *(args or [3]), **options)
    loader.load_state_dict(through_json(previous.state_dict()), remix=True)
    return loader


def first_draws(source, count):
    return flat(order(source, epoch) for epoch in range(count // len(source) + 1))[:count]


def tally(rows):
    return dict(collections.Counter("abcd"[i // 10**6] for i in rows))


def served(loader):
    return {name: count for name, count in loader.stats()["rows"].items() if count}


def test_new_weights_then_an_added_a_removed_and_a_returning_source():
    loader = fl.Loader(mixed({"a": 1, "b": 1}, epoch_size=150), 3)
    rows = take(loader, 100)
    for weights in ({"a": 2, "b": 1}, {"a": 1, "b": 1, "c": 1}, {"b": 1, "d": 2}, {"a": 1, "c": 2}):
        loader = remixed(loader, mixed(weights, epoch_size=150))
        leg = take(loader, 70)
        for name, count in tally(leg).items():
            assert abs(count - 210 * weights[name] / sum(weights.values())) <= 2
        rows += leg
        assert (loader.step, served(loader)) == (len(rows) // 3, tally(rows))
    for number, source in enumerate(SOURCES.values()):
        assert rows_of(number, rows) == first_draws(source, len(rows_of(number, rows)))


@pytest.mark.filterwarnings("ignore:.*window")
@pytest.mark.parametrize("seed", range(60))
def test_any_chain_of_remixes_repeats_and_skips_no_row(seed):
    rng = np.random.default_rng(seed)
    windows = rng.choice([None, 4, 8, 12], 4).tolist()
    sources = {name: numbered(n, 100 + 37 * n, 3).shuffle(n, windows[n]) for n, name in enumerate("abcd")}
    rows, state = [], None
    for leg in range(6):
        names = "abcd" if leg == 5 else rng.choice(list("abcd"), rng.integers(1, 5), replace=False).tolist()
        schedule = [(first, {name: rng.random() + 0.5 for name in names}) for first in (0, int(rng.integers(1, 900)))]
        size = 2000 if leg == 5 else rng.choice([None, 50, 333])
        ds = fl.mix({name: sources[name] for name in names}, schedule, epoch_size=size, seed=leg)
        world_size, batch_size = int(rng.integers(1, 4)), int(rng.integers(1, 9))
        for remix in (True, False):  # a remixed run also resumes plainly
            loaders = ranks(ds, world_size, batch_size, last="pad")
            for loader in loaders if state else []:
                loader.load_state_dict(through_json(state), remix=remix)
            rows += flat(global_steps(loaders, int(rng.integers(12))))
            state = loaders[-1].state_dict()
            assert served(loaders[0]) == tally(rows)
    # Lanes run a few rows apart, but are level again at the end of an epoch.
    rows += flat(batch["id"][batch["_valid"]].tolist() for loader in loaders for batch in loader)
    for number, source in enumerate(sources.values()):
        assert sorted(rows_of(number, rows)) == sorted(first_draws(source, len(rows_of(number, rows))))


@pytest.mark.parametrize("where", ["inside", "after"])
@pytest.mark.parametrize("steps", [0, 7, 30, 41])
def test_a_run_on_one_source_goes_on_as_part_of_a_mixture(steps, where):
    loader = fl.Loader(SOURCES["a"].ragged(), 3)
    rows = take(loader, steps)
    ds = (
        fl.mix({name: SOURCES[name].ragged() for name in "ab"})
        if where == "inside"
        else mixed({"a": 3, "b": 2}).ragged()
    )
    loader = remixed(loader, ds)
    rows += take(loader, 80)
    assert (loader.step, served(loader)) == (steps + 80, tally(rows))
    for number, name in enumerate("ab"):
        assert rows_of(number, rows) == first_draws(SOURCES[name], tally(rows)[name])


@pytest.mark.filterwarnings("ignore:.*window")
@pytest.mark.parametrize("seed", range(40))
def test_any_growth_and_reweighting_of_nested_mixtures_repeats_and_skips_no_row(seed):
    rng = np.random.default_rng(seed)
    sources = [numbered(n, 100 + 37 * n, 3).shuffle(n, rng.choice([None, 4, 4, 8])) for n in range(7)]

    def grown(tree, new):
        """A tree is a source's number, or a dict of trees. Somewhere in it, the new source is added."""
        if isinstance(tree, int) or rng.random() < 0.2:
            return {f"before {new}": tree, str(new): new}
        name = str(rng.choice(list(tree)))
        return {**tree, str(new): new} if rng.random() < 0.3 else {**tree, name: grown(tree[name], new)}

    def built(tree):
        if isinstance(tree, int):
            return sources[tree]
        weights = {name: int(rng.integers(1, 4)) for name in tree}
        return fl.mix({name: built(each) for name, each in tree.items()}, weights, epoch_size=rng.choice([None, 50]))

    tree, rows, state = 0, [], None
    for new in range(1, 7):
        ds, world_size, batch_size = built(tree), int(rng.integers(1, 3)), int(rng.integers(1, 9))
        for remix in (True, False):
            loaders = ranks(ds, world_size, batch_size, last="pad", prefetch=0)
            for loader in loaders if state else []:
                loader.load_state_dict(through_json(state), remix=remix)
            rows += flat(global_steps(loaders, int(rng.integers(9))))
            state = loaders[-1].state_dict()
            assert sum(loaders[0].stats()["rows"].values()) == len(rows)
        tree = grown(tree, new) if rng.random() < 0.8 else tree
    rows += flat(global_steps(loaders, 200 // (world_size * batch_size)))
    for number, source in enumerate(sources):  # lanes run a few rows apart
        given = collections.Counter(rows_of(number, rows))
        assert collections.Counter(first_draws(source, max(given.total() - 24, 0))) <= given
        assert given <= collections.Counter(first_draws(source, given.total() + 24))


def test_a_reweighted_inner_mixture_takes_its_new_weights_and_an_older_state_undoes_that():
    def nested(weights):
        return fl.mix({"inner": mixed(weights).ragged(), "c": SOURCES["c"].ragged()}, {"inner": 2, "c": 1})

    saved, plain = fl.Loader(nested({"a": 1, "b": 1}), 3), fl.Loader(nested({"a": 1, "b": 9}), 3)
    rows = take(saved, 20)
    loader = remixed(saved, nested({"a": 1, "b": 9}))
    leg = take(loader, 50)
    assert all(abs(tally(leg)[name] - count) <= 2 for name, count in {"a": 10, "b": 90, "c": 50}.items())
    for number, name in enumerate("abc"):
        assert rows_of(number, rows + leg) == first_draws(SOURCES[name], tally(rows + leg)[name])
    loader.load_state_dict(plain.state_dict())
    assert take(loader, 30) == take(plain, 30)


def test_a_remix_is_the_same_at_any_world_size_and_can_be_sought_in():
    ds, saved = mixed({"a": 1, "c": 5}).ragged(), fl.Loader(mixed({"a": 1, "b": 1}).ragged(), 6)
    saved.seek(7)
    alone = remixed(saved, ds, 6, last="pad")
    three = [remixed(saved, ds, 2, rank=rank, world_size=3, last="pad") for rank in range(3)]
    at_twenty = alone.batch_at(20)["id"].tolist()
    steps = global_steps([alone], 60)
    assert steps == global_steps(three, 60)
    assert steps[13] == at_twenty
    with pytest.raises(fl.ConfigError, match="before step 7"):
        alone.seek(6)
    with pytest.raises(fl.StateError, match="only the mix change"):
        remixed(saved, mixed({"a": 1, "c": 5}), 6)


def test_remix_with_nothing_changed_is_a_plain_resume_and_an_older_state_undoes_a_remix():
    ds, other = mixed({"a": 1, "b": 3}), fl.Loader(mixed({"a": 1}), 3)
    saved = fl.Loader(ds, 3)
    for loader in (saved, other):
        loader.seek(9)
    assert remixed(saved, ds).state_dict() == saved.state_dict()
    loader = remixed(other, ds)
    loader.load_state_dict(saved.state_dict())
    assert take(loader, 80) == take(saved, 80)


def test_schedules_count_true_rows_after_the_epoch_size_changes():
    sizes = [(0, 5), (130, 10)]
    saved = fl.Loader(mixed({"a": 1}, epoch_size=20), global_batch_size=sizes)
    take(saved, 22)
    ds = fl.mix({name: SOURCES[name] for name in "ab"}, [(0, {"a": 1}), (120, {"b": 1})], epoch_size=1000)
    batches = ids(itertools.islice(remixed(saved, ds, None, global_batch_size=sizes), 5))
    assert [tally(batch) for batch in batches] == [{"a": 5}, {"a": 5}, {"b": 5}, {"b": 5}, {"b": 10}]


def test_groups_remix_between_groups_only():
    saved = fl.Loader(mixed({"a": 1, "b": 1}, group_size=6), 3)
    rows = take(saved, 5)
    assert served(saved) == tally(rows)
    with pytest.raises(fl.StateError, match="inside a group"):
        remixed(saved, mixed({"a": 2, "b": 1}, group_size=6))
    rows += take(remixed(saved, mixed({"a": 2, "b": 1})), 50)
    assert rows_of(1, rows) == first_draws(SOURCES["b"], len(rows_of(1, rows)))


def test_what_a_remix_refuses():
    saved = fl.Loader(mixed({"a": 1, "b": 1}), 3)
    with pytest.raises(fl.StateError, match="weights=.*pass remix=True"):
        fl.Loader(mixed({"a": 1, "b": 2}), 3).load_state_dict(saved.state_dict())
    without_b, reseeded = remixed(saved, mixed({"a": 1})), {**SOURCES, "b": numbered(1, 55).shuffle(9)}
    for previous, ds, message in (
        (saved, mixed({"a": 1, "b": 1}, reseeded), "'b' is not the one.*seed=1, and now has seed=9"),
        (without_b, mixed({"a": 1, "b": 1}, reseeded), "'b' is not the one"),
        (saved, mixed({"a": 1, "b": 2}).shuffle(), "one fl.mix followed only by"),
        (saved, mixed({"a": 1, "b": 2}, redraw=False), "needs redraw=True"),
        (saved, SOURCES["a"], "one fl.mix"),
        (fl.Loader(SOURCES["a"], 3), mixed({"b": 1}), "to be a source of the mixture.*for 'b', .*weight of 0"),
        (fl.Loader(SOURCES["a"], 3), fl.mix([SOURCES["a"]] * 2), "'0', '1' are all the data that the run has read"),
        (fl.Loader(SOURCES["a"].ragged(), 3), mixed({"a": 1}).pad(), "only the mix change"),
        (saved, fl.mix({"a": SOURCES["a"], "more": mixed({"b": 1, "c": 1})}), "'b' has moved to another mixture"),
        (saved, mixed({"a": 1, "b": 1}, group_size=3, distinct=True), "cannot turn it on or off"),
    ):
        with pytest.raises(fl.StateError, match=message):
            remixed(previous, ds)


@pytest.mark.parametrize("nested", [False, True])
def test_a_damaged_state_of_a_mixture_is_a_state_error_or_still_usable(nested):
    def built(weights):
        return fl.mix({"inner": mixed(weights)}) if nested else mixed(weights)

    loader = fl.Loader(built({"a": 1, "b": 1}), 3)
    take(loader, 4)
    state = remixed(loader, built({"a": 1, "c": 1})).state_dict()

    def variants(value):
        yield from (None, -1, 0, 2**70, "x", [], {})
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
        for key in keys:
            for variant in variants(value[key]):
                changed = value.copy()
                changed[key] = variant
                yield changed

    refused = 0
    for key in ("pipeline", "remix"):
        for variant, ds in itertools.product(variants(json.loads(state[key])), ({"a": 1, "c": 1}, {"a": 1, "b": 4})):
            loader = fl.Loader(built(ds), 3, prefetch=0)
            try:
                loader.load_state_dict({**state, key: json.dumps(variant)}, remix=True)
            except fl.StateError:
                refused += 1
            assert len(take(loader, 2)) == 6
    assert refused > 500


@pytest.mark.parametrize("last", ["short", "drop"])
def test_counts_equal_an_independent_tally_through_skips_and_restores(last):
    ds, rows, loader = mixed({"a": 0.69, "b": 0.31}), [], None
    for batch_size in (7, 7, 11, 4):
        previous, loader = loader, fl.Loader(ds, batch_size, last=last)
        if previous:
            loader.load_state_dict(previous.state_dict())
        rows += take(loader, 30)
        loader.skip(3)
        rows += take(loader, 20)
        stats = loader.stats()
        assert stats["rows"] == tally(rows)
        position = loader.epoch * len(ds) + loader.state_dict()["position"]
        assert len(rows) + stats["rows_dropped"] + stats["rows_skipped"] == position
