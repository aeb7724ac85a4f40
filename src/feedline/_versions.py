"""The lowest version that works of each library. setup.py declares these, and `make test-lowest` tests them.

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
