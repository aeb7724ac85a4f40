import lance
import pyarrow as pa
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.data_loader import prepare_data_loader
from lance.torch.data import LanceDataset
from support import even_corpus, flat, ids
from torch.utils.data import DataLoader

import feedline as fl
from feedline.compat.lance import FullScanSampler, ShardedBatchSampler
from feedline.integrations.accelerate import prepare


def test_killed_on_two_ranks_and_resumed_on_three(launch, tmp_path):
    even_corpus(tmp_path / "data", 10)
    first = launch("accelerate_job.py", 3, "die", processes=2, killed=True)
    second = launch("accelerate_job.py", 2, "finish", processes=3)
    steps = list(enumerate(map(sorted, ids(fl.Loader(fl.range(66).shuffle(1), 12).stream(2)))))
    assert (first.steps(), second.steps()) == (dict(steps[:10]), dict(steps[9:]))
    assert first.steps("plain") == second.steps("plain") == {0: list(range(100))}
    assert ["shard it again" in error for error in flat(first.of("refused"))] == [True] * 4
    assert first.steps("replicated") == {0: list(range(100)), 1: list(range(100))}
    assert flat(first.of("validated") + second.of("validated")) == [list(range(13))] * 5


def prepared(ds, checkpoint=None, **options):
    accelerator = Accelerator(cpu=True)
    batches = prepare(accelerator, fl.Loader(ds, 4, output="torch"), **options)
    if checkpoint:
        accelerator.load_state(checkpoint)
    return accelerator, batches


def test_a_checkpoint_on_an_epochs_last_batch(tmp_path):
    ds = fl.range(10).shuffle()
    accelerator, batches = prepared(ds)
    for _ in batches:
        accelerator.save_state(tmp_path)
    assert ids(prepared(ds, tmp_path)[1]) == ids(fl.Loader(ds, 4).stream(2))[3:]


def test_new_data(tmp_path):
    sources = {"a": fl.range(40), "b": fl.range(60)}
    old, new = fl.mix(sources, {"a": 1, "b": 1}), fl.mix(sources, {"a": 1, "b": 0})
    accelerator, batches = prepared(old)
    next(iter(batches))
    accelerator.save_state(tmp_path)
    with pytest.raises(fl.StateError, match="on_new_data='restart'"):
        prepared(new, tmp_path)
    assert ids(prepared(new, tmp_path, on_new_data="restart")[1])[0] == [0, 1, 2, 3]
    assert ids(prepared(new, tmp_path, on_new_data="remix")[1])[0] == [2, 3, 4, 5]
    assert prepared(old, tmp_path, on_new_data="restart")[1].loader.step == 1


def test_model_parallel_peers_need_the_same_rows_and_none_is_trimmed(monkeypatch):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "parallelism_config", ParallelismConfig(tp_size=2))
    monkeypatch.setattr(Accelerator, "num_processes", 2)
    monkeypatch.setattr(accelerator, "gather", lambda tensor: tensor.repeat(2))
    with pytest.raises(fl.ConfigError, match="mesh=accelerator.torch_device_mesh"):
        prepare(accelerator, fl.Loader(fl.range(9), 2))
    batches = prepare(accelerator, fl.EvalLoader(fl.range(3), 2, rank=0, world_size=1, output="torch"))
    assert sum(accelerator.gather_for_metrics(batch["_valid"]).sum() for batch in batches) == 2 * 3


def test_misuse_is_refused():
    for loader, options, message in [
        ([1, 2], {}, "takes an fl.Loader"),
        (fl.EvalLoader(fl.range(9), 2, global_batch_size=4), {}, "not both"),
        (fl.Loader(fl.range(9), 2), {"on_new_data": True}, "on_new_data must be"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            prepare(Accelerator(cpu=True), loader, **options)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_lance_sampler_is_not_sharded_again(tmp_path):
    def prepared_rows(sampler):
        batches = DataLoader(LanceDataset(tmp_path, 2, sampler=sampler), 1)
        return torch.cat(list(prepare_data_loader(batches, num_processes=2, process_index=1))).tolist()

    lance.write_dataset(pa.table({"id": range(8)}), tmp_path)
    with pytest.raises(fl.ConfigError, match="shard it again.*FullScanSampler"):
        prepared_rows(ShardedBatchSampler(1, 2))
    assert prepared_rows(FullScanSampler()) == [[2, 3], [6, 7]]
