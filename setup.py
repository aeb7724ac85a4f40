"""Declares the dependencies, with the bounds in _versions.py, and builds the compiled module."""

import runpy
import sysconfig

from setuptools import Extension, setup

LOWEST = runpy.run_path("src/feedline/_versions.py")["LOWEST"]
NATIVE = "src/feedline/native"
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none


def bounded(*libraries):
    return [f"{library}>={LOWEST[library]}" for library in libraries]


setup(
    install_requires=[
        *bounded("bracex", "cloudpickle", "msgspec", "numpy", "pyyaml", "tqdm", "wcmatch", "xxhash"),
        # The MDS codecs that the standard library lacks. Each is imported on first use.
        *bounded("brotli", "cramjam"),
        f"backports.zstd>={LOWEST['backports.zstd']}; python_version < '3.14'",
    ],
    extras_require={
        "accelerate": bounded("accelerate"),
        "array-record": bounded("array-record"),
        "arrow": bounded("pyarrow"),
        "audio": bounded("soundfile", "soxr"),
        "cloud": [*bounded("obstore"), f"google-auth[requests]>={LOWEST['google-auth']}"],
        "delta": bounded("deltalake", "pyarrow"),
        "fsspec": bounded("fsspec"),
        "grain": bounded("grain"),
        "hub": bounded("datasets", "filelock", "huggingface-hub", "pyarrow", "requests"),
        "images": [
            *bounded("pillow", "simplejpeg"),
            # It has no wheels for Linux on ARM, where Pillow resizes.
            f"cykooz-resizer>={LOWEST['cykooz-resizer']}; platform_machine == 'x86_64' or sys_platform == 'darwin'",
        ],
        "jax": bounded("jax"),
        "lance": bounded("pylance", "pyarrow"),
        "lightning": bounded("lightning"),
        "plot": bounded("matplotlib"),
        "ray": [f"ray[train]>={LOWEST['ray']}"],
        "s3": bounded("obstore", "botocore"),
        "text": bounded("tokenizers", "huggingface-hub", "jinja2"),
        "torch": ["torch"],
        "torchtitan": bounded("torchtitan"),
        "transformers": bounded("transformers", "accelerate"),
    },
    ext_modules=[
        Extension(
            "feedline.native._compiled",
            sources=[f"{NATIVE}/{name}.c" for name in ("module", "order", "packing", "regions", "gather", "mds")],
            depends=[f"{NATIVE}/native.h"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
            py_limited_api=HAS_STABLE_ABI,
            optional=True,  # without a compiler, the NumPy twin takes over
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
