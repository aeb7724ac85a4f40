"""The libraries of each extra, and their lowest versions. setup.py declares these, and `make test-lowest` tests them.

This file imports nothing, because setup.py reads it before anything is installed.
"""

LOWEST = {
    # Always installed
    "backports.zstd": "1.0",
    "bracex": "2.1.1",
    "brotli": "1.2",
    "cloudpickle": "3.0",
    "cramjam": "2.8",
    "msgspec": "0.18",
    "numpy": "1.26",
    "pyyaml": "6.0",
    "tqdm": "4.66.3",
    "wcmatch": "10.1",
    "xxhash": "3.1",
    # Stores
    "botocore": "1.36",
    "fsspec": "2024.6.1",
    "google-auth": "2.23",
    "obstore": "0.12",
    "requests": "2.32.2",
    # Formats
    "array-record": "0.7.1",
    "datasets": "4.1",
    "deltalake": "1.7",
    "filelock": "3.30",
    "pillow": "10.0",
    "pyarrow": "21.0",
    "pylance": "9.0",
    # Images and audio
    "cykooz-resizer": "4.0.1",
    "simplejpeg": "1.9",
    "soundfile": "0.12.1",
    "soxr": "0.5",
    # Text
    "huggingface-hub": "0.25",
    "jinja2": "3.1",
    "tokenizers": "0.20",
    # Frameworks and tools. torch has no bound, so that pip never replaces a build that was chosen for its GPU.
    "accelerate": "1.10",
    "grain": "0.2.10",
    "jax": "0.4.35",
    "lightning": "2.5",
    "matplotlib": "3.8",
    "pytorch-lightning": "2.5",
    "ray": "2.50",
    "torchtitan": "0.4",
    "transformers": "5.25.1",
}

# The libraries that are imported by another name than pip's, beyond "_" in place of "-".
PIP_NAMES = {"lance": "pylance", "PIL": "pillow"}

# brotli, cramjam and backports.zstd are the MDS codecs that the standard library lacks. Each is imported on first use.
_ALWAYS = "backports.zstd bracex brotli cloudpickle cramjam msgspec numpy pyyaml tqdm wcmatch xxhash"

EXTRAS = {
    "accelerate": "accelerate",
    "array-record": "array-record",
    "arrow": "pyarrow",
    "audio": "soundfile soxr",
    "cloud": "obstore google-auth[requests]",
    "delta": "deltalake pyarrow",
    "fsspec": "fsspec",
    "grain": "grain",
    "hub": "datasets filelock huggingface-hub pyarrow requests",
    "images": "pillow simplejpeg cykooz-resizer",
    "jax": "jax",
    "lance": "pylance pyarrow",
    "lightning": "lightning",
    "plot": "matplotlib",
    "ray": "ray[train]",
    "s3": "obstore botocore",
    "text": "tokenizers huggingface-hub jinja2",
    "torch": "torch",
    "torchtitan": "torchtitan",
    "transformers": "transformers accelerate",
}

_MARKERS = {
    "backports.zstd": "; python_version < '3.14'",
    "cykooz-resizer": "; platform_machine == 'x86_64' or sys_platform == 'darwin'",  # elsewhere Pillow resizes
}


def requirements_of(extra: str | None) -> list[str]:
    """Returns the libraries of an extra, or else those that are always installed, as pip takes them."""
    requirements = []
    for name in (EXTRAS[extra] if extra else _ALWAYS).split():
        library = name.partition("[")[0]
        requirements.append(name + (f">={LOWEST[library]}" if library in LOWEST else "") + _MARKERS.get(library, ""))
    return requirements
