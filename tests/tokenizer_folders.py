"""Small tokenizers laid out as the common model families lay theirs out, and texts that tell tokenizers apart."""

import json
import math
import random
import string
import struct
from itertools import accumulate

WORDS = ["the", "hello", "Hello", "world", "don", "12", "123", "000", "...", "---", "aaa", "  ", " 1", "'LL"]
_BITS = [
    *WORDS,
    *(" ", " ", "   ", "\n", "\n\n", "\t", "\r\n", "\xa0", "\u3000", "\u200b", "\0", "▁", "don't", "WORLD", "-" * 10),
    *("a" * 7, "é", "e\u0301", "ß", "ﬁ", "½", "1234567", "東京", "🙂", "हिन्दी", "##", "$"),
    *("<s>", "</s>", "<unk>", "<pad>", "<mask>", "[SEP]", "[MASK]", "<|endoftext|>", "<|im_end|>", "<|padding|>"),
    *("<|tool|>", "<gap>", "<image>", "<extra_id_1>", "<bos>", "<eos>"),
]


def awkward_texts(count=200):
    draw = random.Random(0).random  # the one method whose results Python keeps from version to version
    made = ("".join(_BITS[int(draw() * len(_BITS))] for _ in range(2 + row % 7)) for row in range(count))
    return ["", *_BITS, *made]


def token(content, special=True, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"content": content, **usual, **flags}


def _bpe(alphabet, space, first=(), **options):
    merges = {}
    for word in (spelled.replace(" ", space) for each in WORDS for spelled in (f" {each}", each)):
        merges |= {start + letter: (start, letter) for start, letter in zip(accumulate(word), word[1:], strict=False)}
    vocab = {text: number for number, text in enumerate(dict.fromkeys([*first, *alphabet, *merges]))}
    return {"type": "BPE", "vocab": vocab, "merges": [" ".join(pair) for pair in merges.values()], **options}


_PRINTABLE = string.digits + string.ascii_letters + string.punctuation
BYTE_BPE = _bpe(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), "Ġ")
PIECE_BPE = _bpe(
    "▁" + _PRINTABLE,
    "▁",
    ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
    unk_token="<unk>",
    byte_fallback=True,
    fuse_unk=True,
)


def _word_piece(*first):
    pieces = [*first, *_PRINTABLE, *(f"##{letter}" for letter in _PRINTABLE), "the", "hello", "Hello", "é", "東"]
    vocab = {text: number for number, text in enumerate(pieces)}
    return {"vocab": vocab, "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}


def _unigram(*first):
    """Its scores are float32, as SentencePiece's, and their last bits decide some splits. The letter "h" is unknown."""
    letters = "▁" + _PRINTABLE.replace("h", "")
    pieces = dict.fromkeys([*letters, "ello", "he", *(f"▁{word}" for word in WORDS), *WORDS, "--", "aa", "00", ".."])
    scores = (
        struct.unpack("f", struct.pack("f", -3 - 9 * math.sin(32 * number) ** 2))[0] for number in range(len(pieces))
    )
    vocab = [*([text, 0.0] for text in first), *map(list, zip(pieces, scores, strict=True))]
    return {"type": "Unigram", "vocab": vocab, "unk_id": first.index("<unk>")}


def definition(model, added, normalizer=None, pre_tokenizer=None, single=None, pair=None, **others):
    """The contents of a tokenizer.json. A template is written as "[CLS] A [SEP] B:1 [SEP]:1"."""
    ids = model["vocab"] if isinstance(model["vocab"], dict) else {t: n for n, (t, _) in enumerate(model["vocab"])}
    ids, added = dict(ids), [token(each) if isinstance(each, str) else each for each in added]
    added = [{"id": ids.setdefault(each["content"], len(ids)), **each} for each in added]

    def parts(template):
        words = (word.partition(":") for word in template.split())
        return [{"SpecialToken" if w[1:] else "Sequence": {"id": w, "type_id": int(t or 0)}} for w, _, t in words]

    if single:
        used = {word: {"id": word, "ids": [ids[word]], "tokens": [word]} for word in single.split() if word != "A"}
        template = {"type": "TemplateProcessing", "single": parts(single), "pair": parts(pair), "special_tokens": used}
        others["post_processor"] = template
    steps = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return {"version": "1.0", "added_tokens": added, **steps, **others, "model": model}


def byte_level(**options):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, **options}


def normalizers(*steps):
    return {"type": "Sequence", "normalizers": list(steps)}


def splitters(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _by_regex(digits):
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    pattern = words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return splitters(step, byte_level(use_regex=False))


def files(tokenizer, model_type=None, tokenizer_class=None, more=None, **settings):
    """The contents of a folder by file name. The settings go to tokenizer_config.json."""
    settings |= {"tokenizer_class": tokenizer_class} if tokenizer_class else {}
    contents = {"tokenizer_config.json": settings, "config.json": model_type and {"model_type": model_type}}
    return {"tokenizer.json": tokenizer, **{name: each for name, each in contents.items() if each}, **(more or {})}


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def listing(tokenizer, *more):
    """An added_tokens_decoder with the tokens of a definition, and with more after them."""
    own = {each["id"]: {k: v for k, v in each.items() if k != "id"} for each in tokenizer["added_tokens"]}
    return own | dict(enumerate(more, max(len(tokenizer["model"]["vocab"]), max(own) + 1)))


END, NFC = "<|endoftext|>", {"type": "NFC"}
_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
_BERT_TOKENS = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
_ROBERTA_TOKENS = "<s>", "<pad>", "</s>", "<unk>"
_CASED = {
    "type": "BertNormalizer",
    "clean_text": True,
    "handle_chinese_chars": True,
    "strip_accents": None,
    "lowercase": False,
}
_BERT_SPLIT = {"type": "BertPreTokenizer"}
_LLAMA_TOKENS = ["<unk>", "<s>", "</s>"]
_WITH_BOS = {"single": "<s> A", "pair": "<s> A <s>:1 B:1"}
_PADDING = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
_TRUNCATION = {"direction": "Left", "max_length": 3, "strategy": "LongestFirst", "stride": 0}

GPT2 = definition(BYTE_BPE, [token(END, normalized=True)], None, byte_level(), post_processor=byte_level())
NEOX = definition(BYTE_BPE, [END, "<|padding|>", token("   ", False)], NFC, byte_level(), post_processor=byte_level())
QWEN = definition(BYTE_BPE, [END, token("<|im_end|>", rstrip=True), token("<|tool|>", False)], NFC, _by_regex(r"\p{N}"))
LLAMA3 = definition({**BYTE_BPE, "ignore_merges": True}, ["<s>", "</s>"], None, _by_regex(r"\p{N}{1,3}"), **_WITH_BOS)
LLAMA2 = definition(PIECE_BPE, _LLAMA_TOKENS, normalizers({"type": "Prepend", "prepend": "▁"}, _MARK), **_WITH_BOS)
MISTRAL = definition(PIECE_BPE, _LLAMA_TOKENS, None, FIRST, **_WITH_BOS)
GEMMA = definition(PIECE_BPE, ["<unk>", "<pad>", "<eos>", "<bos>"], _MARK, None, "<bos> A", "<bos> A <bos>:1 B:1")
BERT = definition(
    _word_piece(*_BERT_TOKENS), _BERT_TOKENS, _CASED, _BERT_SPLIT, "[CLS] A [SEP]", "[CLS] A [SEP] B:1 [SEP]:1"
)
MODERNBERT = definition(
    BYTE_BPE,
    [*_BERT_TOKENS[:4], token("[MASK]", lstrip=True)],
    NFC,
    byte_level(),
    "[CLS] A [SEP]",
    "[CLS] A [SEP] B [SEP]",
)
ROBERTA = definition(
    BYTE_BPE, [*_ROBERTA_TOKENS, token("<mask>", lstrip=True)], None, byte_level(), "<s> A </s>", "<s> A </s> B </s>"
)
MPNET = definition(_word_piece(*_ROBERTA_TOKENS, "[UNK]"), _ROBERTA_TOKENS, _CASED, _BERT_SPLIT)
T5 = definition(
    _unigram("<pad>", "</s>", "<unk>"),
    ["<pad>", "</s>", "<unk>"],
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    _METASPACE,
    "A </s>",
    "A </s> B </s>",
)
XLM_ROBERTA = definition(
    _unigram(*_ROBERTA_TOKENS, "<mask>"),
    [*_ROBERTA_TOKENS, "<mask>"],
    None,
    splitters({"type": "WhitespaceSplit"}, _METASPACE),
    "<s> A </s>",
    "<s> A </s> </s> B </s>",
)

_OLD_TOKEN = {"content": "<gap>", "lstrip": True, "rstrip": False, "normalized": False, "single_word": False}
_FAST = "PreTrainedTokenizerFast"

FAMILIES = {
    "gpt2": files(GPT2, "gpt2"),
    "gpt2, listed tokens": files(
        GPT2,
        "gpt2",
        "GPT2Tokenizer",
        added_tokens_decoder=listing(GPT2, token("<|tool|>", False), token("<gap>", rstrip=True)),
        pad_token="<gap>",
    ),
    "gpt2, old files": files(
        GPT2,
        "gpt2",
        more={
            "added_tokens.json": {"<|tool|>": 901, "<image>": 900},
            "special_tokens_map.json": {"pad_token": _OLD_TOKEN, "additional_special_tokens": ["<mask>"]},
        },
        pad_token=END,
        add_prefix_space=True,
        add_bos_token=True,
    ),
    "gpt2, split special tokens": files(GPT2, "gpt2", split_special_tokens=True, truncation_side="left"),
    "gpt-neox": files(NEOX, "gpt_neox", "GPTNeoXTokenizer"),
    "gpt-neox, no pad": files({**NEOX, "normalizer": None}, "gpt_neox", pad_token=None, add_eos_token=True),
    "qwen2": files(QWEN, "qwen2", _FAST, eos_token="<|im_end|>", additional_special_tokens=["<|tool|>"]),
    "qwen3, renamed token": files(
        QWEN,
        "qwen3",
        "Qwen2Tokenizer",
        added_tokens_decoder=listing(QWEN) | {QWEN["added_tokens"][-1]["id"]: token("<image>")},
        extra_special_tokens={"image_token": "<image>"},
    ),
    "qwen3.5": files({**QWEN, "pre_tokenizer": byte_level()}, "qwen3_5", "Qwen2Tokenizer"),
    "llama2": files(LLAMA2, "llama", "LlamaTokenizer", legacy=False, add_bos_token=False, add_eos_token=True),
    "llama2, legacy": files(LLAMA2, "llama", "LlamaTokenizerFast", legacy=True, pad_token="<pad>"),
    "llama2, no prefix": files(LLAMA2, None, "LlamaTokenizer", add_prefix_space=False),
    "llama2, saved padding": files({**LLAMA2, "padding": _PADDING, "truncation": _TRUNCATION}, None, "LlamaTokenizer"),
    "llama3": files(LLAMA3, "llama", _FAST, bos_token="<s>", eos_token="</s>"),
    "deepseek": files(LLAMA3, "llama", "LlamaTokenizerFast", eos_token={"__type": "AddedToken", **_OLD_TOKEN}),
    "mistral": files(MISTRAL, "mistral", "LlamaTokenizer", legacy=True, bos_token="<s>", eos_token="</s>"),
    "phi3": files(
        LLAMA2, "phi3", "LlamaTokenizer", added_tokens_decoder=listing(LLAMA2, token(END, rstrip=True)), eos_token=END
    ),
    "gemma": files(GEMMA, "gemma2", "GemmaTokenizer", boi_token="<image>"),
    "bert, cased": files(BERT, "bert", do_lower_case=False),
    "bert, lowered": files(BERT, "distilbert", do_lower_case=True, strip_accents=False, tokenize_chinese_chars=False),
    "modernbert": files(MODERNBERT, "modernbert", _FAST, pad_token="[PAD]", mask_token="[MASK]"),
    "roberta": files(ROBERTA, "roberta", add_prefix_space=True),
    "mpnet": files(MPNET, "mpnet", do_lower_case=True),
    "t5": files(T5, "t5", extra_ids=3),
    "t5, generic class": files(T5, "t5", _FAST, pad_token="<gap>"),
    "xlm-roberta": files(XLM_ROBERTA, "xlm-roberta"),
    "xlm-roberta, new end token": files(XLM_ROBERTA, "xlm-roberta", eos_token="<eos>", split_special_tokens=True),
    "uncommon model": files(GPT2, "dbrx", "GPT2Tokenizer", bos_token=END, eos_token=END, unk_token=END),
}
