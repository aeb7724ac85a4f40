"""Reads a tokenizer's definition, the contents of its tokenizer.json, into one form whoever wrote it.

The same rules can be spelled in many ways, and tokenizers 1.x writes a format, 2.0, that 0.x cannot load. Both load
format 1.0, so the standard form is in that format. It is what the engines run and what a fingerprint digests.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from feedline.order.keys import digest

Definition = dict[str, Any]
Step = dict[str, Any]  # a normalizer, a pre-tokenizer or a post-processor
# Each part of a template is a text, "A" or "B", or the id of a special token, and comes with its type id.
Template = list[tuple[str | int, int]]

PLAIN: tuple[Template, Template] = [("A", 0)], [("A", 0), ("B", 1)]  # for one text, and for a pair
SPACE_TO_MARK: Step = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

_MEMBERS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "post_processor": "processors"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NO_EFFECT_ON_IDS = ("version", "truncation", "padding", "decoder", "trim_offsets")
_DEFAULTS: dict[str, Step] = {
    "BertNormalizer": {"strip_accents": None},
    "ByteLevel": {"add_prefix_space": True, "trim_offsets": True, "use_regex": True},
    "Metaspace": {"prepend_scheme": "always", "split": True},
    "Punctuation": {"behavior": "Isolated"},
    "Split": {"behavior": "Isolated", "invert": False},
}
_BYTE_NORMALIZER = {"type": "ByteLevel"}  # unlike the other steps of that name, it has no settings
_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# What Oniguruma, the regex engine of 0.x, reads in another way than the one of 1.x.
_DIALECT = re.compile(r"(?<!\[)\^|\$|[\d,]\}[+?]|\{,|\\[wWbBhHZ<>]|\[:|\(\?[a-z]*[msx]|--|~~")


class _NeedsFormat2(Exception):
    """A definition has a rule that format 1.0 cannot state."""


def parsed(text: str | bytes) -> Definition:
    """Returns a definition as tokenizers 0.x would write it after loading it, or in format 2.0 if only that will do."""
    given: Definition = msgspec.json.decode(text)
    if given.get("version") == "2.0":
        try:
            given = _in_format_1(given)
        except _NeedsFormat2:
            return {**given, "added_tokens": numbered(given["added_tokens"], given["model"])}
    model = _complete_model(given["model"])
    return {
        "version": given.get("version", "1.0"),
        "truncation": given.get("truncation"),
        "padding": given.get("padding"),
        "added_tokens": numbered(given.get("added_tokens") or [], model),
        **{part: _with_defaults(given.get(part)) for part in (*_MEMBERS, "decoder")},
        "model": model,
    }


def _complete_model(given: Definition) -> Definition:
    """Returns a model in today's form. Old files give no type, and write a merge as one string."""
    model = dict(given)
    marks = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece", "vocab": "WordLevel"}
    model.setdefault("type", next((kind for key, kind in marks.items() if key in model), None))
    if model["type"] == "BPE":
        merges = model["merges"]
        if merges and isinstance(merges[0], str):
            merges = [merge.split(" ") for merge in merges if not merge.startswith("#version")]
        model["merges"] = list(dict.fromkeys(map(tuple, reversed(merges))))[::-1]  # a repeated merge has its last rank
    elif model["type"] == "WordPiece" and model.get("max_input_chars_per_word") is None:
        model["max_input_chars_per_word"] = 100
    return model


def _with_defaults(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_defaults, value))
    if not isinstance(value, dict) or value.get("type") == "TemplateProcessing" or value == _BYTE_NORMALIZER:
        return value
    step = {**_DEFAULTS.get(value.get("type", ""), {}), **{key: _with_defaults(item) for key, item in value.items()}}
    if step.get("type") == "Metaspace":
        step.pop("str_rep", None)
        if step.pop("add_prefix_space", None) is False:
            step["prepend_scheme"] = "never"
    return step


def vocabulary(model: Definition) -> dict[str, int]:
    """Returns the id of each of the model's own tokens, which leaves out most added ones."""
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}


def ids_by_token(definition: Definition) -> dict[str, int]:
    return vocabulary(definition["model"]) | {token["content"]: token["id"] for token in definition["added_tokens"]}


def added_token(content: str, **given: Any) -> Step:
    """Returns an entry for a definition's added tokens. By default a token is normalized unless it is special."""
    defaults = dict.fromkeys(_FLAGS, False) | {"normalized": not given.get("special")}
    flags = {flag: default if given.get(flag) is None else given[flag] for flag, default in defaults.items()}
    return {"content": content, **flags, **({"control": True} if given.get("control") else {})}


def numbered(tokens: Iterable[Step], model: Definition) -> list[Step]:
    """Gives added tokens the ids that the engines give them, which ignore any that a file states.

    A token that the model lacks takes the next free id. One that comes again keeps its id and takes the new flags.
    """
    known, free = vocabulary(model), len(model["vocab"])
    added: dict[str, Step] = {}
    for token in tokens:
        if content := token["content"]:
            number = added[content]["id"] if content in added else known.get(content, free)
            added[content] = {"id": number, **added_token(**token)}
            free = max(free, number + 1)
    return sorted(added.values(), key=lambda token: token["id"])


def steps_of(definition: Definition, part: str) -> list[Step]:
    """Returns the normalizers, pre-tokenizers or post-processors of a definition as a flat list."""
    if (step := definition.get(part)) is None:
        return []
    if _MEMBERS[part] not in step:
        return [step]
    return [inner for member in step[_MEMBERS[part]] for inner in steps_of({part: member}, part)]


def joined(steps: list[Step], part: str) -> Step | None:
    return {"type": "Sequence", _MEMBERS[part]: steps} if len(steps) > 1 else next(iter(steps), None)


def byte_level(add_prefix_space: bool, use_regex: bool = True) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def metaspace(prepend_scheme: str, split: bool = True, replacement: str = "▁") -> Step:
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": prepend_scheme, "split": split}


def split(behavior: str, **pattern: str) -> Step:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def templates(definition: Definition) -> tuple[Template, Template] | None:
    """Returns what the post-processor makes of one text and of a pair, or None if no two templates can say it."""
    steps = [step for step in steps_of(definition, "post_processor") if step.get("type") != "ByteLevel"]
    if len(steps) != 1:
        return None if steps else PLAIN
    (step,) = steps
    if step.get("type") == "TemplateProcessing":
        return _template(step, "single"), _template(step, "pair")
    cls, sep = step["cls"][1], step["sep"][1]
    single: Template = [(cls, 0), ("A", 0), (sep, 0)]
    second: Template = [("B", 1), (sep, 1)] if step.get("type") == "BertProcessing" else [(sep, 0), ("B", 0), (sep, 0)]
    return single, single + second


def _template(step: Step, which: str) -> Template:
    template: Template = []
    for part in step[which]:
        ((kind, piece),) = part.items()
        members = [piece["id"]] if kind == "Sequence" else step["special_tokens"][piece["id"]]["ids"]
        template += [(member, piece["type_id"]) for member in members]
    return template


def post_processor(single: Template, pair: Template, added_tokens: list[Step]) -> Step:
    contents = {token["id"]: token["content"] for token in added_tokens}
    names = {member: contents.get(member, str(member)) for member, _ in single + pair if isinstance(member, int)}

    def written(member: str | int, type_id: int) -> Step:
        kind, name = ("SpecialToken", names[member]) if isinstance(member, int) else ("Sequence", member)
        return {kind: {"id": name, "type_id": type_id}}

    return {
        "type": "TemplateProcessing",
        "single": [written(*part) for part in single],
        "pair": [written(*part) for part in pair],
        "special_tokens": {name: {"id": name, "ids": [number], "tokens": [name]} for number, name in names.items()},
    }


def standard(definition: Definition) -> Definition:
    """Returns the one spelling of a parsed definition's rules, without its truncation and padding."""
    result = {**definition, "truncation": None, "padding": None}
    if definition["version"] != "1.0":
        return result
    normalizers, splitters = steps_of(definition, "normalizer"), steps_of(definition, "pre_tokenizer")
    if normalizers[-1:] == [SPACE_TO_MARK] and splitters == [split("MergedWithPrevious", String=" ")]:
        splitters = []  # no space is left to split at
    result.update(normalizer=joined(normalizers, "normalizer"), pre_tokenizer=joined(splitters, "pre_tokenizer"))
    # What has no effect is spelled as in most files, whose fingerprints thus equal those of feedline 0.1.
    model = definition["model"]
    falls_back_on_bytes = model["type"] == "BPE" and model.get("byte_fallback")
    if falls_back_on_bytes and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256)):
        result["model"] = {**model, "unk_token": "<unk>" if "<unk>" in model["vocab"] else None, "fuse_unk": True}
    if (found := templates(definition)) == PLAIN:
        result["post_processor"] = byte_level(True) if [s.get("type") for s in splitters] == ["ByteLevel"] else None
    elif found:
        result["post_processor"] = post_processor(*found, definition["added_tokens"])
    return result


def fingerprint_of(definition: Definition, splits_special: bool, truncation_side: str) -> str:
    model = dict(definition["model"])
    tables = model.pop("vocab", None), model.pop("merges", None)
    contents = [tables, _effective({**definition, "model": model}), splits_special, truncation_side]
    return digest(json.dumps(contents, sort_keys=True), size=6)


def _effective(value: Any) -> Any:
    """Keeps the settings that affect ids. Those that are off are left out, as a release of tokenizers may add one."""
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if key not in _NO_EFFECT_ON_IDS)
        return {key: _effective(item) for key, item in kept if item not in (None, False, "")}
    return list(map(_effective, value)) if isinstance(value, list) else value


def _in_format_1(given: Definition) -> Definition:
    """Undoes what tokenizers 1.x does to a definition as it loads it."""
    if any(token.get("control") for token in given["added_tokens"]):
        raise _NeedsFormat2
    model = dict(given["model"])
    splitters = _with_defaults(_with_plain_patterns(steps_of(given, "pre_tokenizer")))
    piece = given.get("piece_normalizer") or {}
    if model.pop("byte_level", False):
        use_regex = splitters[-1:] == [split("Isolated", Regex=_BYTE_LEVEL_PATTERN)]
        splitters = splitters[:-1] if use_regex else splitters
        if add_prefix_space := piece.get("type") == "PrefixSpace" and not splitters:
            piece = {}
        splitters.append(byte_level(add_prefix_space, use_regex))
    if piece.get("type") == "Metaspace":
        splits = splitters[:1] == [split("MergedWithNext", String=piece["replacement"])]
        splitters[: int(splits)] = [metaspace(piece["prepend"], splits, piece["replacement"])]
        if piece["whitespace_match"] != "only_space":
            if not splits or piece["prepend"] != "always":
                raise _NeedsFormat2
            splitters.insert(0, {"type": "WhitespaceSplit"})
    elif piece:
        raise _NeedsFormat2
    result = {**given, "version": "1.0", "model": model, "pre_tokenizer": joined(splitters, "pre_tokenizer")}
    result.update({part: _with_plain_patterns(given.get(part)) for part in ("normalizer", "decoder")})
    if step := given.get("post_processor"):
        single, pair = (
            [(member, part.get("type_id", 0)) for part in step[which] for member in part.get("ids", part.get("seq"))]
            for which in ("single", "pair")
        )
        result["post_processor"] = post_processor(single, pair, numbered(given["added_tokens"], model))
    return result


def _with_plain_patterns(value: Any) -> Any:
    """Format 2.0 names the dialect of each regex, and format 1.0 has only Oniguruma's."""
    if isinstance(value, list):
        return list(map(_with_plain_patterns, value))
    if not isinstance(value, dict):
        return value
    if "syntax" not in value:
        return {key: _with_plain_patterns(item) for key, item in value.items()}
    if value["syntax"] != "oniguruma" and _DIALECT.search(value["pattern"]):
        raise _NeedsFormat2
    return value["pattern"]
