"""`make test-lowest` runs this on Lightning 2.4, which is below the bound. It can train, but not resume exactly."""

import lightning.pytorch as pl
import pytest
import torch

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")

TOO_OLD = '2.4.0 is installed. Run: pip install "lightning>=2.5"'


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.ids = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.ids += batch["id"].tolist()
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, steps, checkpoint=None):
    module, loader = Recorder(), fl.Loader(fl.range(6), 2, output="torch")
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_steps=steps)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    trainer.save_checkpoint(folder / "last.ckpt")
    return module.ids


def test_a_plain_loader_trains(tmp_path):
    assert fit(tmp_path, 6) == [*range(6)] * 2


@pytest.mark.parametrize("steps", [2, 3])
def test_a_resume_is_refused(tmp_path, steps):
    fit(tmp_path, steps)
    with pytest.raises(fl.ConfigError, match=TOO_OLD):
        fit(tmp_path, 6, tmp_path / "last.ckpt")


def test_the_callback_is_refused():
    with pytest.raises(ImportError, match=TOO_OLD):
        import feedline.integrations.lightning  # noqa: F401
