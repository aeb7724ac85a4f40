"""Finding the responses in a rendered conversation: first their characters, and then their tokens.

A response begins where the generation prompt for it ends, and it ends where the text would if it were the last
message. Rendering every prefix of a conversation would show both, but in quadratic time, and many templates rewrite
earlier turns. So the conversation is rendered once more with a marker in each message, which shows where the messages
lie. A few messages around each response are then rendered alone, to see what the template puts after a marker.
"""

import re
from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._lazy import cached_property
from feedline.dataset.chat.templates import (
    BadConversation,
    ChatTemplate,
    Conversation,
    Message,
    Rendered,
    Span,
    is_learnt,
    seems_shown,
    text_of,
    with_functions,
)
from feedline.dataset.tokenizers.tokenizer import Tokenizer
from feedline.formats.columns import Vectors

# A marker is these digits, its message's number, and 0 for the content or n for the name of the n-th tool call.
# Digits pass through every filter and escape unchanged.
_MARKER = "80417359261"
_MARKERS = re.compile(_MARKER + r"([0-9]{7})([0-9]{4})")
_CONTENT = 0

_USUAL_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"
_TESTED_ENDING = re.compile(r"(?:\s|>[^<>]{0,60}<|\w{1,20}/)*")  # white space, tags and /commands, read backwards
_LONGEST_ENDING = 1000
_OPEN_THOUGHT, _CLOSE_THOUGHT = "<think>", "</think>"
_MOST_FORMATS = 256
_GIVE_OTHER_FORM = "Give it the form of content that it expects, with ds.map"


class ResponseFinder:
    """Finds what the model is to write in the texts of one template."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self.template = template
        unusual = [t for t in added_tokens if t.strip() and not re.fullmatch(_USUAL_TAG, t)]
        written = [t for t in unusual if t in template.source or t in template.special_tokens.values()]
        self._tag = re.compile("|".join([*map(re.escape, sorted(written, key=len, reverse=True)), _USUAL_TAG]))
        self._formats: dict[str, _TurnFormat] = {}

    def find(self, rendered: Rendered) -> list[Span]:
        """Returns the spans of characters to learn, in order. Raises BadConversation if it cannot be sure of them."""
        conversation, text, marked = rendered
        responses = [message for message in conversation.messages if message["role"] == "assistant"]
        has_calls = any(message.get("tool_calls") or "function_call" in message for message in responses)
        if any(isinstance(m.get("content"), list) and is_learnt(m) and str(m["content"]) in text for m in responses):
            raise BadConversation(
                f"the chat template prints a response's list of parts as Python does. {_GIVE_OTHER_FORM}"
            )
        trusts_marks = self.template.has_marks and all(map(is_learnt, responses))
        if trusts_marks and not has_calls and _hold_their_content(marked, responses, text):
            return marked
        located = _Located(self.template, conversation, text)
        located.check_all_shown()
        if trusts_marks:
            return marked
        learnt: list[Span] = []
        context: list[Span] = []
        for message, span in _Search(located, self._format_of(conversation)).responses():
            (learnt if is_learnt(message) else context).append(span)
        if not self.template.has_marks:
            return learnt
        # A pair of marks may enclose several responses, of which only some are context.
        mixed = _overlapping(marked, context)
        return sorted({*marked} - {*mixed} | {*_overlapping(learnt, mixed)})

    @cached_property
    def stops_last_response(self) -> bool:
        """This tells whether the text goes on with some tag after a conversation's last response."""
        sample = _sample_like(Conversation([{"role": "user"}], None, {}))
        _, found, ending = (self.template.text(sample.of(sample.messages[:2])) or "").partition(_ANSWER)
        return not found or bool(self._tag.search(ending))

    def _format_of(self, conversation: Conversation) -> "_TurnFormat":
        sample = _sample_like(conversation)
        key = repr((sample.messages, sample.tools is None, sample.variables))
        if (found := self._formats.get(key)) is None:
            if len(self._formats) >= _MOST_FORMATS:
                self._formats = {}
            found = self._formats[key] = _TurnFormat(self.template, sample, self._tag)
        return found


def _hold_their_content(spans: list[Span], responses: list[Message], text: str) -> bool:
    """Tells at a glance whether there is a span for each response, with its content."""
    pairs = zip(spans, responses, strict=False)
    return len(spans) >= len(responses) and all(seems_shown(message, text[a:b]) for (a, b), message in pairs)


def _overlapping(spans: list[Span], others: list[Span]) -> list[Span]:
    """Returns those of `spans` that share a character with one of `others`. Both lists are in order."""
    ends = [end for _, end in others]
    return [(a, b) for a, b in spans if (next_one := bisect(ends, a)) < len(ends) and others[next_one][0] < b]


# What a template puts around every response


_QUESTION, _ANSWER, _FOLLOW_UP = (f"{_MARKER}{number}" for number in range(3))


def _sample_like(conversation: Conversation) -> Conversation:
    """Returns a question, an answer and a follow-up, with a system message and typed parts if the row has those."""
    said = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _FOLLOW_UP)]
    if conversation.messages[0]["role"] == "system":
        said.insert(0, ("system", "Be brief."))
    in_parts = {message["role"] for message in conversation.messages if isinstance(message.get("content"), list)}
    messages = [{"role": r, "content": [{"type": "text", "text": t}] if r in in_parts else t} for r, t in said]
    return _excerpt(conversation, messages)


def _excerpt(conversation: Conversation, messages: list[Message]) -> Conversation:
    """Returns the conversation with other messages and only its first tool, since tools are slow to render."""
    return Conversation(messages, conversation.tools and conversation.tools[:1], conversation.variables)


class _TurnFormat:
    """The text that a template puts before and after a response, as a sample conversation shows it.

    A tag is a piece of that text that works as one token, such as `<|im_end|>`.
    """

    def __init__(self, template: ChatTemplate, sample: Conversation, tag: re.Pattern[str]) -> None:
        self._tag = tag
        self._tag_and_space = re.compile(rf"\s*(?:{tag.pattern})\s*")

        def after(marker: str, left_out: int, prompts: bool = False) -> str:
            messages = sample.messages[: len(sample.messages) - left_out]
            return (template.text(sample.of(messages), prompts) or "").partition(marker)[2]

        self.question = sample.messages[:-2]
        unanswered, prompted = after(_QUESTION, 2), after(_QUESTION, 2, prompts=True)
        before_answer, _, rest = after(_QUESTION, 0).partition(_ANSWER)
        after_answer, after_last = rest.partition(_FOLLOW_UP)[0], after(_ANSWER, 1)

        # The epilogue ends the whole text, whoever spoke last. It is an end token, or a prompt that was not asked for.
        question_end = self.shared(unanswered, before_answer, 0)
        self.epilogue, self._always_prompts = unanswered[question_end:], False
        if not after_answer.startswith(after_last) and question_end == len(unanswered):
            closing = self._tag_and_space.search(unanswered)
            question_end = closing.end() if closing else question_end
            self.epilogue = unanswered[question_end:]
            self._always_prompts = bool(self.epilogue)

        # The header opens every response. A prompt may go on to open the reasoning, which not every turn has.
        has_prompt = prompted != unanswered or self._always_prompts
        header_end = self.shared(prompted, before_answer, 0) if has_prompt else len(before_answer)
        header = re.split("</?think>", before_answer[question_end:header_end])[0]
        self.header = header if header.strip() else ""
        self.prefill = prompted.rpartition(self.header)[2] if self.header and self.header in prompted else ""
        # What follows the role's name in a header also follows any other speaker's name.
        self.after_name = self.header.rpartition("assistant")[2] if "assistant" in self.header else ""

        self.last_closing = after_last
        self.has_stop_token = bool(tag.search(after_last.removesuffix(self.epilogue)))
        self.closing = after_answer[: self.end_of(after_last, after_answer, 0, is_last=False) or 0]

    def shared(self, expected: str, text: str, at: int) -> int:
        """Returns how much of `expected` the text has at a position, not counting part of a tag."""
        if text.startswith(expected, at):
            return len(expected)
        length = bisect(range(len(expected)), False, key=lambda n: not text.startswith(expected[: n + 1], at))
        for string, offset in ((expected, 0), (text, at)):
            for tag in self._tag.finditer(string, offset + max(length - 80, 0), offset + length + 80):
                if tag.start() < offset + length < tag.end():
                    return tag.start() - offset
        return length

    def end_of(self, ending: str, text: str, at: int, is_last: bool) -> int | None:
        """Returns where a response ends in the text, or None if it does not go on from `at` as `ending` does.

        `ending` is what follows that position when the response is the last message.
        """
        if self._always_prompts or not is_last:
            ending = ending.removesuffix(self.epilogue)
        end = at + (shared := self.shared(ending, text, at))
        if ending[shared:].strip() and not self._tag_and_space.fullmatch(ending, shared):
            return None
        following = self._tag_and_space.match(text, end)
        if not following or (self.header and text.startswith(self.header, end)):
            return end
        if not self.has_stop_token:  # the model stops by writing the next role's token
            return end + len(following[0].rstrip())
        return following.end() if ending[shared:].strip() else end  # only the last turn ends as `ending` does


# Where the messages of one conversation lie


class _Marker(NamedTuple):
    position: int  # in the text without markers
    message: int
    part: int

    def after(self, text: str | None) -> str | None:
        """Returns what follows this marker in another text that has it."""
        _, found, rest = (text or "").partition(_marker(self.message, self.part))
        return _MARKERS.sub("", rest) if found else None


def _marker(message: int, part: int) -> str:
    return f"{_MARKER}{message:07}{part:04}"


class _Located:
    """A conversation's text, and the markers that each message leaves in it.

    A message may leave none, as when it is empty. None does if markers change what the template makes.
    """

    def __init__(self, template: ChatTemplate, conversation: Conversation, text: str) -> None:
        self.template, self.conversation, self.text = template, conversation, text
        self.messages = conversation.messages
        self.markers: list[list[_Marker]] = [[] for _ in self.messages]
        marked = [_marked(message, number) for number, message in enumerate(self.messages)]
        pieces = _MARKERS.split(template.text(conversation.of(marked)) or "")
        if "".join(pieces[::3]) == text:
            self.messages = marked
            positions = accumulate(map(len, pieces[::3]))
            for position, message, part in zip(positions, map(int, pieces[1::3]), map(int, pieces[2::3]), strict=False):
                if all(part != earlier.part for earlier in self.markers[message]):  # a result may repeat a call's name
                    self.markers[message].append(_Marker(position, message, part))

    def render(self, messages: list[Message], prompts: bool = False) -> str | None:
        return self.template.text(_excerpt(self.conversation, messages), prompts)

    def check_all_shown(self) -> None:
        """Raises BadConversation if the text lacks the content or the tool calls of a response that is to be learnt."""
        for number, message in enumerate(self.conversation.messages):
            if not is_learnt(message):
                continue
            parts = {marker.part for marker in self.markers[number]}
            if message.get("tool_calls"):
                is_dropped = parts <= {_CONTENT} and self._ignores(number, with_functions(message, _another_function))
            else:
                other_call = {"function_call": _another_function(0, {"arguments": ""})}
                is_dropped = "function_call" in message and self._ignores(number, message | other_call)
            if is_dropped:
                raise BadConversation(
                    f"the chat template drops the tool calls of its message {number}. Pass a template that shows them "
                    "as chat=, or with ds.map put them in 'tool_calls' or write them into the content"
                )
            marked = _marked(message, number)
            if not parts and not message.get("tool_calls") and marked != message and self._ignores(number, marked):
                raise BadConversation(
                    f"the chat template drops the content of its message {number}. {_GIVE_OTHER_FORM}"
                )

    def _ignores(self, number: int, changed: Message) -> bool:
        """Tells whether the text stays the same when one message is changed."""
        messages = self.conversation.messages
        return (
            self.template.text(self.conversation.of([*messages[:number], changed, *messages[number + 1 :]]))
            == self.text
        )


def _another_function(number: int, function: dict[str, Any]) -> dict[str, Any]:
    arguments = {_MARKER: _MARKER}
    return {"name": _MARKER, "arguments": str(arguments) if isinstance(function.get("arguments"), str) else arguments}


def _marked(message: Message, number: int) -> Message:
    """Returns a message with its markers. System messages get none, since templates move them about."""
    if message["role"] in ("system", "developer"):
        return message
    if "content" in message:
        message = {**message, "content": _with_marker(message["content"], _marker(number, _CONTENT))}

    def marked_name(call: int, function: dict[str, Any]) -> dict[str, Any]:
        name = function.get("name")
        return {"name": name + _marker(number, call + 1)} if isinstance(name, str) else {}

    return with_functions(message, marked_name)


def _with_marker(content: Any, marker: str) -> Any:
    """Puts a marker after the last plain word, since templates trim white space and test for tags at the end."""
    if isinstance(content, str):
        ending = _TESTED_ENDING.match(content[: -_LONGEST_ENDING - 1 : -1])
        place = len(content) - (ending.end() if ending else 0)
        return f"{content[:place]}{marker}{content[place:]}" if place else content
    if isinstance(content, list):
        for number, part in reversed(list(enumerate(content))):
            if isinstance(part, dict) and (text := _with_marker(part.get("text"), marker)) != part.get("text"):
                return [*content[:number], {**part, "text": text}, *content[number + 1 :]]
    return content


class _Search:
    """One pass through a conversation's responses."""

    def __init__(self, located: _Located, turn_format: _TurnFormat) -> None:
        self._located, self._format = located, turn_format
        self._text, self._messages, self._markers = located.text, located.messages, located.markers
        self._positions = sorted(marker.position for markers in self._markers for marker in markers)
        self._systems = next((n for n, m in enumerate(self._messages) if m["role"] not in ("system", "developer")), 0)
        self._users = [number for number, message in enumerate(self._messages) if message["role"] == "user"]
        self._previous: _Marker | None = None  # the last one of the messages passed
        self._reached = 0  # the end of the last response

    def responses(self) -> Iterator[tuple[Message, Span]]:
        """Yields each response with its span. One that a tool's result interrupts has two."""
        for number, message in enumerate(self._messages):
            if message["role"] == "assistant":
                for span in self._spans(number):
                    self._reached = span[1]
                    yield message, span
            self._previous = max(filter(None, [self._previous, *self._markers[number]]), default=None)

    def _spans(self, number: int) -> list[Span]:
        own, message = self._markers[number], self._messages[number]
        start, is_last = self._start(number), number == len(self._messages) - 1
        calls = [marker for marker in own if marker.part != _CONTENT]
        if is_last and not message.get("tool_calls"):
            return self._checked(number, [(start, self._format.end_of(self._text[start:], self._text, start, True))])
        if not own:
            return self._checked(number, [(start, self._end_without_markers(number, start))])
        end = self._end((calls or own)[-1], message, is_last)
        if not calls or own[-1].part != _CONTENT or (end is not None and own[-1].position <= end):
            return self._checked(number, [(start, end)])
        # The template puts the calls' results between the calls and the content.
        calls_end = self._end(calls[-1], {**message, "content": ""}, False)
        content_end = self._end(own[-1], {"role": "assistant", "content": message["content"]}, is_last)
        return self._checked(number, [(start, calls_end), (self._content_start(own[-1]), content_end)])

    def _checked(self, number: int, spans: list[tuple[int, int | None]]) -> list[Span]:
        """Returns the spans, or raises BadConversation unless they hold just the response's own markers."""
        found = [(start, end) for start, end in spans if end is not None and self._reached <= start <= end]
        inside = [p for a, b in found for p in self._positions[bisect(self._positions, a) : bisect(self._positions, b)]]
        if len(found) < len(spans) or inside != [marker.position for marker in self._markers[number]]:
            raise _not_found(number)
        # A space after a stop token goes with the next word.
        return [(start, end - self._text.endswith("> ", start, end)) for start, end in found]

    def _start(self, number: int) -> int:
        text, header, previous = self._text, self._format.header, self._previous
        at = previous.position if previous else 0
        prompt = self._after_previous(self._leading_to(number), prompts=True)
        limit = self._limit(number)
        if prompt is not None and text.startswith(prompt, at) and at + len(prompt) >= self._reached:
            start = at + len(prompt)
            lacks_header = header not in prompt and text.startswith(header, start, limit)
            return start + len(header) if lacks_header else self._past_empty_line(start)
        # The prompt goes beyond what this turn shows, or the template has rewritten the turn before.
        agreed = max(at + self._format.shared(prompt or "", text, at), self._reached)
        if header:
            found = text.rfind(header, max(at, self._reached), min(agreed, limit))
            if found >= 0 or (found := text.find(header, max(at, self._reached), limit)) >= 0:
                prefill = prompt.rpartition(header)[2] if prompt and header in prompt else self._format.prefill
                return self._past_prefill(found + len(header), prefill, limit)
        name, after_name = self._messages[number].get("name"), self._format.after_name
        if name and after_name and (found := text.find(f"{name}{after_name}", max(at, self._reached), limit)) >= 0:
            return self._past_prefill(found + len(f"{name}{after_name}"), self._format.prefill, limit)
        if prompt is None or not (self._markers[number - 1] or self._shows_all_before(number, at)):
            raise _not_found(number)
        return agreed

    def _shows_all_before(self, number: int, at: int) -> bool:
        """Tells whether the messages before a response look as they do without it."""
        unprompted = self._after_previous(self._leading_to(number))
        return unprompted is not None and self._text.startswith(unprompted.removesuffix(self._format.epilogue), at)

    def _past_prefill(self, start: int, prefill: str, limit: int) -> int:
        """Returns the start of a response whose prompt would open or close the reasoning, in a turn that differs."""
        if self._text.startswith(prefill, start, limit):
            return self._past_empty_line(start + len(prefill))
        if _CLOSE_THOUGHT in prefill:  # the model is not asked to reason
            closing = prefill[prefill.index(_CLOSE_THOUGHT) :]
            found = self._text.find(closing, start, limit) if self._text.startswith(_OPEN_THOUGHT, start) else -1
            return start if found < 0 else found + len(closing)
        # A turn may close reasoning that it never opened. TRL's marks give that tag to the prompt, except under GLM's
        # templates, which are those with no stop token.
        is_closed_unopened = _OPEN_THOUGHT in prefill and self._text.startswith(_CLOSE_THOUGHT, start)
        return start + len(_CLOSE_THOUGHT) * (is_closed_unopened and self._format.has_stop_token)

    def _past_empty_line(self, start: int) -> int:
        """Skips the second line break of empty reasoning. The two are one token, which the prompt has begun."""
        opening = _OPEN_THOUGHT + "\n"
        return start + self._text.startswith(f"{opening}\n{_CLOSE_THOUGHT}", max(start - len(opening), 0))

    def _limit(self, number: int) -> int:
        """Returns a position that the response cannot start after: its first marker, or else the next of any."""
        if own := self._markers[number]:
            return own[0].position
        following = bisect(self._positions, self._previous.position if self._previous else 0)
        return self._positions[following] if following < len(self._positions) else len(self._text)

    def _leading_to(self, number: int) -> list[Message]:
        """Returns the fewest messages before a response that hold the last marker, and make a valid conversation."""
        if self._previous is None:
            return self._messages[:number]
        first = self._previous.message
        while first > 0 and self._messages[first]["role"] not in ("user", "assistant"):
            first -= 1
        earlier_users = 0 if self._messages[first]["role"] == "user" else bisect_left(self._users, first)
        question = [self._messages[self._users[earlier_users - 1]]] if earlier_users else []
        return [*self._messages[: min(self._systems, first)], *question, *self._messages[first:number]]

    def _after_previous(self, messages: list[Message], prompts: bool = False) -> str | None:
        text = self._located.render(messages, prompts) if messages else None
        if self._previous:
            return self._previous.after(text)
        return text and _MARKERS.sub("", text)

    def _end(self, marker: _Marker, message: Message, is_last: bool) -> int | None:
        alone = {key: value for key, value in message.items() if key != "tool_responses"}  # Gemma's inline results
        ending = marker.after(self._located.render([*self._format.question, alone]))
        return None if ending is None else self._format.end_of(ending, self._text, marker.position, is_last)

    def _end_without_markers(self, number: int, start: int) -> int | None:
        message, closing = self._messages[number], self._format.closing
        if (ending := self._after_previous([*self._leading_to(number), message])) is not None:
            at = self._previous.position if self._previous else 0
            end = self._format.end_of(ending, self._text, at, number == len(self._messages) - 1)
            if end is not None and end >= start:
                return end
        # As the last message it would look different, as when it shows its reasoning only then.
        closes_as_usual = not message.get("tool_calls") or (ending or "").endswith(self._format.last_closing)
        if not closes_as_usual or not closing.strip():
            return None
        found = self._text.find(closing, start, self._limit(number))
        return None if found < 0 else found + len(closing)

    def _content_start(self, marker: _Marker) -> int:
        backwards = (
            text_of(self._messages[marker.message]).partition(_marker(marker.message, _CONTENT))[0].lstrip()[::-1]
        )
        text = self._text[max(marker.position - len(backwards), 0) : marker.position]
        return marker.position - self._format.shared(backwards, text[::-1], 0)


def _not_found(number: int) -> BadConversation:
    return BadConversation(
        f"the response in its message {number} cannot be found in the text that the chat template makes. "
        "Put the responses between {% generation %} and {% endgeneration %} in the template"
    )


# From characters to tokens


def tokens_within(
    tokenizer: Tokenizer, texts: Sequence[str], ids: Vectors, spans: Sequence[list[Span]], as_marked: Sequence[bool]
) -> NDArray[np.bool_]:
    """Returns, for each of the texts' tokens, whether it has a character in one of its text's spans.

    A tokenizer need not tell where its tokens lie. So the text up to each edge of a span is tokenized again, from the
    last added token on, at which every tokenizer starts afresh. White space that a token outside a span swallows does
    not count, except in the rows that are `as_marked`, whose labels must be those of transformers.
    """
    rows = [_Row(tokenizer, *row) for row in zip(texts, ids.rows(), _added_tokens_in(tokenizer, ids), strict=True)]
    edges = [(row, edge) for row, its_spans in zip(rows, spans, strict=True) for span in its_spans for edge in span]
    pieces = list({piece for row, edge in edges for piece in row.pieces_for(edge)})
    encoded = dict(zip(pieces, tokenizer.encode(pieces, False)[0].rows(), strict=True)) if pieces else {}
    inside = np.zeros(len(ids.values), bool)
    for row, first, its_spans, is_marked in zip(rows, ids.starts.tolist(), spans, as_marked, strict=False):
        for start, end in its_spans:
            before, _ = row.tokens_around(start, encoded, is_marked)
            within, begun = row.tokens_around(end, encoded, False)
            inside[first + before : first + (begun if is_marked or not row.text[end - 1].isspace() else within)] = True
    return inside


def _added_tokens_in(tokenizer: Tokenizer, ids: Vectors) -> Iterator[list[int]]:
    """Yields, for each row, the indices of its added tokens."""
    places = np.flatnonzero(np.isin(ids.values, np.fromiter(tokenizer.added_tokens.values(), np.int64)))
    bounds = np.searchsorted(places, ids.starts).tolist()
    for row, first in enumerate(ids.starts[:-1].tolist()):
        yield (places[bounds[row] : bounds[row + 1]] - first).tolist()


class _Row:
    """A text and its tokens, with the positions of those added tokens that the text spells out."""

    def __init__(self, tokenizer: Tokenizer, text: str, ids: np.ndarray, added: list[int]) -> None:
        self._tokenizer, self.text, self._ids = tokenizer, text, ids
        self._indices, self._positions = [0], [0]
        spelled = [(index, tokenizer.token_of(id)) for index, id in zip(added, ids[added].tolist(), strict=True)]
        # The unknown token, or one that is matched after normalizing, stands for other text than its own.
        counts = Counter(token for _, token in spelled)
        reliable = {token for token, count in counts.items() if token.strip() and text.count(token) == count}
        position = 0
        for index, token in spelled:
            if token in reliable:
                self._indices.append(index)
                self._positions.append(position := text.index(token, position))
                position += len(token)

    def pieces_for(self, edge: int) -> list[str]:
        """Returns the texts whose tokens `tokens_around` needs."""
        following = self.text[edge : edge + 1]
        _, piece = self._piece_before(edge)
        return [piece, piece + following, following] if following.isspace() else [piece]

    def _piece_before(self, edge: int) -> tuple[int, str]:
        """Returns the index of the last added token that starts by an edge, and the text from it up to the edge."""
        last = bisect(self._positions, edge) - 1
        return self._indices[last], self.text[self._positions[last] : edge]

    def tokens_around(self, edge: int, encoded: dict[str, np.ndarray], counts_swallowed: bool) -> tuple[int, int]:
        """Returns how many tokens end at or before an edge, and how many begin before it."""
        first, piece = self._piece_before(edge)
        alone = encoded[piece]
        in_text = self._ids[first : first + len(alone)]
        differing = np.flatnonzero(alone[: len(in_text)] != in_text)
        same = int(differing[0]) if len(differing) else len(in_text)
        if same == len(alone):
            space = self.text[edge : edge + 1]
            may_swallow = counts_swallowed and same == 1 and space.isspace() and len(encoded[space]) > 0
            return first + same - (may_swallow and np.array_equal(alone, encoded[piece + space])), first + same
        # The edge lies within a word, so the rest is compared by the lengths of the tokens' spellings.
        left = sum(len(self._tokenizer.token_of(id)) for id in alone[same:].tolist())
        index = first + same
        while index < len(self._ids) and (size := len(self._tokenizer.token_of(int(self._ids[index])))) <= left:
            index, left = index + 1, left - size
        return index, min(index + (left > 0), len(self._ids))
