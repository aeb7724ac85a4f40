import importlib
import itertools
import json

import numpy as np
import pytest

import feedline as fl
from feedline.transforms import CausalLM


def test_the_loss_is_that_of_its_own_loader_and_a_killed_run_resumes_on_another_size(launch):
    (own,) = launch("titan_job.py", "own", 6, processes=1).of("loss")
    before, _ = launch("titan_job.py", "feedline", 6, 3, torchrun=2, killed=True).of("loss")
    (after,) = launch("titan_job.py", "feedline", 6, processes=1).of("loss")
    np.testing.assert_allclose(before, own[:3], rtol=1e-5)
    np.testing.assert_allclose(after, own[2:], rtol=1e-5)  # from the checkpoint of step 2, and across an epoch's end


@pytest.fixture
def build():
    importlib.import_module("frameworks.jobs.titan_on_cpu")
    from feedline.integrations.torchtitan import DataLoader

    def built(ds, rank=0, ranks=1, context=16, tokens=32, **options):
        config = DataLoader.Config(dataset=ds, **{"repeat": False, **options})
        sizes = {"max_context_length": context, "num_tokens_per_microbatch": tokens}
        return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)

    return built


DOCUMENTS = [100 * row + np.arange(1, 3 + 5 * row % 13) for row in range(41)]


def stored(**columns):
    return fl.from_arrays({"input_ids": DOCUMENTS, **columns})


def sequences(microbatch):
    """The tokens, labels and padding mask of each sequence, cut where torchtitan's attention cuts them."""
    from torchtitan.models.common.attention import VarlenInnerAttention

    bounds = VarlenInnerAttention.Config().build_attention_metadata(
        microbatch.positions, padding_mask=microbatch.padding_mask, max_num_documents=16, max_context_length=16
    )
    sizes = bounds.cu_seq_q.diff().tolist()
    columns = microbatch.input, microbatch.labels, microbatch.padding_mask, microbatch.positions
    for tokens, labels, is_padding, positions in zip(*(column.split(sizes) for column in columns), strict=True):
        assert positions.tolist() == list(range(len(positions)))
        if not is_padding.all():
            yield tokens.numpy(), labels.numpy(), is_padding.numpy()


PIPELINES = {
    "packs": lambda ds: ds.pack(16),
    "labelled packs": lambda ds: ds.pack(16).map_batches(CausalLM()),
    "one pack": lambda ds: ds.pack(32, max_document_length=16),
    "multiples": lambda ds: ds.pack(16, pad_to_multiple_of=4),
    "padded": lambda ds: ds.pad(16),
    "buckets": lambda ds: ds.bucket("input_ids", budget=32).pad(),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_epoch_trains_each_token_once_from_its_own_document(build, name):
    ds = PIPELINES[name](stored()).shuffle()
    each = [list(build(ds, rank, 3, num_tokens_per_train_step=192, max_num_documents=16)) for rank in range(3)]
    assert len({len(microbatches) for microbatches in each}) == 1
    found = []
    for microbatch in (microbatch for microbatches in each for microbatch in microbatches):
        assert microbatch.input.shape == (32,) and microbatch.loss_token_counts == (microbatch.labels != -100).sum()
        for tokens, labels, is_padding in sequences(microbatch):
            found.append(real := tokens[~is_padding].tolist())
            assert labels.tolist() == real[1:] + [-100] * (1 + is_padding.sum())
            assert len(tokens) % 4 == 0 if name == "multiples" else not is_padding.any()
    assert sorted(found) == [document.tolist() for document in DOCUMENTS]


@pytest.mark.parametrize("name", PIPELINES)
def test_excluded_documents_leave_no_tokens_and_no_padding_in_between(build, name):
    ds = PIPELINES[name](stored()).exclude([("arrays", None, row, row) for row in range(0, 41, 2)])
    found = [tokens[~is_padding].tolist() for each in build(ds) for tokens, _, is_padding in sequences(each)]
    assert sorted(found) == [document.tolist() for document in DOCUMENTS[1::2]]


def test_only_what_the_dataset_labels_is_trained_and_counted_at_each_depth(build):
    labels = [np.where(document % 100 > 3, document, -100) for document in DOCUMENTS]
    microbatches = list(build(stored(labels=labels).pack(16), num_mtp_layers=1))
    trained = sorted(label for each in microbatches for label in each.labels.tolist() if label != -100)
    assert trained == [label for row in labels for label in row if label != -100]
    counts = sum(each.loss_token_counts for each in microbatches)
    assert counts.tolist() == [len(trained), len(trained)]


def test_online_packs_resume_on_another_size(build):
    ds = stored().pack(16, online=True, rows=40, lanes=4)
    steps = np.stack([each.input for each in build(ds, num_tokens_per_train_step=64)]).reshape(10, 64)
    first = build(ds, num_tokens_per_train_step=64)
    list(itertools.islice(first, 6))
    resumed = [build(ds, rank, 2, num_tokens_per_train_step=64) for rank in range(2)]
    for loader in resumed:
        loader.load_state_dict(first.state_dict())
    assert np.array_equal(np.hstack([[each.input for each in loader] for loader in resumed]), steps[3:])


def test_a_mixture_can_be_reweighted_and_the_config_can_be_logged(build):
    from feedline.integrations.torchtitan import DataLoader

    sources = {"a": stored().pack(16), "b": stored().pack(16, seed=1)}
    first = build(fl.mix(sources))
    next(iter(first))
    with pytest.raises(fl.StateError, match="on_new_data='remix'"):
        build(reweighted := fl.mix(sources, {"a": 1, "b": 0})).load_state_dict(first.state_dict())
    (second := build(reweighted, on_new_data="remix")).load_state_dict(first.state_dict())
    assert [origin.source for origin in second.loader.rows_at(1)] == ["a", "a"]
    assert json.loads(json.dumps(DataLoader.Config(dataset=reweighted).to_dict()))["dataset"] == repr(reweighted)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda ds: ds.pack(24), {}, "Rows of 24 tokens do not divide"),
        (lambda ds: ds.pad(), {}, "these rows differ in length"),
        (lambda ds: ds, {"tokens": 2}, "Rows of 2 and of 7 tokens"),
        (lambda ds: ds.pack(16), {"context": 8}, "more than max_context_length=8"),
        (lambda ds: ds.pack(16), {"max_num_documents": 2}, "more than max_num_documents=2"),
        (lambda ds: ds.pack(16), {"num_tokens_per_train_step": 96, "ranks": 2}, "does not divide"),
        (lambda ds: ds.bucket("input_ids", budget=99).pad(), {}, r"bucket\(budget=32\)"),
        (lambda ds: ds.pack(16).map_batches(CausalLM(shift=True)), {}, "Leave shift=True out"),
        (lambda ds: ds.map(lambda row: {**row, "labels": row["input_ids"] + 1}).pack(16), {}, "already shifted"),
        (lambda ds: fl.range(9), {}, "no column 'input_ids'"),
    ],
)
def test_what_torchtitan_would_get_wrong_is_refused(build, make, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        list(build(make(stored()), **options))
