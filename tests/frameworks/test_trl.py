"""The trainers of TRL and sentence-transformers, beside their own data paths."""

import datasets
import pytest
import torch
import transformers
from frameworks.jobs.post_training import (
    ELASTIC,
    completions,
    elastic_trainer,
    make_tokenizer,
    make_trainer,
    prompts,
    records,
)
from support import flat, ids

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore::trl.import_utils.TRLExperimentalWarning")

TOKENIZER = make_tokenizer()
COMPLETION, PAIR = {"prompt": "prompt", "completion": "completion"}, {"chosen": "chosen", "rejected": "rejected"}
CHATS = [{"messages": row["prompt"] + row["completion"]} for row in completions(7, chat=True)]
WHOLE_PAIRS = [{name: row["prompt"] + row[name] for name in PAIR} for row in records(7, chat=True)]
UNPREPARED = {"dataset_kwargs": {"skip_prepare_dataset": True}}
LABELLED = [{**row, "label": number % 2 == 0} for number, row in enumerate(completions(8))]


class Reseed(transformers.TrainerCallback):
    """A DataLoader draws from torch's generator when it starts, which would change the completions."""

    def on_step_begin(self, args, state, control, **_):
        torch.manual_seed(state.global_step)


def results(trainer):
    trainer.add_callback(Reseed)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer.model.state_dict()


def assert_trains_alike(ours, theirs):
    (losses, weights), (expected, expected_weights) = results(ours), results(theirs)
    assert losses == pytest.approx(expected, abs=1e-5) and any(losses)
    torch.testing.assert_close(weights, expected_weights, atol=1e-5, rtol=0)


def tokenized(**options):
    return lambda ds: ds.tokenize(TOKENIZER, **options)


def as_it_is(ds):
    return ds


@pytest.mark.parametrize(
    ("name", "rows", "prepare", "settings"),
    [
        ("SFT", completions(7), as_it_is, {"max_length": 6}),
        ("SFT", CHATS, as_it_is, {"assistant_only_loss": True, "padding_free": True, "max_length": None}),
        ("SFT", completions(7), tokenized(**COMPLETION, eos=True), {}),
        ("SFT", completions(7, chat=True), lambda ds: ds.tokenize(TOKENIZER, **COMPLETION).pad(16), {}),
        ("SFT", [{"input_ids": [*range(4, 6 + row)]} for row in range(7)], fl.Dataset.pad, UNPREPARED),
        ("DPO", records(7, chat=True), as_it_is, {}),
        ("DPO", records(7), tokenized(prompt="prompt", **PAIR, eos=True), {"loss_type": ["ipo", "sft"]}),
        ("DPO", WHOLE_PAIRS, lambda ds: ds.tokenize(TOKENIZER, **PAIR).pad(), {"loss_type": ["ipo", "sft"]}),
        ("Reward", records(7), tokenized(prompt="prompt", **PAIR, eos=True), {}),
        ("Reward", WHOLE_PAIRS, as_it_is, {}),
    ],
)
def test_losses_and_weights_are_those_of_trls_own_data_path(tmp_path, name, rows, prepare, settings):
    settings = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 2, **settings}
    ds, stock = prepare(fl.from_source(rows)), datasets.Dataset.from_list(rows)
    ours = make_trainer(name, tmp_path, ds, given={"eval_dataset": {"held": ds}}, **settings)
    theirs = make_trainer(name, tmp_path, stock, ours=False, **settings)
    assert_trains_alike(ours, theirs)
    assert ours.train_dataset is ds and ours.loader.step == 6
    expected = pytest.approx(theirs.evaluate(stock)["eval_loss"], abs=1e-5)
    assert (ours.evaluate()["eval_held_loss"], ours.evaluate(ds)["eval_loss"]) == (expected, expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GRPO", {"gradient_accumulation_steps": 4}),
        ("GRPO", {"gradient_accumulation_steps": 2, "steps_per_generation": 4, "num_iterations": 2}),
        ("GRPO", {"gradient_accumulation_steps": 4, "steps_per_generation": 2}),
        ("RLOO", {"gradient_accumulation_steps": 4}),
        ("Distillation", {"gradient_accumulation_steps": 2}),
    ],
)
def test_trainers_that_generate_get_the_groups_of_their_own_sampler(tmp_path, name, settings):
    rows, seen, expected = prompts(6), [], []
    settings = {"shuffle_dataset": False, "num_train_epochs": 1, "per_device_eval_batch_size": 8, **settings}
    ours = make_trainer(name, tmp_path, fl.from_source(rows), seen=seen, **settings)
    theirs = make_trainer(name, tmp_path, datasets.Dataset.from_list(rows), ours=False, seen=expected, **settings)
    assert_trains_alike(ours, theirs)
    assert seen == expected
    seen.clear()
    ours.evaluate(fl.from_source(rows[:3]))
    assert name == "Distillation" or seen == [[0] * 4 + [1] * 4, [2] * 4]


@pytest.mark.parametrize(("name", "rows"), [("Embedding", completions(8)), ("KTO", LABELLED)])
def test_trainers_that_shuffle_for_themselves_train_alike_in_their_own_order(tmp_path, name, rows):
    stock, settings = datasets.Dataset.from_list(rows), {"num_train_epochs": 1, "per_device_train_batch_size": 4}
    order, theirs = [], make_trainer(name, tmp_path, stock, ours=False, **settings)
    first_word = TOKENIZER.convert_tokens_to_ids("0")

    class Noting(type(theirs.data_collator)):
        def __call__(self, batch):
            order.extend(
                int(row["prompt"].split()[0]) if "prompt" in row else row["prompt_ids"][0] - first_word for row in batch
            )
            return super().__call__(batch)

    theirs.data_collator.__class__ = Noting
    expected, weights = results(theirs)
    ds = fl.from_source([rows[row] for row in order])
    ours = make_trainer(name, tmp_path, ds, train_sampling_strategy="sequential", **settings)
    assert results(ours)[0] == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), weights, atol=1e-5, rtol=0)
    assert ours.evaluate(fl.from_source(rows))["eval_loss"] == pytest.approx(
        theirs.evaluate(stock)["eval_loss"], abs=1e-5
    )


def test_tokenized_pairs_go_to_trls_collator_in_any_loop(tmp_path):
    stock = make_trainer("DPO", tmp_path, datasets.Dataset.from_list(records(5)), ours=False)
    ds = fl.from_source(records(5)).tokenize(TOKENIZER, prompt="prompt", **PAIR, eos=True)
    (batch,) = fl.Loader(ds, 5, collate=stock.data_collator)
    torch.testing.assert_close(batch, stock.data_collator(list(stock.train_dataset)))


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_step_on_packs_is_trls_step_on_their_documents(tmp_path, has_labels):
    rows = completions(7) if has_labels else [{"text": row["prompt"] + row["completion"]} for row in completions(7)]
    packs = fl.from_source(rows).tokenize(TOKENIZER, **COMPLETION if has_labels else {}, eos=True).pack(16).shuffle()
    ours = make_trainer("SFT", tmp_path, packs, per_device_train_batch_size=len(packs))
    assert_trains_alike(
        ours, make_trainer("SFT", tmp_path, datasets.Dataset.from_list(rows), False, per_device_train_batch_size=7)
    )


def test_a_bucket_is_one_batch_and_workers_prepare_it(tmp_path):
    rows = completions(7)
    ds = fl.from_source(rows).tokenize(TOKENIZER, **COMPLETION, eos=True).bucket(by="input_ids", rows=7).shuffle().pad()
    ours = make_trainer("SFT", tmp_path, ds, given={"loader_options": {"workers": 1}}, per_device_train_batch_size=1)
    assert_trains_alike(
        ours, make_trainer("SFT", tmp_path, datasets.Dataset.from_list(rows), False, per_device_train_batch_size=7)
    )


def test_killed_on_two_ranks_and_resumed_on_three(launch, tmp_path):
    launch("trl_job.py", 3, "die", processes=2, killed=True)
    resumed = launch("trl_job.py", 2, "finish", processes=3)
    for name in ELASTIC:
        seen, ranks = [], flat(resumed.of(name))
        alone = elastic_trainer(name, tmp_path / "alone", 6, seen)
        expected, losses = results(alone)[0], list(ranks[0]["losses"].values())
        assert len(losses) == len(expected) and len({rank["eval_loss"] for rank in ranks}) == 1
        if name == "GRPO":  # each rank samples with its own generator, so only the prompts are the same
            assert [flat(parts) for parts in zip(*(rank["trained"] for rank in ranks), strict=True)] == seen[1:]
            evaluated = flat(map(flat, zip(*(rank["evaluated"] for rank in ranks), strict=True)))
            assert evaluated == [row for row in (0, 1, 2, 3, 4, 5, 6, 6, 6) for _ in range(4)]
        elif name == "DPO":  # it takes the mean of each batch, and a short step's batches differ with the ranks
            assert losses[:4] == pytest.approx(expected[:4], abs=1e-4)
            assert losses[5:9] == pytest.approx(expected[5:9], abs=0.02)
        else:
            assert losses == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("accumulate", "generate"), [(2, 4), (3, 2)])
def test_grpo_resumes_from_every_step_within_its_generation_batches(tmp_path, accumulate, generate):
    ds = fl.from_source(prompts(7)).shuffle(0)
    settings = {"gradient_accumulation_steps": accumulate, "steps_per_generation": generate, "num_train_epochs": 2}

    def train(start=None, **more):
        seen = []
        trainer = make_trainer("GRPO", tmp_path, ds, seen=seen, **settings, **more)
        trainer.train(resume_from_checkpoint=start and str(tmp_path / f"checkpoint-{start}"))
        return seen, trainer.state.global_step

    unbroken, steps = train(save_strategy="steps", save_steps=1)
    order = flat(ids(fl.Loader(ds, 6, last="drop").stream(2)))
    assert flat(unbroken) == [row for row in order for _ in range(4)]
    for step in range(1, steps):
        assert train(step) == (unbroken[step * accumulate // generate :], steps)


def test_a_dataset_that_is_set_afterwards_is_right_or_refused(tmp_path):
    def trainer(name, placeholder, ds, **options):
        made = make_trainer(name, tmp_path, datasets.Dataset.from_list(placeholder), num_train_epochs=1, **options)
        made.train_dataset = ds
        return made

    seen, ds = [], fl.from_source(prompts(6)).shuffle(0)
    trainer("GRPO", prompts(1), ds, seen=seen, per_device_train_batch_size=4).train()
    assert seen == [[row["id"]] * 4 for row in ds]
    ds, text = fl.from_source(completions(6)).shuffle(0), [{"text": "1 2"}]
    for later, placeholder in (ds, completions(1)), (ds.tokenize(TOKENIZER, **COMPLETION, eos=True), text):
        assert_trains_alike(trainer("SFT", placeholder, later), make_trainer("SFT", tmp_path, ds, num_train_epochs=1))
    with pytest.raises(fl.ConfigError, match="set up for a dataset with the columns 'text'"):
        trainer("SFT", text, ds).train()  # it would learn the prompts too


@pytest.mark.parametrize(
    ("name", "prepare"), [("SFT", as_it_is), ("DPO", as_it_is), ("DPO", tokenized(prompt="prompt", **PAIR))]
)
def test_a_row_that_trl_would_drop_is_named(tmp_path, name, prepare):
    ds = prepare(fl.from_source(completions(4) if name == "SFT" else records(4))).shuffle(0)
    with pytest.raises(fl.DataError, match="row 2 of .*Raise max_length"):
        make_trainer(name, tmp_path, ds, max_length=4).train()


@pytest.mark.parametrize(
    ("name", "prepare"), [("SFT", as_it_is), ("SFT", tokenized(**COMPLETION, eos=True)), ("DPO", as_it_is)]
)
def test_nothing_is_learnt_in_the_place_of_an_excluded_row(tmp_path, name, prepare):
    ds = prepare(fl.from_source(completions(4) if name == "SFT" else records(4)))
    settings = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "max_grad_norm": 0}
    excluded = ds.exclude(fl.Loader(ds, 1).rows_at(3))
    ours = make_trainer(name, tmp_path, excluded, per_device_train_batch_size=4, **settings)
    rate = 0.1 if name == "SFT" else 0.1 * 3 / 4  # DPO's mean is over four rows still
    kept = make_trainer(
        name, tmp_path, ds.select(range(3)), per_device_train_batch_size=3, learning_rate=rate, **settings
    )
    torch.testing.assert_close(results(ours)[1], results(kept)[1], atol=1e-6, rtol=0)
    with pytest.raises(fl.ConfigError, match="ds.filter in place of ds.exclude"):
        make_trainer("GRPO", tmp_path, excluded, per_device_train_batch_size=4, **settings).train()


def test_what_cannot_be_done_batch_by_batch_is_refused(tmp_path):
    from trl.experimental import cpo

    pairs, texts = fl.from_source(records(8)).shuffle(0), fl.from_source(completions(8)).shuffle(0)
    for name, ds, settings, message in [
        ("SFT", texts, {"packing": True}, r"packing=True .*\.pack\(length\)"),
        ("DPO", pairs, {"precompute_ref_log_probs": True}, "rewrites the whole dataset"),
        ("CPO", pairs, {"library": cpo, "remove_unused_columns": False}, "rewrites the whole dataset"),
        ("KTO", pairs, {}, "several rows of each one"),
        ("GRPO", pairs, {"per_device_train_batch_size": 36}, "needs 9 prompts, but the dataset has 8"),
        ("Embedding", texts, {"batch_sampler": "no_duplicates"}, "its own (sampler|NoDuplicates)"),
        ("Embedding", {"a": texts, "b": texts}, {}, "fl.mix"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            make_trainer(name, tmp_path, ds, **settings).train()
