"""Works out the tokenizer that transformers' `AutoTokenizer` makes of saved files, without importing transformers.

`AutoTokenizer` picks a class, which keeps the vocabulary of tokenizer.json, builds the other steps anew from
tokenizer_config.json, and adds the tokens that the other files name. This module does the same for the common classes
of transformers 5.27, with one difference: a rule that tokenizer.json states and the class has no place for is kept.

So a cased BERT stays cased unless `do_lower_case` says otherwise. As in transformers, `add_bos_token` and
`add_eos_token` have no effect.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.dataset.tokenizers.definition import (
    PLAIN,
    SPACE_TO_MARK,
    Definition,
    Step,
    Template,
    added_token,
    byte_level,
    ids_by_token,
    joined,
    metaspace,
    numbered,
    post_processor,
    split,
    standard,
    steps_of,
    templates,
)
from feedline.dataset.tokenizers.engines import with_scores_as_read
from feedline.dataset.tokenizers.finding import Saved

Settings = Mapping[str, Any]
Steps = tuple[list[Step], list[Step]]  # normalizers and pre-tokenizers

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class NeedsTransformers(Exception):
    """Only transformers can tell which ids these files give. The message says why."""


class AutoLoaded(NamedTuple):
    definition: Definition
    special: dict[str, str]  # tokens by role


@dataclass(frozen=True)
class _Class:
    """What one tokenizer class of transformers does to the files that it loads."""

    model: str  # the type of model that it builds
    steps: Callable[[Settings], Steps]
    roles: Mapping[str, str | None]  # its default special tokens
    single: str = ""  # the templates that it imposes, with ":1" after a part of the second type
    pair: str = ""
    replaces: Callable[[Step], bool] = lambda step: False  # whether its steps do the job of this other one
    model_flags: Mapping[str, bool] = field(default_factory=dict)


def _bert_steps(settings: Settings) -> Steps:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    return [normalizer], [{"type": "BertPreTokenizer"}]


def _gpt2_steps(settings: Settings) -> Steps:
    return [], [byte_level(bool(settings.get("add_prefix_space")))]


def _neox_steps(settings: Settings) -> Steps:
    return [{"type": "NFC"}], _gpt2_steps(settings)[1]


def _qwen_steps(letter: str, not_letter: str) -> Callable[[Settings], Steps]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|\p{{N}}| ?[^\s{not_letter}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return lambda settings: (
        [{"type": "NFC"}],
        [split("Isolated", Regex=pattern), byte_level(bool(settings.get("add_prefix_space")), use_regex=False)],
    )


def _llama_steps(settings: Settings) -> Steps:
    scheme = "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    return [], [metaspace(scheme, split=False)]


def _gemma_steps(settings: Settings) -> Steps:
    return [SPACE_TO_MARK], [split("MergedWithPrevious", String=" ")]


def _t5_steps(settings: Settings) -> Steps:
    return [], [{"type": "WhitespaceSplit"}, metaspace("always")]


def _xlm_roberta_steps(settings: Settings) -> Steps:
    return [], [{"type": "WhitespaceSplit"}, metaspace("always" if settings.get("add_prefix_space", True) else "never")]


def _marks_spaces(step: Step) -> bool:
    return step in (SPACE_TO_MARK, {"type": "Prepend", "prepend": "▁"}, split("MergedWithPrevious", String=" "))


def _trims_spaces(step: Step) -> bool:
    return bool(step["type"] == "Strip" or (step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"}))


def _roles(**tokens: str | None) -> dict[str, str | None]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_BERT_ROLES = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_ROLES = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_QWEN_ROLES = _roles(eos=_END, unk=_END, pad=_END)
_ROBERTA_TEMPLATES = "cls A sep", "cls A sep sep B sep"
_BYTE_FALLBACK = {"byte_fallback": True, "fuse_unk": True}

_BERT = _Class("WordPiece", _bert_steps, _BERT_ROLES, "cls A sep", "cls A sep B:1 sep:1")
_ROBERTA = _Class("BPE", _gpt2_steps, _ROBERTA_ROLES, *_ROBERTA_TEMPLATES)
_GENERIC = "TokenizersBackend"  # the class that takes tokenizer.json as it is
_GENERIC_NAMES = (_GENERIC, "PreTrainedTokenizer", "BloomTokenizer")
_CLASSES = {
    "BartTokenizer": _ROBERTA,
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "GemmaTokenizer": _Class(
        "BPE",
        _gemma_steps,
        _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"),
        model_flags=_BYTE_FALLBACK,
    ),
    "GPT2Tokenizer": _Class("BPE", _gpt2_steps, _roles(bos=_END, eos=_END, unk=_END, pad=None)),
    "GPTNeoXTokenizer": _Class("BPE", _neox_steps, _roles(bos=_END, eos=_END, unk=_END, pad="<|padding|>")),
    "LlamaTokenizer": _Class(
        "BPE",
        _llama_steps,
        _roles(bos="<s>", eos="</s>", unk="<unk>"),
        replaces=_marks_spaces,
        model_flags=_BYTE_FALLBACK,
    ),
    "MPNetTokenizer": _Class("WordPiece", _bert_steps, _ROBERTA_ROLES | _roles(unk="[UNK]"), *_ROBERTA_TEMPLATES),
    "Qwen2Tokenizer": _Class("BPE", _qwen_steps(r"\p{L}", r"\p{L}"), _QWEN_ROLES),
    "Qwen3_5Tokenizer": _Class("BPE", _qwen_steps(r"[\p{L}\p{M}]", r"\p{L}\p{M}"), _QWEN_ROLES),
    "RobertaTokenizer": _ROBERTA,
    "T5Tokenizer": _Class(
        "Unigram", _t5_steps, _roles(eos="</s>", unk="<unk>", pad="<pad>"), "A eos", "A eos B eos", _trims_spaces
    ),
    "XLMRobertaTokenizer": _Class(
        "Unigram", _xlm_roberta_steps, _ROBERTA_ROLES, "bos A eos", "bos A eos eos B eos", _trims_spaces
    ),
}


def _by_model_type(**model_types: str) -> dict[str, str]:
    return {model_type: name for name, listed in model_types.items() for model_type in listed.split()}


# Models of these types get this class whichever their files name.
_IMPOSED_CLASS = _by_model_type(
    TokenizersBackend="ernie4_5 flex_olmo glm glm4 glm4_moe gpt_bigcode granite granitemoe granitemoehybrid jamba "
    "llava ministral ministral3 mistral mistral3 mixtral modernbert modernbert-decoder nemotron olmo2 olmo3 phi3 "
    "phimoe smolvlm stablelm umt5",
    GPT2Tokenizer="hyperclovax_vision_v2",
    Qwen2Tokenizer="qwen2",
    Qwen3_5Tokenizer="qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
    Siglip2Tokenizer="siglip2",
)
# Models of these types get this class if their files name none.
_DEFAULT_CLASS = {"": _GENERIC} | _by_model_type(
    TokenizersBackend="bloom deepseek_v3 falcon gpt_oss llama smollm3",
    BertTokenizer="bert distilbert electra megatron-bert nomic_bert",
    GemmaTokenizer="gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma t5gemma",
    GPT2Tokenizer="gpt2 gpt_neo gptj opt phi starcoder2",
    GPTNeoXTokenizer="falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv",
    MPNetTokenizer="mpnet",
    Qwen2Tokenizer="qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe",
    Qwen3_5Tokenizer="qwen3_5_text",
    RobertaTokenizer="bart longformer roberta",
    T5Tokenizer="mt5 switch_transformers t5",
    XLMRobertaTokenizer="xlm-roberta",
)


def as_auto_tokenizer(definition: Definition, saved: Saved) -> AutoLoaded:
    """Returns the standard definition and the special tokens that `AutoTokenizer` gives for the saved files."""
    config = saved.tokenizer_config
    remote_code = config.get("auto_map")
    if isinstance(remote_code, list) or "AutoTokenizer" in (remote_code or {}):
        raise NeedsTransformers("it has code of its own")
    for setting in ("fix_mistral_regex", "fast_tokenizer_files", "init_inputs"):
        if config.get(setting):
            raise NeedsTransformers(f"its tokenizer_config.json sets {setting}")
    first, *others = (_loaded_by(name, definition, saved) for name in _possible_classes(saved))
    if any(other != first for other in others):
        raise NeedsTransformers(f"its ids depend on the class that a {saved.model_config['model_type']} model gets")
    return first


def _possible_classes(saved: Saved) -> list[str]:
    """Returns the class that `AutoTokenizer` picks, or both that it might pick for a model of an uncommon type."""
    model_type = saved.model_config.get("model_type") or ""
    named = saved.tokenizer_config.get("tokenizer_class") or saved.model_config.get("tokenizer_class") or ""
    named = named.removesuffix("Fast")
    if model_type in _IMPOSED_CLASS:
        return [_IMPOSED_CLASS[model_type]]
    if named in _GENERIC_NAMES or (named == "LlamaTokenizer" and '"ByteLevel"' in saved.definition):
        return [_GENERIC]
    if model_type in _DEFAULT_CLASS:
        return [named or _DEFAULT_CLASS[model_type]]
    if not named:
        raise NeedsTransformers(f"its files name no class, and feedline does not know that of a {model_type} model")
    return [named, _GENERIC]


def _loaded_by(name: str, definition: Definition, saved: Saved) -> AutoLoaded:
    if name != _GENERIC and name not in _CLASSES:
        raise NeedsTransformers(f"its class, {name}, may change what tokenizer.json says")
    kind, settings = _CLASSES.get(name), _settings(saved)
    padding = {"pad_token": definition["padding"]["pad_token"]} if definition.get("padding") else {}
    defaults = padding | dict(kind.roles if kind else {})
    roles = {role: token for role in ROLES if (token := settings.get(role, defaults.get(role)))} | _own_roles(settings)
    special = {role: _content(token) for role, token in roles.items()}
    tokens = _added_tokens(name, definition, saved, settings, roles)
    definition = {**definition, "added_tokens": numbered(tokens, definition["model"])}
    if kind and definition["version"] == "1.0" and definition["model"]["type"] == kind.model:
        definition = _with_template(_with_steps(definition, kind, settings), kind, special)
        definition["model"] = {**definition["model"], **kind.model_flags}
        if name == "GemmaTokenizer" and not definition["model"].get("unk_token"):
            definition["model"]["unk_token"] = special.get("unk_token")
        elif kind.model == "WordPiece" and settings.get("unk_token"):
            definition["model"]["unk_token"] = special["unk_token"]
    else:  # a class hands the engine its scores as numbers, and the generic one has it read the file
        definition = with_scores_as_read(definition)
    return AutoLoaded(standard(definition), special)


def _settings(saved: Saved) -> dict[str, Any]:
    """Returns the arguments of the class. A file of the old layout, without added tokens, yields to the map's."""
    settings = dict(saved.tokenizer_config)
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    named = {key: token for key, token in settings.items() if _is_own_role(key) and isinstance(token, str)}
    if isinstance(settings.get("extra_special_tokens"), dict):
        named |= settings.pop("extra_special_tokens")
    named = named or dict(settings.get("model_specific_special_tokens") or {})
    if "added_tokens_decoder" not in settings:
        for key, value in saved.special_tokens_map.items():
            if key != "extra_special_tokens":
                settings[key] = {**value, "special": True, "__type": "AddedToken"} if isinstance(value, dict) else value
            elif isinstance(value, dict):
                named |= value
            else:
                more = [{**token, "special": True} if isinstance(token, dict) else token for token in value or []]
                settings[key] = [*(settings.get(key) or []), *more]
    return settings | {"model_specific_special_tokens": named}


def _is_own_role(key: str) -> bool:
    return key.endswith("_token") and key not in ROLES


def _own_roles(settings: Settings) -> dict[str, Any]:
    """Returns the tokens of roles that only some models have, such as "image_token"."""
    named = settings["model_specific_special_tokens"]
    others = {
        key: token
        for key, token in settings.items()
        if _is_own_role(key) and (isinstance(token, str) or (isinstance(token, dict) and "__type" in token))
    }
    return {**{key: token for key, token in others.items() if key not in named}, **named}


def _content(token: str | Step) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_tokens(name: str, definition: Definition, saved: Saved, settings: Settings, roles: Settings) -> list[Step]:
    """Returns the added tokens in the order in which they are added, which decides the ids of the new ones."""
    own = {token["id"]: token for token in definition["added_tokens"]}
    extra = settings.get("extra_special_tokens", settings.get("additional_special_tokens")) or []
    named = {_content(token) for token in roles.values()}
    if "added_tokens_decoder" in settings:
        listed = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    else:
        # At this point transformers has not yet read the tokens that tokenizer_config.json gives with flags.
        read = [settings[r] for r in ROLES if isinstance(settings.get(r), str) or saved.special_tokens_map.get(r)]
        special = set(map(_content, read + (settings.get("extra_special_tokens") or [])))
        listed = {number: added_token(text, special=text in special) for text, number in saved.added_tokens.items()}
        listed |= own
    names_sentinels = "extra_special_tokens" in settings or any("<extra_id_" in _content(token) for token in extra)
    if name == "T5Tokenizer" and not names_sentinels:
        extra = [*extra, *(f"<extra_id_{number}>" for number in range(settings.get("extra_ids", 100)))]

    # The generic class starts from the file's tokens. The others start from none, so a listed one can take an id over.
    tokens = list(own.values()) if name == _GENERIC else []
    if name != _GENERIC:
        contents = {token["content"] for token in listed.values()}
        listed = {number: token for number, token in own.items() if token["content"] not in contents} | listed
    for _, token in sorted(listed.items()):
        tokens.append({**token, "special": True} if token["content"] in named else token)
    present = {token["content"] for token in tokens}
    for role, token in (*roles.items(), *(("", token) for token in extra)):
        if _content(token) in present:
            continue
        if isinstance(token, str):
            token = {"content": token, "special": True, "lstrip": (name, role) == ("MPNetTokenizer", "mask_token")}
        tokens.append({**token, "special": True} if token["content"] in named else token)
    if name == "Qwen2Tokenizer":  # it adds them all once more, with the default flags
        tokens += [added_token(_content(token), special=True) for token in (*roles.values(), *extra)]
    return tokens


def _with_steps(definition: Definition, kind: _Class, settings: Settings) -> Definition:
    """Builds the normalizers and pre-tokenizers as the class does. What no setting decides stays as the file has it."""
    normalizers, splitters = steps_of(definition, "normalizer"), steps_of(definition, "pre_tokenizer")
    built_normalizers, built_splitters = kind.steps({**_stated_by(normalizers + splitters), **settings})

    def counterpart(step: Step, built: list[Step]) -> Step | None:
        same = (b for b in built if b["type"] == step["type"] and b.get("pattern") == step.get("pattern"))
        return next(same, None)

    if all(counterpart(step, built_splitters) or kind.replaces(step) for step in splitters):
        missing = [step for step in built_normalizers if not counterpart(step, normalizers)]
        normalizers = [step for step in normalizers if not kind.replaces(step)] + missing
        splitters = built_splitters
    elif isinstance(prefix := settings.get("add_prefix_space"), bool):  # the file splits by a rule of its own
        splitters = [{**s, "add_prefix_space": prefix} if s["type"] == "ByteLevel" else s for s in splitters]
    normalizers = [counterpart(step, built_normalizers) or step for step in normalizers]
    steps = {"normalizer": normalizers, "pre_tokenizer": splitters}
    return {**definition, **{part: joined(members, part) for part, members in steps.items()}}


def _stated_by(steps: list[Step]) -> dict[str, Any]:
    """Returns the settings that would build these steps of tokenizer.json."""
    stated: dict[str, Any] = {}
    for step in steps:
        if step["type"] == "BertNormalizer":
            stated["do_lower_case"], stated["strip_accents"] = step["lowercase"], step.get("strip_accents")
            stated["tokenize_chinese_chars"] = step["handle_chinese_chars"]
        elif step["type"] == "ByteLevel" and "add_prefix_space" in step:
            stated["add_prefix_space"] = step["add_prefix_space"]
        elif step["type"] == "Metaspace":
            stated["add_prefix_space"] = step["prepend_scheme"] != "never"
    return stated


def _with_template(definition: Definition, kind: _Class, special: Mapping[str, str]) -> Definition:
    """Puts the class's special tokens around the texts, unless tokenizer.json puts others in other places."""
    if not kind.single or (stated := templates(definition)) is None:
        return definition
    ids = ids_by_token(definition)

    def part(word: str) -> tuple[str | int, int]:
        member, _, type_id = word.partition(":")
        if member not in ("A", "B") and f"{member}_token" not in special:
            raise NeedsTransformers(f"its class needs a {member}_token, and its files take that away")
        return member if member in ("A", "B") else ids[special[f"{member}_token"]], int(type_id or 0)

    def places(template: Template) -> list[bool]:
        return [isinstance(member, int) for member, _ in template]

    single, pair = (list(map(part, template.split())) for template in (kind.single, kind.pair))
    if places(stated[0]) not in (places(PLAIN[0]), places(single)):
        return definition
    return {**definition, "post_processor": post_processor(single, pair, definition["added_tokens"])}
