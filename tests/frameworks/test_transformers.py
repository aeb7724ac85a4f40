import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support import flat, ids
from torch.utils import data

import feedline as fl
from feedline.integrations.transformers import Trainer, TrainerMixin
from feedline.transforms import CausalLM

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")


def numbered(rows):
    return fl.from_arrays({"id": np.arange(rows), "label": np.zeros(rows, np.int32), "unused": ["text"] * rows})


DS = numbered(22).shuffle(1)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(())), {}

    def forward(self, id, labels):
        assert labels.dtype == torch.int64
        self.steps.setdefault(self.step(), []).extend(id.tolist())
        return {"loss": (self.weight - id.float().mean()) ** 2, "logits": id}


def arguments(folder, size=2, accumulate=2, **options):
    options = {"num_train_epochs": 2, "save_steps": 1, **options}
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulate}
    return transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **sizes, **options)


def train(folder, ds=DS, start=None, trainer_options=None, kind=Trainer, **options):
    """The ids of each step. `start` is a checkpoint's folder."""
    model = Recorder()
    trainer = kind(model, arguments(folder, **options), train_dataset=ds, **trainer_options or {})
    model.step = lambda: trainer.state.global_step
    trainer.train(resume_from_checkpoint=start and str(start))
    return model.steps


def test_killed_on_two_ranks_and_resumed_on_three(launch):
    first = launch("trainer_job.py", 3, "die", processes=2, killed=True)
    second = launch("trainer_job.py", 2, "finish", processes=3)
    steps = list(enumerate(map(sorted, ids(fl.Loader(fl.range(1494).shuffle(1), 12).stream(2)))))
    assert (first.steps(), second.steps()) == (dict(steps[:203]), dict(steps[200:]))
    assert sorted(flat(flat(second.of("read")))) == sorted(flat(rows for _, rows in steps[200:]))
    for evaluated in first.of("evaluated") + second.of("evaluated"):
        for rows, (seen, *losses) in zip((13, 15, 12), evaluated, strict=True):
            assert (seen, losses) == (list(range(rows)), pytest.approx([(rows - 1) / 2] * 2))


def test_resuming_from_every_step_with_other_accumulation(tmp_path):
    unbroken = train(tmp_path)
    assert list(unbroken.values()) == ids(fl.Loader(DS, 4).stream(2))
    for step in range(1, 13):
        size = (1, 2, 4)[step % 3]
        resumed = train(tmp_path / "next", DS, tmp_path / f"checkpoint-{step}", size=size, accumulate=4 // size)
        assert resumed == {number: rows for number, rows in unbroken.items() if number >= step}


@pytest.mark.parametrize("accumulate", [1, 3, 5])
def test_with_another_global_batch_the_order_goes_on(tmp_path, accumulate):
    first = train(tmp_path, max_steps=4)
    second = train(tmp_path, DS, tmp_path / "checkpoint-4", max_steps=14, accumulate=accumulate)
    rows = flat([*first.values(), *second.values()])
    assert list(second) == list(range(4, 14))
    assert rows == flat(ids(fl.Loader(DS, 4).stream(6)))[: len(rows)]


def test_a_checkpoint_inside_a_step_leaves_that_step_to_be_taken(tmp_path):
    class SaveOnSignal(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 3:
                self.trainer._save_checkpoint(model, None)

    def kind(*args, **options):
        SaveOnSignal.trainer = Trainer(*args, callbacks=[SaveOnSignal], **options)
        return SaveOnSignal.trainer

    unbroken = train(tmp_path, kind=kind, save_strategy="no")
    assert list(unbroken.values()) == ids(fl.Loader(DS, 4).stream(2))
    assert list(train(tmp_path, DS, tmp_path / "checkpoint-3").items()) == list(unbroken.items())[3:]


def test_keeping_the_model_while_starting_on_new_data(tmp_path):
    train(tmp_path, max_steps=8)
    new, old, restart = numbered(12).shuffle(), tmp_path / "checkpoint-8", {"on_new_data": "restart"}
    with pytest.raises(fl.StateError, match="on_new_data='restart'"):
        train(tmp_path, new, old, max_steps=13)
    expected = dict(zip(range(8, 13), ids(fl.Loader(new, 4).stream(2)), strict=False))
    assert train(tmp_path, new, old, max_steps=13, ignore_data_skip=True) == expected
    assert train(tmp_path, new, old, restart, max_steps=13) == expected
    assert train(tmp_path, new, tmp_path / "checkpoint-12", restart, max_steps=13) == {12: expected[12]}


def test_other_datasets_work_as_before_and_their_checkpoints_are_told_apart(tmp_path):
    rows = [{"id": index, "label": 0} for index in range(22)]
    assert train(tmp_path, rows) == train(tmp_path, rows, kind=transformers.Trainer)
    with pytest.raises(fl.StateError, match="feedline_state.json does not exist"):
        train(tmp_path, DS, tmp_path / "checkpoint-2")


def test_a_real_model_and_collator_give_the_trainers_own_results(tmp_path):
    def collate(rows):
        tokens = torch.tensor(np.stack([row["input_ids"] for row in rows]))
        return {"input_ids": tokens, "labels": tokens}

    tokens = np.random.default_rng(0).integers(0, 32, (11, 8))
    ds, rows = fl.from_arrays({"input_ids": tokens}), [{"input_ids": row} for row in tokens]
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model, args = transformers.GPT2LMHeadModel(config), arguments(tmp_path, per_device_eval_batch_size=4)
    ours = Trainer(model, args, collate, ds.shuffle(), {"held": ds})
    assert ours.train().global_step == ours.loader.step == 6
    theirs = transformers.Trainer(model, args, collate).predict(rows)
    assert ours.evaluate()["eval_held_loss"] == pytest.approx(theirs.metrics["test_loss"])
    assert np.allclose(ours.predict(ds).predictions, theirs.predictions, atol=1e-6)


def test_with_worker_processes(tmp_path):
    model, options = Recorder(), {"loader_options": {"workers": 1}}
    trainer = Trainer(model, arguments(tmp_path, save_strategy="no"), train_dataset=DS, **options)
    model.step = lambda: trainer.state.global_step
    trainer.train()
    assert list(model.steps.values()) == ids(fl.Loader(DS, 4).stream(2))
    assert trainer.predict(numbered(11)).predictions.tolist() == list(range(11))


@pytest.mark.parametrize("bounds", [False, True])
def test_the_documents_of_a_pack_do_not_see_each_other(tmp_path, bounds):
    """Given a tokenizer, the Trainer would collate with one that adds an attention mask."""
    documents = np.random.default_rng(0).integers(1, 32, (10, 4))
    ds = fl.from_arrays({"input_ids": documents}).pack(8, cu_seqlens=bounds).shuffle().map_batches(CausalLM())
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0)
    model = transformers.GPT2LMHeadModel(config)
    args = arguments(tmp_path, per_device_eval_batch_size=2, remove_unused_columns=not bounds, save_strategy="no")
    trainer = Trainer(model, args, train_dataset=ds, processing_class=tokenizer)
    assert trainer.train().global_step == 4
    loss = trainer.evaluate(ds)["eval_loss"]
    assert loss == pytest.approx(model(torch.tensor(documents), labels=torch.tensor(documents)).loss.item(), 1e-4)


def test_an_order_that_the_trainer_would_have_shuffled_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="does not shuffle"):
        train(tmp_path, numbered(4), max_steps=1)
    assert train(tmp_path, numbered(4), max_steps=1, train_sampling_strategy="sequential") == {0: [0, 1, 2, 3]}


def test_misuse_is_refused(tmp_path):
    for options, message in [
        ({"trainer_options": {"loader_options": {"batch_size": 3}}}, "loader_options takes"),
        ({"ds": fl.Loader(DS, 2)}, "Give it the dataset"),
        ({"train_sampling_strategy": "group_by_length"}, "its own order"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            train(tmp_path, **options)


def with_method(name, method):
    return type("Mine", (TrainerMixin, type("Theirs", (transformers.Trainer,), {name: method})), {})


def test_a_trainers_own_loader_gives_its_collator_and_batch_size(tmp_path):
    def collate(rows):
        return {"id": torch.tensor([-row["id"] for row in rows]), "labels": torch.zeros(len(rows), dtype=torch.int64)}

    def own_loader(self):
        return self.accelerator.prepare(data.DataLoader(self.train_dataset, 3, shuffle=True, collate_fn=collate))

    steps = train(tmp_path, kind=with_method("get_train_dataloader", own_loader), save_strategy="no")
    assert list(steps.values()) == [[-row for row in rows] for rows in ids(fl.Loader(DS, 6).stream(2))]


class Backwards(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("_get_train_sampler", lambda _, ds: data.WeightedRandomSampler([1] * 22, 22), "own WeightedRandomSampler"),
        ("_get_train_sampler", lambda _, ds: data.RandomSampler(ds, replacement=True), "own RandomSampler"),
        ("_get_train_sampler", lambda _, ds: data.SequentialSampler(range(5)), "own SequentialSampler"),
        ("_get_train_sampler", lambda _, ds: Backwards(ds), "own Backwards"),
        ("_get_train_sampler", lambda _, ds: ds["label"], "needs more than rows"),
        ("get_train_dataloader", lambda self: data.DataLoader(self.train_dataset, batch_sampler=[[0]]), "own list"),
        ("get_train_dataloader", lambda self: data.DataLoader(data.Subset(self.train_dataset, [0])), "own loader"),
        ("get_train_dataloader", lambda self: iter(data.DataLoader(self.train_dataset)), "own loader"),
    ],
)
def test_a_trainer_that_chooses_its_own_rows_is_refused(tmp_path, name, method, message):
    for kind in with_method(name, method), *[type("Mine", (Trainer,), {name: method})] * name.startswith("_"):
        with pytest.raises(fl.ConfigError, match=f"Mine cannot take a feedline dataset.*{message}"):
            train(tmp_path, kind=kind)


def test_a_sampler_for_evaluation_and_the_wrong_order_of_classes_are_refused(tmp_path):
    trainer = with_method("_get_eval_sampler", lambda _, ds: Backwards(ds))(Recorder(), arguments(tmp_path))
    for run in trainer.evaluate, trainer.predict:
        with pytest.raises(fl.ConfigError, match="own Backwards"):
            run(DS)
    with pytest.raises(fl.ConfigError, match="must come first"):
        type("Mine", (transformers.Trainer, TrainerMixin), {})


def test_a_class_label_is_blank_in_the_place_of_an_excluded_row(tmp_path):
    class Labels(Recorder):
        def forward(self, id, labels):
            self.steps.setdefault(self.training, []).extend(labels.tolist())
            return {"loss": self.weight**2, "logits": id}

    def run(labels):
        ds = fl.from_arrays({"id": np.arange(6), "label": labels})
        ds = ds.exclude([fl.Loader(ds, 1).rows_at(step) for step in (1, 5)])
        settings = arguments(
            tmp_path, 4, 1, num_train_epochs=1, per_device_eval_batch_size=4, train_sampling_strategy="sequential"
        )
        trainer = Trainer(model := Labels(), settings, train_dataset=ds)
        trainer.train()
        trainer.evaluate(ds)
        return model.steps

    assert run(np.arange(6, dtype=np.uint8)) == {mode: [0, -100, 2, 3, 4, -100] for mode in (True, False)}
    with pytest.raises(fl.ConfigError, match="ds.filter in place of ds.exclude"):
        run(np.ones(6))
