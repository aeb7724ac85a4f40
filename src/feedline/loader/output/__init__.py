"""The form in which batches reach the caller: NumPy, torch or JAX. A framework is imported only when it is chosen."""

from typing import Any

from feedline._checks import one_of, require
from feedline.errors import ConfigError
from feedline.loader.output.base import Output
from feedline.loader.ranks import Axes, is_a, jax_sharding

__all__ = ["Output", "choose_output"]


def choose_output(output: str, device: Any, mesh: Any, data_axes: Axes | None) -> Output:
    jax_mesh = is_a(mesh, "jax.sharding", "Mesh")
    if one_of("output", output, ("numpy", "torch", "jax")) == "jax":
        require("jax", "jax", "output='jax'")
        from feedline.loader.output.jax import jax_output

        if jax_mesh and device is not None:
            raise ConfigError("Pass a JAX mesh as mesh= or a sharding as device=, not both.")
        return jax_output(jax_sharding(mesh, data_axes) if jax_mesh else device)
    if jax_mesh:
        raise ConfigError("A JAX mesh needs output='jax'.")
    if output == "numpy":
        if device is not None:
            raise ConfigError("device= needs output='torch' or output='jax'.")
        return Output()
    require("torch", "torch", "output='torch'")
    from feedline.loader.output.torch import TorchOutput

    return TorchOutput(device)
