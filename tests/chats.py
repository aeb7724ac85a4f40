"""Conversations, and ways to look at their labels that work under every version of tokenizers."""

import json
from itertools import groupby
from pathlib import Path

import numpy as np

import feedline as fl

TAGS = ["system", "user", "assistant", "tool", "start", "end", "last", "call", "result", "done", "channel"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, id="abcdefghi"):
    return {"type": "function", "id": id, "function": {"name": name, "arguments": arguments}}


def result(text, name="tide", id="abcdefghi"):
    return {"role": "tool", "content": text, "name": name, "tool_call_id": id}


def tool(name, parameter, kind):
    properties = {parameter: {"type": kind, "description": "Which one."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def chats(*conversations, **columns):
    return fl.from_arrays({"messages": list(conversations), **columns})


class ChatTokenizer:
    """GPT-2's tokenizer in a folder, with one more token for each of `TAGS`, and a decoder for ASCII text."""

    def __init__(self, folder, **flags):
        from huggingface_hub import hf_hub_download

        definition = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_text())
        usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        for id, tag in enumerate(TAGS, 50257):
            definition["added_tokens"].append({"id": id, "content": f"<|{tag}|>", **usual, **flags})
        self.folder = Path(folder)
        (self.folder / "tokenizer.json").write_text(json.dumps(definition))
        self.configure()
        self._tokens = {id: token for token, id in definition["model"]["vocab"].items()}
        self._tokens |= {token["id"]: token["content"] for token in definition["added_tokens"]}

    def __fspath__(self):
        return str(self.folder)

    def configure(self, **settings):
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", **settings}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(settings))

    def text(self, ids):
        return "".join(self._tokens[id] for id in np.asarray(ids).tolist()).replace("Ġ", " ").replace("Ċ", "\n")

    def responses(self, row):
        """The text of each run of labels."""
        labels = row["labels"]
        assert np.array_equal(labels[labels >= 0], row["input_ids"][labels >= 0])
        return [self.text(list(run)) for is_label, run in groupby(labels, lambda label: label >= 0) if is_label]
