import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import even_corpus, flat, ids
from torch.utils.data import DataLoader

import feedline as fl
from feedline.compat.streaming import StreamingDataLoader, StreamingDataset
from feedline.integrations.lightning import ExactResume
from feedline.integrations.torch import BatchSampler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
DS = fl.range(18).shuffle(1)


class Crash(Exception):
    pass


class Recorder(pl.LightningModule):
    """Notes each optimiser step as [epoch, ids]."""

    def __init__(self, make_loader, peeks=False, crash_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make_loader, self.peeks, self.crash_at = make_loader, peeks, crash_at
        self.steps, self.validations = {}, []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return fl.EvalLoader(fl.range(7), 2, output="torch")

    def training_step(self, batch):
        if self.trainer.fit_loop.total_batch_idx == self.crash_at:
            raise Crash
        self.steps.setdefault(self.global_step, [self.current_epoch, []])[1] += batch["id"].tolist()
        return (self.weight - batch["id"].float().mean()) ** 2

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += batch["id"][batch["_valid"]].tolist()

    def configure_optimizers(self):
        if self.peeks:  # which makes Lightning set the loader up before it has read the checkpoint
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveEverywhere(ModelCheckpoint):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.saved = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.saved.append((self.folder / f"{len(self.saved)}.ckpt", trainer.global_step))
            trainer.save_checkpoint(self.saved[-1][0])

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_exception = on_train_end = save


def loader(ds=DS, size=2, **options):
    return lambda: fl.Loader(ds, size, output="torch", **options)


def tracked():
    sampler = BatchSampler(DS, 2)
    return sampler.track(DataLoader([{"id": index} for index in range(18)], batch_sampler=sampler))


def fit(module, callbacks, checkpoint=None, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = options if "max_steps" in options else {"max_epochs": 2, **options}
    pl.Trainer(callbacks=callbacks, enable_checkpointing=saves, **QUIET, **options).fit(module, ckpt_path=checkpoint)
    return module


def since(step, steps):
    return {number: value for number, value in steps.items() if number >= step}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (loader(), {}),
        (loader(), {"max_steps": 14, "limit_val_batches": 0}),
        (loader(), {"accumulate_grad_batches": 2, "val_check_interval": 3}),
        (loader(global_batch_size=8), {"accumulate_grad_batches": 4, "max_steps": 5}),
        (tracked, {"accumulate_grad_batches": 2}),
    ],
)
def test_resuming_from_every_hook_of_every_step(tmp_path, make, options):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(Recorder(make), [ExactResume(), saver], **options)
    rows = [row for _, step in unbroken.steps.values() for row in step]
    assert rows == [batch["id"].item() for batch in fl.Loader(DS, 1).stream(2)][: len(rows)]
    for number, (path, step) in enumerate(saver.saved):
        resumed = fit(Recorder(make, peeks=number % 2), [ExactResume()], path, **options)
        assert resumed.steps == since(step, unbroken.steps), (number, step)
        assert resumed.weight == unbroken.weight


def test_resuming_with_other_accumulation(tmp_path):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(Recorder(loader(size=4)), [ExactResume(), saver])
    for path, step in saver.saved:
        resumed = fit(Recorder(loader(size=1, global_batch_size=4)), [ExactResume()], path, accumulate_grad_batches=4)
        assert resumed.steps == since(step, unbroken.steps)


@pytest.mark.parametrize("crash_at", [0, 3, 4, 8, 9])
def test_a_step_that_crashed_is_taken_again(tmp_path, crash_at):
    options, saver = {"accumulate_grad_batches": 2}, SaveEverywhere(tmp_path)
    unbroken = fit(Recorder(loader()), [], **options)
    with pytest.raises(Crash):
        fit(Recorder(loader(), crash_at=crash_at), [ExactResume(), saver], **options)
    path, step = saver.saved[-1]
    assert fit(Recorder(loader()), [ExactResume()], path, **options).steps == since(step, unbroken.steps)


@pytest.mark.parametrize("peeks", [False, True])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (loader(size=6), {}),
        (loader(size=6), {"reload_dataloaders_every_n_epochs": 1}),
        (loader(), {"limit_train_batches": 2}),
        (tracked, {"limit_train_batches": 2}),
    ],
)
def test_with_no_glue_at_all(tmp_path, make, options, peeks):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(Recorder(make), [saver], **options)
    assert unbroken.validations == [[0, 1, 2, 3], *[list(range(7))] * 2]  # the sanity check stops early
    for path, step in saver.saved:
        assert fit(Recorder(make, peeks), [], path, **options).steps == since(step, unbroken.steps)


@pytest.mark.parametrize(("peeks", "callbacks"), [(False, []), (True, []), (True, [ExactResume()])])
def test_a_streaming_data_loader(tmp_path, peeks, callbacks):
    def make():
        return StreamingDataLoader(StreamingDataset(local=folder, shuffle=True, batch_size=4), 4)

    folder, saver = even_corpus(tmp_path / "data", 1), SaveEverywhere(tmp_path)
    unbroken = fit(Recorder(make), [*callbacks, saver])
    for path, step in saver.saved:
        assert fit(Recorder(make, peeks), list(callbacks), path).steps == since(step, unbroken.steps)


def test_with_no_glue_other_data_is_noticed_between_epochs(tmp_path):
    fit(Recorder(loader()), [ModelCheckpoint(tmp_path, "old")], max_epochs=1)
    with pytest.raises(fl.StateError, match="on_new_data='restart'"):
        fit(Recorder(loader(fl.range(10))), [], tmp_path / "old.ckpt")
    reloaded = fit(Recorder(loader(fl.range(2))), [], tmp_path / "old.ckpt", reload_dataloaders_every_n_epochs=1)
    assert reloaded.steps == {9: [1, [0, 1]]}


def test_a_mid_epoch_checkpoint_of_another_loader_is_refused(tmp_path):
    old = Recorder(lambda: DataLoader([{"id": index} for index in range(18)], 2))
    fit(old, [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)], max_epochs=1)
    with pytest.raises(fl.StateError, match="has no state for this loader"):
        fit(Recorder(loader()), [], tmp_path / "step=3.ckpt")
    assert fit(Recorder(loader()), [ExactResume(on_new_data="restart")], tmp_path / "step=3.ckpt").steps
    resumed = fit(Recorder(loader()), [], tmp_path / "step=9.ckpt")
    assert resumed.steps == since(9, fit(Recorder(loader()), []).steps)


def test_ranks_that_are_not_the_strategys_data_parallel_ones_are_refused(monkeypatch):
    class AllPeers(pl.strategies.SingleDeviceStrategy):
        distributed_sampler_kwargs = property(lambda _: {"num_replicas": 1, "rank": 0})

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.ConfigError, match="mesh=self.device_mesh"):
        fit(Recorder(loader()), [], strategy=AllPeers())
    assert len(fit(Recorder(loader(rank=0, world_size=1)), [], strategy=AllPeers()).steps) == 18


def test_short_epochs_read_on(tmp_path):
    saver, options = SaveEverywhere(tmp_path), {"limit_train_batches": 3, "max_epochs": 3}
    unbroken = fit(Recorder(loader()), [ExactResume(), saver], **options)
    assert sorted(row for _, step in unbroken.steps.values() for row in step) == list(range(18))
    for path, step in saver.saved:
        assert fit(Recorder(loader()), [ExactResume()], path, **options).steps == since(step, unbroken.steps)


def test_keeping_the_model_while_starting_on_new_data(tmp_path):
    fit(Recorder(loader()), [ModelCheckpoint(tmp_path, "old", every_n_train_steps=13)])
    new = loader(fl.range(10))
    with pytest.raises(fl.StateError, match="on_new_data='restart'"):
        fit(Recorder(new), [ExactResume()], tmp_path / "old.ckpt")
    callbacks = [ExactResume(on_new_data="restart"), ModelCheckpoint(tmp_path / "new", "new", every_n_train_steps=15)]
    first = fit(Recorder(new), callbacks, tmp_path / "old.ckpt")
    assert first.steps == {13 + step: [1, [2 * step, 2 * step + 1]] for step in range(5)}
    again = fit(Recorder(new), [ExactResume(on_new_data="restart")], tmp_path / "new/new.ckpt")
    assert again.steps == since(15, first.steps)


def test_killed_on_two_ranks_and_resumed_on_three(launch):
    """Through Lightning's own launcher."""
    first, second = launch("lightning_job.py", 2, 3, "die", killed=True), launch("lightning_job.py", 3, 2, "finish")
    steps = list(enumerate(map(sorted, ids(fl.Loader(fl.range(66).shuffle(1), 12).stream(2)))))
    assert (first.steps(), second.steps()) == (dict(steps[:9]), dict(steps[7:]))
    assert flat(first.of("mean") + second.of("mean")) == pytest.approx([6] * 5)


def test_a_loader_made_before_the_launch_is_refused(launch):
    notes = launch("lightning_job.py", 2, 3, "early", fails=True)
    assert "This loader was made as rank 0 of 1" in notes.output and not notes.steps()
