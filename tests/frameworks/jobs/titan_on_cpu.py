"""Importing this lets torchtitan run on a CPU, and on the torch of these tests. Its data path stays as it is."""

from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed.pipelining

# Only mixtures of experts use these two, which come with a later torch.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(name, object)


def use_the_cpu():
    """It must be called before the trainer is imported."""
    from torchtitan.tools import utils

    vars(torch.distributed).setdefault("set_timeout", lambda *_: None)
    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None),
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
        memory_stats=lambda _: defaultdict(int),
    )

    from torchtitan.models.common.attention import VarlenInnerAttention
    from torchtitan.models.common.decoder import Decoder

    VarlenInnerAttention.forward, Decoder._apply_fsdp = attend, lambda *_, **__: None


def sum_gradients(engine):
    """Stands in for FSDP, which torchtitan calls with arguments of a later torch."""
    step = engine.optim_step

    def summed_step():
        for parameter in engine.model_parts[0].parameters():
            torch.distributed.all_reduce(parameter.grad)
        return step()

    engine.optim_step = summed_step


def attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **unused):
    """Stands in for the CUDA kernel, with the bounds that torchtitan worked out from the positions."""
    documents = torch.bucketize(torch.arange(len(q_THK)), attention_metadata.cu_seq_q, right=True)
    mask = (documents[:, None] == documents).tril()
    heads_first = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale).transpose(0, 1)
