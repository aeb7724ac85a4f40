"""Running scripts under Composer."""

import json
import socket

from support import start_python

# The lines with which a script must begin, to import Composer without torchvision.
STAND_INS = """
    import importlib.abc, importlib.machinery, sys
    from unittest import mock
    import torch, torchmetrics, transformers

    # Composer imports these for its vision algorithms and its cloud, which are not used here.
    UNUSED = {"torchvision", "mcli"}

    class StandIn(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path, target=None):
            if name.partition(".")[0] in UNUSED:
                return importlib.machinery.ModuleSpec(name, self, is_package=True)

        def create_module(self, spec):
            return mock.MagicMock(__path__=[], VisionDataset=type("VisionDataset", (), {}))

        def exec_module(self, module):
            pass

    sys.meta_path.insert(0, StandIn())
"""


def launch(script, world_size, data, runs):
    """For each run, every rank's result."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "NODE_RANK": 0, "MASTER_PORT": port}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environments = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(world_size)]
    processes = [
        start_python(script, data, json.dumps(runs), env={name: str(value) for name, value in env.items()})
        for env in environments
    ]
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
    return list(zip(*(json.loads(out.splitlines()[-1]) for out, _ in outputs), strict=True))
