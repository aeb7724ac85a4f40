"""Each template here is a small one of our own, with one trait of a real family."""

import datetime
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from chats import ChatTokenizer, assistant, call, chats, result, tool, user

import feedline as fl
from feedline.errors import RowError

TURNS = ["Be brief.", "Say yes", "yes", "Größe 🙂?", "<think>hm</think>Large", "Bye", "Bye"]
ROLES = ["system", *["user", "assistant"] * 3]
MESSAGES = [{"role": role, "content": text} for role, text in zip(ROLES, TURNS, strict=True)]
TWO_TURNS = [user("Coal?"), assistant("Black."), user("Snow?"), assistant("White.")]
TOOLS = [tool("tide", "port", "string"), tool("roll", "sides", "integer")]

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
LOOP = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
PLAIN = LOOP + PROMPT
MARKED = """\
{% for m in messages %}
<|start|>{{ m.role }}
  {% if m.role == 'assistant' %}
    {% generation %}
{{ m.content }}<|end|>
    {%- endgeneration %}
  {% else %}
{{ m.content }}<|end|>
  {% endif %}
{% endfor %}"""
CALLS = "{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
WITH_TOOLS = "{% for t in tools or [] %}{{ t | tojson }};{% endfor %}" + PLAIN.replace("<|end|>", CALLS + "<|end|>")

# These change what came before when a turn is added.
FORGETS_THOUGHTS = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
ENDS_THE_TEXT = PLAIN.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
MOVES_THE_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}<|start|>{% if loop.last %}{{ messages[0].content }} "
    "{% endif %}{{ m.content }}<|start|>{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
ALWAYS_PROMPTS = LOOP + "<|start|>assistant{{ '\\n' }}"
# Markers change what this one makes, so its responses must be found without them.
COUNTS_CHARACTERS = "{{ messages[1].content | length }}" + PLAIN


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return ChatTokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def row(tokenizer):
    def row(template, messages, columns=(), **options):
        ds = chats(messages, **{name: [value] for name, value in dict(columns).items()})
        return ds.tokenize(tokenizer, chat=template, **options)[0]

    return row


# Labels


@pytest.mark.parametrize(
    ("template", "second", "last"),
    [
        (PLAIN, TURNS[4], ""),
        (MARKED, TURNS[4], ""),
        (LOOP, TURNS[4], ""),
        (ALWAYS_PROMPTS, TURNS[4], ""),
        (COUNTS_CHARACTERS, TURNS[4], ""),
        (FORGETS_THOUGHTS, "Large", ""),
        (ENDS_THE_TEXT, TURNS[4], "<|endoftext|>"),
        (MOVES_THE_SYSTEM, TURNS[4], ""),
    ],
)
def test_labels_are_the_responses_and_their_end_tokens(tokenizer, template, second, last):
    ds = chats(MESSAGES, MESSAGES[:3], MESSAGES[:4]).tokenize(tokenizer, "messages", chat=template)
    row, short, unanswered = pickle.loads(pickle.dumps(ds))
    assert tokenizer.responses(row) == ["yes<|end|>", f"{second}<|end|>", f"Bye<|end|>{last}"]
    assert (tokenizer.responses(short), tokenizer.responses(unanswered)) == ([f"yes<|end|>{last}"], ["yes<|end|>"])


def test_a_last_turn_that_ends_differently_and_has_channels(tokenizer, row):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
        "{% if m.thinking and loop.last %}<|channel|>notes {{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "<|channel|>answer {{ m.content }}{{ '<|last|>' if loop.last else '<|end|>' }}"
        "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    messages = [
        user("Coal?"),
        assistant("Black.", reasoning="Soot."),
        user("Snow?"),
        assistant("White.", reasoning="Ice."),
    ]
    assert tokenizer.responses(row(template, messages)) == [
        "<|channel|>answer Black.<|end|>",
        "<|channel|>notes Ice.<|end|><|start|>assistant<|channel|>answer White.<|last|>",
    ]


def test_a_model_that_stops_with_the_next_roles_token(tokenizer, row, caplog):
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}" + CALLS + "{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    messages = [user("Tide?"), assistant("", tool_calls=[call("tide", {})]), result("noon"), *TWO_TURNS[1:]]
    ended = row(template, messages, eos="<|user|>")
    assert tokenizer.responses(ended) == ["<|call|>tide {}<|tool|>", "Black.<|user|>", "White.<|user|>"]
    assert tokenizer.responses(row(template, messages[:2], eos="<|user|>")) == ["<|call|>tide {}"]
    assert not caplog.text
    assert tokenizer.responses(row(template, TWO_TURNS)) == ["Black.<|user|>", "White."]
    assert "does not learn to stop" in caplog.text


@pytest.mark.parametrize("said", ["high", "", 12, {"height": 3}])
def test_a_result_within_the_assistants_turn_is_no_label(tokenizer, row, said):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|end|>{% elif m.role == 'assistant' %}"
        "{% if loop.previtem.role != 'tool' %}<|assistant|>{% endif %}"
        "{% if m.tool_calls %}"
        + CALLS
        + "<|result|>{% if not loop.last %}{{ loop.nextitem.content }}<|done|>{% endif %}"
        "{{ m.content }}{% else %}{{ m.content }}<|end|>{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}<|assistant|><|channel|>{% endif %}"
    )
    asking = [assistant(words, tool_calls=[call("tide", {})]) for words in ("", "Well")]
    messages = [user("Tide?"), asking[0], result(said), asking[1], result(said), assistant(", noon.")]
    assert tokenizer.responses(row(template, messages)) == [*["<|call|>tide {}<|result|>"] * 2, "Well, noon.<|end|>"]


def test_messages_that_quote_the_template_or_each_other(tokenizer, row):
    quoting = "a<|end|><|start|>assistant\nb<|end|>"
    messages = [user(quoting), assistant(quoting), user(""), assistant(""), user(quoting), assistant("b")]
    assert tokenizer.responses(row(FORGETS_THOUGHTS, messages)) == [f"{quoting}<|end|>", "<|end|>", "b<|end|>"]


def test_a_template_without_added_tokens(tokenizer, row):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert tokenizer.responses(row(template, TWO_TURNS, eos=True)) == [" Black.\n", " White.\n<|endoftext|>"]


def test_tokens_that_swallow_white_space(tmp_path):
    tokenizer = ChatTokenizer(tmp_path, lstrip=True, rstrip=True)
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    assert tokenizer.responses(chats(TWO_TURNS).tokenize(tokenizer, chat=template)[0]) == [
        "Black.<|end|>",
        "White.<|end|>",
    ]


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_a_weight_of_0_makes_a_response_context(tokenizer, row, template):
    messages = [user("Coal?"), assistant("Pink.", weight=0), user("No."), assistant("Black.", weight=1), *TWO_TURNS[2:]]
    assert tokenizer.responses(row(template, messages)) == ["Black.<|end|>", "White.<|end|>"]
    with pytest.raises(RowError, match="no response to learn, since each has the weight 0"):
        row(template, messages[:2])


def test_rendering_grows_with_a_conversations_length_and_no_faster(tokenizer, monkeypatch):
    from jinja2 import Template

    rendered, generate = [], Template.generate
    monkeypatch.setattr(Template, "generate", lambda *args, **kw: rendered.append(args[1]) or generate(*args, **kw))
    step = [assistant("", tool_calls=[call("tide", {"port": "Hull"})]), result("noon")]
    row = chats([user("Tide?"), *step * 300]).tokenize(tokenizer, chat=WITH_TOOLS)[0]
    assert tokenizer.responses(row) == ['<|call|>tide {"port": "Hull"}<|end|>'] * 300
    assert sum(len(variables["messages"]) for variables in rendered) < 6 * 601


# Truncation and the end token


def test_eos_is_not_doubled(tokenizer, row):
    chatml = PLAIN.replace("<|end|>", "<|endoftext|>{{ '\\n' }}")
    for template in (ENDS_THE_TEXT, chatml):
        assert (
            row(template, TWO_TURNS, eos=True)["input_ids"].tolist() == row(template, TWO_TURNS)["input_ids"].tolist()
        )
    assert tokenizer.responses(row(PLAIN, TWO_TURNS[:2], eos=True)) == ["Black.<|end|><|endoftext|>"]
    assert tokenizer.responses(row(PLAIN, TWO_TURNS[:3], eos=True)) == ["Black.<|end|>"]


def test_truncation(tokenizer, row, tmp_path):
    messages = [user("Count."), assistant("one two three four five")]
    assert tokenizer.responses(row(PLAIN, messages, max_length=12, truncate=True)) == ["one two"]
    cut = row(PLAIN, messages, max_length=12, truncate=True, eos=True)
    assert (tokenizer.text(cut["input_ids"][-2:]), tokenizer.responses(cut)) == ("one<|endoftext|>", ["one"])
    with pytest.raises(RowError, match="no response to learn within max_length=10, of its 16 tokens"):
        row(PLAIN, messages, max_length=10, truncate=True)
    with pytest.raises(fl.ConfigError, match="16 tokens, more than max_length=12"):
        row(PLAIN, messages, max_length=12)
    (from_left := ChatTokenizer(tmp_path)).configure(truncation_side="left")
    kept = chats(messages).tokenize(from_left, chat=PLAIN, max_length=4, truncate=True, eos=True)[0]
    assert tokenizer.responses(kept) == [" four five<|end|><|endoftext|>"]


# Text


ROWS = [
    {"messages": [user("Tide?"), assistant("", tool_calls=[call("tide", {"port": "Hull"})])], "tools": TOOLS[:1]},
    {"messages": [user("Roll."), assistant("", tool_calls=[call("roll", {"sides": 6})])], "tools": TOOLS[1:]},
]


def text_of(row):
    (function,) = (each["function"] for each in row["messages"][1]["tool_calls"])
    response = f"<|call|>{function['name']} {json.dumps(function['arguments'])}"
    question = row["messages"][0]["content"]
    return f"{json.dumps(row['tools'][0])};<|start|>user\n{question}<|end|><|start|>assistant\n{response}<|end|>"


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fl.open(path)


def stored_as(form, rows, folder):
    # from_pylist would sort the keys in older versions of pyarrow.
    table = pyarrow.json.read_json(pa.BufferReader("\n".join(map(json.dumps, rows)).encode()))
    if form == "jsonl":
        return json_lines(folder / "chats.jsonl", rows)
    if form == "arrow":
        with pa.ipc.new_file(folder / "chats.arrow", table.schema) as writer:
            writer.write_table(table)
        return fl.open(folder / "chats.arrow")
    if form == "table":
        return fl.from_arrays(dict(zip(table.column_names, table.columns, strict=True)))
    if form == "pandas":
        pytest.importorskip("pandas")
        return fl.from_arrays(dict(table.to_pandas(integer_object_nulls=True)))
    if form == "datasets":
        return fl.from_source(pytest.importorskip("datasets").Dataset(table))
    pq.write_table(table, folder / "chats.parquet")
    if form == "converted":
        fl.write(fl.open(folder / "chats.parquet"), folder / "mds", workers=0)
        return fl.open(folder / "mds")
    return fl.open(folder / "chats.parquet").map(dict) if form == "mapped" else fl.open(folder / "chats.parquet")


@pytest.mark.parametrize("form", ["jsonl", "parquet", "mapped", "arrow", "table", "pandas", "datasets", "converted"])
def test_arrows_filler_nulls_are_left_out(tokenizer, tmp_path, form):
    ds = stored_as(form, ROWS, tmp_path).tokenize(tokenizer, chat=WITH_TOOLS)
    assert [tokenizer.text(row["input_ids"]) for row in ds] == list(map(text_of, ROWS))


def test_real_nulls_stay(tokenizer, tmp_path):
    with_null = json.loads(json.dumps(ROWS[0]).replace('"Hull"', '"Hull", "sides": null'))
    as_strings = {name: json.dumps(value) for name, value in with_null.items()}
    (strings := tmp_path / "strings").mkdir()
    sources = [stored_as("parquet", ROWS, tmp_path), stored_as("jsonl", [with_null], tmp_path)]
    ds = fl.concat([*sources, stored_as("parquet", [as_strings], strings)]).tokenize(tokenizer, chat=WITH_TOOLS)
    assert [tokenizer.text(row["input_ids"]) for row in ds] == list(map(text_of, [*ROWS, with_null, with_null]))


def test_real_nulls_stay_in_the_json_feature_of_datasets(tokenizer, tmp_path):
    datasets = pytest.importorskip("datasets", minversion="4.7", reason="it has no Json feature")
    with_null = json.loads(json.dumps(ROWS[0]).replace('"Hull"', "null"))
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in with_null})
    ds = fl.open(datasets.Dataset.from_list([with_null], features)).tokenize(tokenizer, chat=WITH_TOOLS)
    assert tokenizer.text(ds[0]["input_ids"]) == text_of(with_null)


@pytest.mark.parametrize("tools", [json.dumps(TOOLS[:1]), [json.dumps(TOOLS[0])], np.array(TOOLS[:1])])
@pytest.mark.parametrize("arguments", [{"port": "Hull"}, '{"port":"Hull"}'])
def test_tools_and_arguments_as_strings_or_arrays(tokenizer, row, tools, arguments):
    messages = [user("Tide?"), assistant(None, tool_calls=[call("tide", arguments)])]
    assert tokenizer.text(row(WITH_TOOLS, messages, {"tools": tools})["input_ids"]) == text_of(ROWS[0])


def test_arguments_in_an_arrow_map(tokenizer, tmp_path):
    function = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.string())})
    message = pa.struct(
        {"role": pa.string(), "content": pa.string(), "tool_calls": pa.list_(pa.struct({"function": function}))}
    )
    pq.write_table(pa.table({"messages": pa.array([ROWS[0]["messages"]], pa.list_(message))}), tmp_path / "a.parquet")
    (row,) = fl.open(tmp_path / "a.parquet").tokenize(tokenizer, chat=WITH_TOOLS)
    assert tokenizer.responses(row) == ['<|call|>tide {"port": "Hull"}<|end|>']


@pytest.mark.parametrize("printed", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_wants_arguments_as_strings_gets_them(tokenizer, row, printed):
    template = WITH_TOOLS.replace("c.function.arguments | tojson", printed)
    messages = [user("Tide?"), assistant("", tool_calls=[call("tide", '{"port":"Hull"}')])]
    assert tokenizer.responses(row(template, messages)) == ['<|call|>tide {"port":"Hull"}<|end|>']


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_a_template_that_drops_tool_calls_is_an_error(row, template):
    with pytest.raises(RowError, match="row 0 .* drops the tool calls of its message 1"):
        row(template, [user("Tide?"), assistant("I ask tide.", tool_calls=[call("tide", {})])])


def test_named_templates(tmp_path):
    tokenizer = ChatTokenizer(tmp_path)
    named = {"default": "D" + PLAIN, "tool_use": "T" + PLAIN, "rag": "R" + PLAIN}

    def first_letters(names, chat=True):
        tokenizer.configure(chat_template=[{"name": name, "template": named[name]} for name in names])
        ds = chats(TWO_TURNS, TWO_TURNS, TWO_TURNS, tools=[TOOLS, [], None]).tokenize(tokenizer, chat=chat)
        return "".join(tokenizer.text(row["input_ids"][:1]) for row in ds)

    assert (first_letters(named), first_letters(named, "rag"), first_letters(["default", "rag"])) == (
        "TTD",
        "RRR",
        "DDD",
    )
    with pytest.raises(RowError, match="row 2 .* no default template"):
        first_letters(["tool_use"])
    with pytest.raises(fl.ConfigError, match="chat templates are 'rag'"):
        first_letters(["rag"])


@pytest.mark.parametrize("stored", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_reasoning_under_each_name(tokenizer, row, stored, read):
    template = PLAIN.replace("{{ m.content }}", f"{{{{ m.{read} }}}}{{{{ m.content }}}}")
    assert tokenizer.responses(
        row(template, [user("Hi"), assistant("Yes.", **{"reasoning_content": "", stored: "Hm. "})])
    ) == ["Hm. Yes.<|end|>"]


def test_template_arguments(tokenizer, tmp_path):
    template = "{{ tone | default('flat') }} {{ size }}" + PLAIN
    rows = [{"messages": TWO_TURNS, "chat_template_kwargs": each} for each in (None, {"tone": "warm"}, {"size": 2})]
    for form in ("jsonl", "parquet"):
        ds = stored_as(form, rows, tmp_path).tokenize(tokenizer, chat=template, chat_template_kwargs={"size": 1})
        assert [tokenizer.text(row["input_ids"]).partition("<")[0] for row in ds] == ["flat 1", "warm 1", "flat 2"]
    other = fl.open(tmp_path / "chats.parquet").tokenize(tokenizer, chat=template, chat_template_kwargs={"size": 3})
    with pytest.raises(fl.StateError, match="chat_template_kwargs"):
        fl.Loader(other.pad(), 1).load_state_dict(fl.Loader(ds.pad(), 1).state_dict())
    with pytest.raises(fl.ConfigError, match="cannot set 'add_generation_prompt'"):
        chats(TWO_TURNS).tokenize(tokenizer, chat=PLAIN, chat_template_kwargs={"add_generation_prompt": True})


def test_sharegpt_is_read_as_it_is(tokenizer, tmp_path):
    said = {"human": "Tide?", "function_call": '{"name": "tide", "arguments": {}}', "observation": "12", "gpt": "Noon."}
    stored = {"conversations": [{"from": who, "value": text} for who, text in said.items()], "system": "Be brief."}
    (row,) = json_lines(tmp_path / "chats.jsonl", [stored]).tokenize(tokenizer, chat=WITH_TOOLS)
    assert tokenizer.text(row["input_ids"]).startswith("<|start|>system\nBe brief.<|end|><|start|>user\nTide?<|end|>")
    assert tokenizer.responses(row) == ["<|call|>tide {}<|end|>", "Noon.<|end|>"]


@pytest.mark.parametrize("options", [{}, {"online": True, "rows": 4, "lanes": 1}])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_tools_that_only_a_later_file_has_are_rendered(tokenizer, tmp_path, options, is_mapped):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": TWO_TURNS}))
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": TWO_TURNS, "tools": TOOLS}))
    ds = fl.open(tmp_path).map(dict) if is_mapped else fl.open(tmp_path)
    packs = ds.tokenize(tokenizer, chat=WITH_TOOLS).pack(1024, **options)
    assert any("sides" in tokenizer.text(row["input_ids"]) for row in packs)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (None, "null"),
        ("Hi", "a str"),
        ([], "empty"),
        ([{"speaker": "me"}], "a 'role'"),
        ([{"from": "narrator", "value": "Once"}], "from 'narrator'"),
        ([{"role": "user"}], "no 'content'"),
        (MESSAGES, r"refuses it \(too long"),
        ([user("Hi"), {"role": "gpt", "content": "Hello"}], "no response to learn, since its roles are 'user', 'gpt'"),
        ([*TWO_TURNS[:-1], {"role": "gpt", "content": "Bye"}], "the role 'gpt', not 'assistant'"),
        ([*TWO_TURNS[:-1], {"role": "model", "content": "Bye"}], "the role 'model', not 'assistant'"),
        ([*TWO_TURNS[:-1], {"role": "Assistant", "content": "Bye"}], "the role 'Assistant', not 'assistant'"),
        ([user("Hi"), assistant("Hello", weight=0.5)], "weight 0.5"),
        ([user("Hi"), assistant("", tool_calls=[call("tide", "{port")])], "arguments are a string that is not JSON"),
        ([user("Hi"), assistant("", tool_calls=[call("tide", {"on": datetime.date.min})])], "would print a date"),
        ([user("Hi"), assistant("", tool_calls=["7"])], "tool_calls must be a list of dicts"),
    ],
)
def test_bad_conversations_are_named_and_can_be_masked(tokenizer, messages, reason):
    template = "{% if messages | length > 4 %}{{ raise_exception('too long') }}{% endif %}" + WITH_TOOLS
    ds = chats(TWO_TURNS, messages).tokenize(tokenizer, chat=template)
    with pytest.raises(RowError, match=f"'messages' of row 1 of arrays: .*{reason}"):
        ds[1]
    assert next(iter(fl.EvalLoader(ds.pad(), 2, on_error="mask")))["_valid"].tolist() == [True, False]


def test_bad_templates_are_named(tokenizer, row):
    with pytest.raises(fl.ConfigError, match="not valid Jinja"):
        row("{% for %}", TWO_TURNS)
    with pytest.raises(fl.ConfigError, match="has no chat template"):
        row(True, TWO_TURNS)


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_a_response_that_the_template_drops_or_prints_as_python_is_an_error(row, template):
    messages = [user("Coal?"), assistant([{"type": "text", "text": "Black."}])]
    with pytest.raises(RowError, match="drops the content of its message 1"):
        row(template.replace("m.content", "m.content if m.content is string"), messages)
    with pytest.raises(RowError, match="list of parts as Python does"):
        row(template, messages)
    with pytest.raises(RowError, match="drops the tool calls of its message 1"):
        row(template, [user("Tide?"), assistant(None, function_call={"name": "tide", "arguments": "{}"})])


def test_an_empty_list_of_calls_does_not_hide_an_answer(tokenizer, row):
    template = PLAIN.replace("{{ m.content }}", "{{ '<|call|>' if 'tool_calls' in m else m.content }}")
    assert tokenizer.responses(row(template, [user("Coal?"), assistant("Black.", tool_calls=[])])) == ["Black.<|end|>"]


def test_a_result_that_quotes_the_arguments_as_python_does(tokenizer, row):
    messages = [
        user("Tide?"),
        assistant("", tool_calls=[call("tide", '{"port": "Hull"}')]),
        result("{'port': 'Hull'}?"),
    ]
    assert tokenizer.responses(row(WITH_TOOLS, messages)) == ['<|call|>tide {"port": "Hull"}<|end|>']


def test_headers_with_a_speakers_name_and_calls_shown_by_id(tokenizer, row):
    template = (
        "{% for m in messages %}<|start|>{{ m.name or m.role }}<|channel|>{{ m.reasoning_content if loop.last }}"
        "{{ m.content }}{% for c in m.tool_calls %}<|call|>{{ c.id }} {{ c.function.arguments | tojson }}{% endfor %}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|channel|>{% endif %}"
    )
    asking = assistant("", tool_calls=[call("tide", {}, "tide:0")], reasoning="Look it up.")
    messages = [user("Tide?"), asking, result("noon"), assistant("Noon.", name="Bob")]
    assert tokenizer.responses(row(template, messages)) == ["<|call|>tide:0 {}<|end|>", "Noon.<|end|>"]


def test_an_opening_token_beyond_a_prompt_that_is_always_there(tokenizer, row):
    template = ALWAYS_PROMPTS.replace("{{ m.content }}", "{{ '<|channel|>' if m.role == 'assistant' }}{{ m.content }}")
    assert tokenizer.responses(row(template, TWO_TURNS)) == ["<|channel|>Black.<|end|>", "<|channel|>White.<|end|>"]


# Packing, padding and mixing


def test_a_saved_template_is_used_and_its_labels_survive_packing(tmp_path):
    (tokenizer := ChatTokenizer(tmp_path)).configure(chat_template=PLAIN)
    ds = chats(MESSAGES[:3], MESSAGES[:4], id=[0, 1]).tokenize(tmp_path, "messages", eos=True)
    assert ds.columns == ["id", "input_ids", "labels"]
    (pack,) = ds.pack(64)
    assert sorted(tokenizer.responses(pack)) == ["yes<|end|>", "yes<|end|><|endoftext|>"]


def test_later_truncation_must_leave_a_response(tokenizer):
    ds = chats([user("Hi"), assistant("word " * 30)], [user("word " * 30), assistant("Yes.")]).tokenize(
        tokenizer, chat=PLAIN
    )
    for cut, valid in ((20, [True, False]), (1, [True, True])):
        (batch,) = fl.EvalLoader(ds.pad(cut, truncate=True), 2, on_error="mask")
        assert batch["_valid"].tolist() == valid
    with pytest.raises(RowError, match="row 1 of arrays has no response to learn within its first 20 tokens"):
        ds.pack(20, overlong="truncate")
    assert len(ds.select([0]).pack(20, overlong="truncate")) == 1


def test_the_advice_for_mixing_chats_with_plain_text_keeps_the_labels(tokenizer):
    sources = {
        "chat": chats(TWO_TURNS[:2]).tokenize(tokenizer, chat=PLAIN).pack(16),
        "text": fl.from_arrays({"text": ["one two three"]}).tokenize(tokenizer).pack(16),
    }
    with pytest.raises(fl.ConfigError, match="CausalLM") as refusal:
        fl.mix(sources)
    assert "columns=" not in str(refusal.value)
    mixed = fl.mix({name: ds.map_batches(fl.transforms.CausalLM()) for name, ds in sources.items()})
    assert sorted(map(tokenizer.responses, mixed)) == [[" two three"], ["Black.<|end|>"]]
