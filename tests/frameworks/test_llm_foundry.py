"""llm-foundry's own builders and callbacks under Composer, with Streaming's classes replaced by the adapter's."""

import importlib.util

import numpy as np
import pytest
from frameworks.composer_support import STAND_INS, launch
from support import flat, write_mds

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("llmfoundry"), reason="llm-foundry is not installed")

TRAIN = (
    STAND_INS
    + """
    import copy, json
    UNUSED.update(["bs4", "einops", "git", "mlflow", "pkg_resources", "tenacity"])
    import streaming
    import feedline as fl
    from feedline import compat
    from composer import Trainer
    from composer.models import ComposerModel
    from tokenizers import Tokenizer, models

    streaming.Stream, streaming.StreamingDataset = compat.Stream, compat.StreamingDataset

    from llmfoundry.callbacks.curriculum_learning_callback import CurriculumLearning
    from llmfoundry.callbacks.dataset_swap_callback import DatasetSwap
    from llmfoundry.data.dataloader import build_dataloader

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[EOS]": 1}, "[PAD]"))
    TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight, self.seen, self.tokenizer = torch.nn.Parameter(torch.ones(1)), [], TOKENIZER

        def forward(self, batch):
            self.seen.append([token for token in batch["input_ids"].unique().tolist() if token > 1])
            return self.weight * batch["input_ids"].float().mean()

        def loss(self, outputs, batch):
            return outputs.sum()

    def train(name, dataset, swap=None, then=None, max_duration="2ep", every="1ba", **options):
        dataset = {"max_seq_len": 16, "shuffle": True, **dataset}
        loader = {"name": name, "dataset": dataset, "drop_last": False, "num_workers": 1, "pin_memory": False}
        config, callbacks, model = {"train_loader": loader, "device_train_batch_size": 4}, [], Model()
        if swap is not None:
            callbacks.append(DatasetSwap(config, swap))
        if then:
            callbacks.append(CurriculumLearning(config, [{"duration": "1ep", "dataset": each} for each in then], "1ep"))
        trainer = Trainer(
            model=model, train_dataloader=build_dataloader(copy.deepcopy(loader), TOKENIZER, 4), callbacks=callbacks,
            max_duration=max_duration, optimizers=torch.optim.SGD(model.parameters()), device="cpu",
            device_train_microbatch_size=4, progress_bar=False, log_to_console=False, run_name="test",
            save_interval=every, save_filename="{batch}", **options
        )
        try:
            trainer.fit()
        except fl.StateError:
            return "refused"
        finally:
            trainer.close()
        return model.seen

    print(json.dumps([train(**run) for run in json.loads(sys.argv[2])]))
"""
)


def documents(folder, first):
    """Writes 24 documents, each of one token over and over, in the columns that both builders read."""
    rows = (dict.fromkeys(["tokens", "input_ids", "labels"], np.full(2, id)) for id in range(first, first + 24))
    columns = dict.fromkeys(["tokens", "input_ids", "labels"], "ndarray:int64")
    return {"local": str(write_mds(folder, columns, rows, size_limit=1000))}


def test_builders_and_callbacks_run_and_resume(tmp_path):
    a, b, c = (documents(tmp_path / str(first), first) for first in (100, 200, 300))
    tuning = {"decoder_only_format": True, "streams": {"a": a, "b": b}}
    builders = {
        "text": {"name": "text", "dataset": a, "swap": 0},
        "tuning": {"name": "finetuning", "dataset": tuning},
        "packed": {"name": "finetuning", "dataset": {**tuning, "packing_ratio": 1.75}},
    }
    curriculum = {"name": "text", "dataset": a, "then": [b, c], "max_duration": "3ep"}

    def saving(name):
        return {"save_folder": str(tmp_path / name)}

    def loading(name, step):
        return {"load_path": str(tmp_path / name / str(step))}

    swapped = {"name": "text", "dataset": b, "swap": 1}
    runs = {name: {**setup, **saving(name)} for name, setup in builders.items()}
    runs |= {f"{name}, resumed": {**setup, **loading(name, 3)} for name, setup in builders.items()}
    runs |= {
        "not swapped": {**swapped, "swap": 0, **loading("text", 3)},
        "swapped": {**swapped, **loading("text", 3), **saving("swapped")},
        "swapped, resumed": {**swapped, **loading("swapped", 5)},
        "curriculum": {**curriculum, **saving("curriculum")},
        "inside a datamix": {**curriculum, **loading("curriculum", 8)},
        "saved by epoch": {**curriculum, **saving("epochs"), "every": "1ep"},
        "between datamixes": {**curriculum, **loading("epochs", 12)},
    }
    seen = {name: ranks[0] for name, ranks in zip(runs, launch(TRAIN, 1, tmp_path, list(runs.values())), strict=True)}

    ids_a, ids_b, ids_c = (list(range(first, first + 24)) for first in (100, 200, 300))
    assert sorted(flat(seen["text"])) == sorted(2 * ids_a)
    assert sorted(flat(seen["tuning"])) == sorted(flat(seen["packed"])) == sorted(2 * (ids_a + ids_b))
    assert [sorted(flat(seen["curriculum"][step : step + 6])) for step in (0, 6, 12)] == [ids_a, ids_b, ids_c]
    for name in builders:
        assert seen[f"{name}, resumed"] == seen[name][3:], name
    assert sorted(flat(seen["swapped"])) == ids_b and seen["swapped, resumed"] == seen["swapped"][2:]
    assert seen["between datamixes"] == seen["curriculum"][12:]
    assert seen["not swapped"] == seen["inside a datamix"] == "refused"
