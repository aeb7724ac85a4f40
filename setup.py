"""Declares the dependencies, which _versions.py lists, and builds the compiled module."""

import runpy
import sysconfig

from setuptools import Extension, setup

VERSIONS = runpy.run_path("src/feedline/_versions.py")
NATIVE = "src/feedline/native"
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none

setup(
    install_requires=VERSIONS["requirements_of"](None),
    extras_require={extra: VERSIONS["requirements_of"](extra) for extra in VERSIONS["EXTRAS"]},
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
