"""Ready-made functions for `ds.map_batches`."""

from feedline.dataset.decoding import DecodeAudio
from feedline.dataset.images import DecodeImages
from feedline.dataset.labels import CausalLM, MaskedLM

__all__ = ["CausalLM", "DecodeAudio", "DecodeImages", "MaskedLM"]
