"""Trains a small next-byte model with Ray Train on a local cluster, and survives the loss of a worker.

python examples/make_corpus.py corpus
python examples/train_ray.py --data corpus --storage runs --lose-worker-at 25

Each rank lists its rows and losses in runs/rank*.log, where the steps since the last checkpoint appear twice, alike.
With no dashboard, Ray logs that its State API is unavailable, which does no harm.
"""

import argparse
import os
import signal
import site
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import feedline as fl

VOCABULARY = 256


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=os.path.abspath, required=True, help="an MDS folder with the column input_ids")
    parser.add_argument("--storage", type=os.path.abspath, default="runs", help="for checkpoints; a run there resumes")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--checkpoint-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--global-batch-size", type=int, default=48)
    parser.add_argument("--lose-worker-at", type=int, metavar="STEP", help="the last worker kills itself there, once")
    return parser.parse_args()


def train(config):
    """Runs on each worker, and again on all of them after a failure."""
    import ray.train.torch

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = fl.open(config["data"]).shuffle(seed=0)
    loader = fl.Loader(data, global_batch_size=config["global_batch_size"], last="drop", output="torch")

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt")).items():
                parts[name].load_state_dict(state)

    replicated = ray.train.torch.prepare_model(model)
    for batch in loader.stream(config["epochs"]):
        tokens = batch["input_ids"]
        loss = nn.functional.cross_entropy(replicated(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with open(Path(config["storage"], f"rank{loader.rank}.log"), "a") as log:
            print(f"step {loader.step} loss {loss.item():.6f} rows", *batch["id"].tolist(), file=log)
        if loader.step % config["checkpoint_every"] == 0 or loader.epoch == config["epochs"]:
            report(parts, {"step": loader.step, "loss": loss.item()})
        if loader.step == config["lose_worker_at"] and loader.rank == loader.world_size - 1:
            die_once(Path(config["storage"], "worker-lost"))


def report(parts, metrics):
    """The loader's state is equal on every rank, so one rank saves it, like the model."""
    import ray.train

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def die_once(marker):
    import ray.train

    if not marker.exists():
        ray.train.get_all_reported_checkpoints()  # waits until Ray has recorded them
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def stay_on_loopback(home):
    """Must run before Ray is imported. On a real cluster, leave this out and call ray.init(address="auto")."""
    # Even with usage statistics off, Ray asks cloud metadata services where it runs, unless this file exists.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too: use 127.0.0.1, and look for no route to the outside
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # a process less: this one node is never drained
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )


def main():
    args = parse_arguments()
    os.makedirs(args.storage, exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        stay_on_loopback(home)
        import ray.train.torch

        # With no TPUs to describe, Ray has no reason to ask Google's metadata service about them.
        resources = {"num_cpus": args.workers, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources)
        try:
            retry = ray.train.FailureConfig(max_failures=1)
            result = ray.train.torch.TorchTrainer(
                train,
                train_loop_config=vars(args),
                scaling_config=ray.train.ScalingConfig(num_workers=args.workers),
                run_config=ray.train.RunConfig("train_ray", args.storage, failure_config=retry),
            ).fit()
        finally:
            ray.shutdown()
    print(f"Finished with {result.metrics}. Each rank's rows are listed in {args.storage}/rank*.log.")


if __name__ == "__main__":
    main()
