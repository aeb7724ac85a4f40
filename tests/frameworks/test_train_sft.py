"""examples/train_sft.py learns the responses of chats, and a second run goes on from the first one's checkpoint."""

import json
import runpy
import shutil

import pytest
import train_sft


def test_it_learns_only_responses_and_resumes_on_the_same_curve(tmp_path, monkeypatch):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, train_sft.sums().select(range(12)))))
    argv = ["--data", "chats.jsonl", "--length", "128", "--steps", "4", "--save-every", "2"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train_sft.py", *argv])

    def run():
        trainer = runpy.run_path(train_sft.__file__, run_name="__main__")["trainer"]
        return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    trainer, unbroken = run()
    labels = trainer.train_dataset[0]["labels"]
    learnt = trainer.processing_class.decode(labels[labels >= 0]).splitlines()
    assert len(learnt) == 2 and all(line.startswith("It is ") and line.endswith(".<|im_end|>") for line in learnt)
    assert unbroken == sorted(unbroken, reverse=True)
    shutil.rmtree(tmp_path / "sft-checkpoints/checkpoint-4")
    resumed, losses = run()
    assert losses == pytest.approx(unbroken, abs=1e-5)
    assert resumed._initial_global_step == 2
