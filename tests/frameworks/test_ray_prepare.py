import json

import pytest
from support import ROOT

import feedline as fl
from feedline.dataset.pack import lengths

SCRIPT = """
import os, subprocess, sys, tempfile
sys.path.insert(0, sys.argv[1])
from train_ray import stay_on_loopback

COMMAND = '''
import os, sys
from feedline.cli import main
from feedline.dataset.pack import lengths
lengths.read_good = None  # only the cluster's processes can measure
sys.exit(main(["prepare", "config.yaml", "--ray", "--scans=shared", "--no-fetch"]))
'''

with tempfile.TemporaryDirectory() as home:
    stay_on_loopback(home)
    import ray

    resources = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
    cluster = ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources)
    try:
        os.environ["RAY_ADDRESS"] = cluster.address_info["gcs_address"]
        subprocess.run([sys.executable, "-c", COMMAND], check=True)
    finally:
        ray.shutdown()
"""


def test_a_cluster_makes_the_scan_that_a_job_then_finds(launch, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for number in range(5):
        rows = (json.dumps({"input_ids": [number] * (row % 7 + 1)}) + "\n" for row in range(30))
        (tmp_path / "data" / f"{number}.jsonl").write_text("".join(rows))
    (tmp_path / "config.yaml").write_text("dataset: {path: data, steps: [pack: 16]}")
    (tmp_path / "script.py").write_text(SCRIPT)
    launch(tmp_path / "script.py", ROOT / "examples")

    expected = fl.Loader(fl.open(tmp_path / "data", cache=False).pack(20), 1).state_dict()
    monkeypatch.setattr(lengths, "read_good", pytest.fail)
    assert fl.Loader(fl.open(tmp_path / "data", scans=tmp_path / "shared").pack(20), 1).state_dict() == expected
