"""Builds the compiled module. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

NATIVE = "src/feedline/native"

setup(
    ext_modules=[
        Extension(
            "feedline.native._compiled",
            sources=[f"{NATIVE}/{name}.c" for name in ("module", "order", "packing", "regions", "gather", "mds")],
            depends=[f"{NATIVE}/native.h"],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,  # without a compiler, the NumPy twin takes over
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
