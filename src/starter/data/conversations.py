"""From a record of a chat file to its tokens, and which of them the model is to learn.

What is wrong with a record is raised as a ValueError, to which the caller adds its place.
"""

import datetime
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from starter.data.messages import (
    ANSWER_FIELDS,
    PAIR,
    REASONING,
    Message,
    Row,
    as_messages,
    check_nothing_dropped,
    check_wanted,
    opening_messages,
    prompt_of,
    split_pair,
    template_settings,
    unknown_form,
)
from trainkeel import UsageError
from trainkeel.base import wire
from trainkeel.data.readers.decoding import encodings, read_text
from trainkeel.data.readers.sets import existing

Tokens = tuple[list[int], np.ndarray]  # and for each, whether it is learnt

SETTING = ("system", "history", "tools")  # the fields that a template puts before the prompt
MARK = "Zq7markZq7"  # takes the place of a text, to show where a template prints it
# Keys of a message that say something, and that only some templates know.
OTHER_PARTS = re.compile(r"\w*calls?|tools|functions|tool_plan|thoughts?|think|refusal", re.I)
OTHER_TEMPLATE = "set data.template_path to a template that prints it"


def load_tokenizer(key: str, name: str) -> Any:
    try:
        from transformers import AutoTokenizer  # slow to import, so only when it is needed
    except ImportError:
        raise UsageError(f"{key} needs transformers here. Run: pip install transformers") from None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't load the tokenizer of {key}={name}: {str(error).splitlines()[0]}\n"
            "Give a name on the Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from None


class Answer(NamedTuple):
    text: str  # the conversation up to the end of this answer
    start: int


class Template:
    """A tokenizer and its chat template.

    An answer is what the template prints for the assistant's message, after its own prompt for it.
    That includes the token that ends the turn, so the model learns to stop.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.vocab_size = tokenizer, max(tokenizer.get_vocab().values()) + 1
        self._start, self._end = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._probes: dict[tuple[str | None, bool], str] = {}

    @classmethod
    def load(
        cls, name: str, path: str | None, learnt: dict[str, Any], stored: dict[str, Any] | None
    ) -> "Template":
        """Adds what a run must keep to `learnt`. `stored` is what it has kept so far."""
        tokenizer, stored = load_tokenizer("data.tokenizer", name), stored or {}
        learnt["tokenizer"] = wire.digest(sorted(tokenizer.get_vocab().items()))
        if stored.get("tokenizer", learnt["tokenizer"]) != learnt["tokenizer"]:
            raise UsageError(
                "This run was trained with another tokenizer. Set data.tokenizer to it."
            )
        template = tokenizer.chat_template
        if path:
            file = existing("data.template_path", path)
            template = "".join(read_text(file, encodings([file], None, dict(learnt))[0]))
        if "strftime_now" in str(template):
            learnt["date"] = stored.get("date") or datetime.date.today().isoformat()
            template = _with_date(template, datetime.date.fromisoformat(learnt["date"]))
        if template:
            learnt["chat_template"] = tokenizer.chat_template = template
        return cls(tokenizer)

    def encode(self, row: Row) -> list[Tokens]:
        """Returns one example, or several if the template rewrites earlier answers."""
        check_wanted(row)
        if "messages" in row:
            return self._conversation(row, [], as_messages(row["messages"]), ["messages"])
        if "prompt" in row and "completion" in row:
            return self._exchange(row, "completion")
        if isinstance(row.get("text"), str) and row["text"]:
            check_nothing_dropped(row, [], [row["text"]])
            return [self._plain("", row["text"])]
        raise unknown_form(row)

    def encode_pair(self, row: Row) -> list[Tokens]:
        """Returns the row's prompt with the chosen answer, and with the rejected one."""
        pair = []
        for field, side in zip(PAIR, split_pair(row), strict=True):
            first, *others = self._exchange(side, field)
            if others:
                raise ValueError(f"the chat template rewrites the answers in {field}. Leave one")
            pair.append(first)
        return pair

    def encode_prompt(self, row: Row) -> list[int]:
        """Returns the tokens after which the model is to answer. The row may hold that answer."""
        if not (used := [name for name in ("prompt", "messages") if name in row][:1]):
            raise ValueError("it has no prompt. Name its field, as in +data.fields.question=prompt")
        row = {name: value for name, value in row.items() if name.lower() not in ANSWER_FIELDS}
        if isinstance(row.get("prompt"), str) and not self.tokenizer.chat_template:
            tokens, _ = self._plain(self._plain_prompt(row, "completion"), "")
            return tokens[:-1] if self._end else tokens
        messages = as_messages(prompt_of(row), "user")
        if messages and messages[-1]["role"] == "assistant":
            raise ValueError("its prompt ends with an answer. Move that to a field of its own")
        messages, settings = opening_messages(row, messages) + messages, template_settings(row)
        check_nothing_dropped(row, [*used, *SETTING], [message["content"] for message in messages])
        messages = self._without_special_ends(messages)
        text = self._render(messages, settings, prompting=True)
        self._check_prompt(text, messages, 0, settings)
        self._check_other_parts(messages, 0, settings)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _exchange(self, row: Row, field: str) -> list[Tokens]:
        is_text = isinstance(row["prompt"], str) and isinstance(row[field], str)
        if is_text and not self.tokenizer.chat_template:
            return [self._plain(self._plain_prompt(row, field), row[field])]
        asked, answered = as_messages(row["prompt"], "user"), as_messages(row[field], "assistant")
        return self._conversation(row, asked, answered, ["prompt", field])

    def _plain_prompt(self, row: Row, answer: str) -> str:
        if needs := [name for name in SETTING if row.get(name)]:
            raise ValueError(f"its {needs[0]} needs a chat template. Set data.template_path")
        check_nothing_dropped(row, [answer], [row["prompt"], str(row.get(answer, ""))])
        return row["prompt"] + ("\n\n" if "instruction" in row else "")

    def _plain(self, prompt: str, answer: str) -> Tokens:
        """The text has one start token and one end token, even if it brings its own."""
        encoded = self.tokenizer(prompt + answer, return_offsets_mapping=True, verbose=False)
        tokens, ends = encoded["input_ids"], [end for _, end in encoded.offset_mapping]
        while tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            del tokens[0], ends[0]
        while tokens[-1:] == [self.tokenizer.eos_token_id]:
            del tokens[-1], ends[-1]
        learnt = [end > len(prompt) for end in ends]
        if self._end:
            tokens, learnt = [*tokens, self.tokenizer.eos_token_id], [*learnt, True]
        return tokens, np.array(learnt, bool)

    def _conversation(
        self, row: Row, asked: list[Message], answered: list[Message], used: list[str]
    ) -> list[Tokens]:
        """The assistant's messages in `answered` are learnt. `used` names their fields."""
        asked = opening_messages(row, asked + answered) + asked
        messages, settings = self._without_special_ends(asked + answered), template_settings(row)
        numbers = [
            number
            for number, message in enumerate(messages)
            if number >= max(len(asked), 1)
            and message["role"] == "assistant"
            and message.get("weight") != 0
        ]
        if not numbers:
            raise ValueError("it has no answer by the assistant to learn. Add one, or remove it")
        last = messages[numbers[-1]]
        if row.get("reasoning") and not any(last.get(name) for name in REASONING):
            last["reasoning_content"] = row["reasoning"]
        texts = [message["content"] for message in asked + answered]
        check_nothing_dropped(row, [*used, *SETTING], texts + _reasoning(last))
        answers = []
        for earlier, number in zip([0, *numbers], numbers, strict=False):
            answers.append(answer := self._answer(messages[: number + 1], settings))
            self._check_answer(answer, messages[: number + 1], settings)
            self._check_prompt(answer.text[: answer.start], messages[:number], earlier, settings)
            self._check_other_parts(messages[: number + 1], earlier and earlier + 1, settings)
        return [self._tokens(*example, texts) for example in self._examples(answers)]

    def _without_special_ends(self, messages: list[Message]) -> list[Message]:
        """The template prints the start and the end token, so a file's own would be doubled."""
        messages = [dict(message) for message in messages]
        for message in messages if self._end and self._ends_turns else ():
            if message["content"].rstrip().endswith(self._end):
                message["content"] = message["content"].rstrip().removesuffix(self._end)
        if messages and self._start and self._start in self._probe(prompting=True):
            messages[0]["content"] = messages[0]["content"].removeprefix(self._start)
        return messages

    def _answer(self, messages: list[Message], settings: dict[str, Any]) -> Answer:
        """Finds the last message in the template's text."""
        prompt = self._render(messages[:-1], settings, prompting=True)
        text, start = self._render(messages, settings), len(prompt)
        if not text.startswith(prompt):
            text, start = self._align(prompt, text, messages[:-1], settings)
        if self._end:
            _, end, after = text[start:].rpartition(self._end)
            if end and after.strip() and prompt.endswith(after):  # it always prompts for more
                text = text.removesuffix(after)
            elif not end and self._end_of_turn == "":
                text += self._end
        return Answer(text, start)

    def _align(
        self, prompt: str, text: str, asked: list[Message], settings: dict[str, Any]
    ) -> Answer:
        """Finds the answer in a text that doesn't start with the template's own prompt for it."""
        marked = self._render([*asked, {"role": "assistant", "content": MARK}], settings)
        content = _shared_length(text, marked)
        header = _shared_length(prompt, self._render(asked, settings))
        # The prompt only opens something that this answer lacks, such as <think>.
        if (start := min(_shared_length(prompt, text), content)) >= header:
            return Answer(text, start)
        # The earlier turns differ, as when Mistral's drops the system message once it is answered.
        ending = prompt[max(header - 4, 0) :]
        if (found := text.rfind(ending, 0, content)) >= 0:
            return Answer(prompt + text[found + len(ending) :], len(prompt))
        if all(m["content"].strip() in text[:content] for m in asked if m["role"] != "assistant"):
            return Answer(text, content)
        raise ValueError(
            "the chat template's prompt doesn't lead up to its answer. Set data.template_path to "
            "another template"
        )

    def _examples(self, answers: list[Answer]) -> list[tuple[str, list[range]]]:
        """Returns texts and their answers' spans. An answer joins a later text that repeats it."""
        unanswered = self._probe()
        closes = unanswered.endswith(self._end) and unanswered not in self._probe(prompting=True)
        examples: list[tuple[str, list[range]]] = []
        for text, start in reversed(answers):
            # Some templates put an end token after the whole conversation, whoever spoke last.
            turns = text.removesuffix(self._end) if closes else text
            later = [spans for whole, spans in examples if whole.startswith(turns)]
            if later:
                later[0].append(range(start, len(turns)))
            else:
                examples.append((text, [range(start, len(text))]))
        return examples[::-1]

    def _tokens(self, text: str, spans: list[range], contents: list[str]) -> Tokens:
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, (starts, ends) = encoded["input_ids"], np.array(encoded.offset_mapping).T
        learnt = np.zeros(len(tokens), bool)
        for span in spans:
            learnt |= (ends > span.start) & (starts < span.stop)
        for at in np.flatnonzero(learnt & (np.array(tokens) == self.tokenizer.unk_token_id)):
            lost = text[starts[at] : ends[at]]
            if lost != self.tokenizer.unk_token and any(lost in content for content in contents):
                raise ValueError(
                    f"the tokenizer has no token for {lost!r:.40} in an answer's text. Replace it, "
                    "or use another data.tokenizer"
                )
        return tokens, learnt

    def _check_answer(
        self, answer: Answer, messages: list[Message], settings: dict[str, Any]
    ) -> None:
        """Each part of the last message must be in the answer, but for its spaces."""
        message, printed = messages[-1], _without_spaces(answer.text[answer.start :])
        thought, _, said = message["content"].rpartition("</think>")
        thoughts = [*re.split("</?think>", thought), *_reasoning(message)]
        parts = [("reasoning", text) for text in thoughts]
        parts += [("text", text) for text in said.split("<think>")]
        lost = [part for part, text in parts if _without_spaces(text) not in printed]
        # Each template spells a call in its own way, and may print one part's words for another.
        if not lost and (message.get("tool_calls") or _reasoning(message)):
            marked, marks = _marked(message, has_choice=len(settings["tools"] or []) > 1)
            text, start = self._answer([*messages[:-1], marked], settings)
            lost = [part for mark, part in marks.items() if mark not in text[start:]]
        if lost:
            raise ValueError(
                f"the chat template doesn't print the {lost[0]} of the answer in message "
                f"{len(messages)}, so the model wouldn't learn it. Remove it, or {OTHER_TEMPLATE}"
            )

    def _check_prompt(
        self, prompt: str, messages: list[Message], first: int, settings: dict[str, Any]
    ) -> None:
        """The tools must be in the prompt, and what others have said from message `first` on."""
        for tool in settings["tools"] or []:
            function = tool["function"] if isinstance(tool.get("function"), dict) else tool
            if str(name := function.get("name", "")) not in prompt:
                raise ValueError(
                    f"the chat template doesn't print the tool {name}. Remove the tools, as in "
                    f"+data.fields.tools=null, or {OTHER_TEMPLATE}"
                )
        for number, message in list(enumerate(messages))[first:]:
            if message["role"] == "assistant" or message["content"].strip() in prompt:
                continue
            marked = [*messages[:number], message | {"content": MARK}, *messages[number + 1 :]]
            if MARK not in self._render(marked, settings, prompting=True):  # or it's only respelt
                raise ValueError(
                    f"the chat template doesn't print message {number + 1}, whose role is "
                    f"{message['role']}. Give it another role, or {OTHER_TEMPLATE}"
                )

    def _check_other_parts(
        self, messages: list[Message], first: int, settings: dict[str, Any]
    ) -> None:
        """From message `first` on, each of OTHER_PARTS must be in the text, or change it."""
        for number, message in list(enumerate(messages))[first:]:
            for key in filter(OTHER_PARTS.fullmatch, message):
                if key == "tool_calls" or not message[key]:
                    continue
                text, without = self._render(messages, settings), list(messages)
                without[number] = {name: value for name, value in message.items() if name != key}
                if str(message[key]) not in text and text == self._render(without, settings):
                    raise ValueError(
                        f"the chat template doesn't print the {key} of message {number + 1}. "
                        f"Remove it, or {OTHER_TEMPLATE}"
                    )

    def _render(
        self, messages: list[Message], settings: dict[str, Any], prompting: bool = False
    ) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template. Give one as data.template_path")
        if self._takes_parts:
            messages = _with_parts(messages)
        keys = settings | {"add_generation_prompt": prompting, "tokenize": False}
        try:
            try:
                return self.tokenizer.apply_chat_template(messages, **keys)
            except TypeError:  # a few templates add a call's arguments to a string
                return self.tokenizer.apply_chat_template(_with_json_arguments(messages), **keys)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"the chat template fails on it ({error!s:.200}). Change it, or set "
                "data.template_path to another template"
            ) from None

    @cached_property
    def _end_of_turn(self) -> str | None:
        """What it prints after an answer's text, if that is known."""
        _, found, rest = self._probe(MARK).partition(MARK)
        return rest.strip() if found else None

    @cached_property
    def _ends_turns(self) -> bool:
        """Whether an answer gets a special token at its end, from the template or else from us."""
        ending = self._end_of_turn
        return ending == "" or any(t in (ending or "") for t in self.tokenizer.get_added_vocab())

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether it prints content only from a list of parts, as those of vision models do."""
        messages, printed = [{"role": "user", "content": MARK}], []
        for form in (messages, _with_parts(messages)):
            printed.append(False)
            with suppress(Exception):
                printed[-1] = MARK in self.tokenizer.apply_chat_template(form, tokenize=False)
        return printed == [False, True]

    def _probe(self, answer: str | None = None, prompting: bool = False) -> str:
        """Returns the text of the shortest conversation, or none if the template refuses that."""
        if (answer, prompting) not in self._probes:
            messages = as_messages("Hello", "user") + as_messages(answer or [], "assistant")
            self._probes[answer, prompting] = ""
            with suppress(ValueError):
                self._probes[answer, prompting] = self._render(messages, {}, prompting)
        return self._probes[answer, prompting]


def _with_date(template: Any, day: datetime.date) -> Any:
    """Returns the template with its own strftime_now, to which it is always that day."""
    if isinstance(template, dict):  # a few tokenizers have several, by name
        return {name: _with_date(text, day) for name, text in template.items()}
    codes = sorted(set(re.findall("%-?[aAbBcCdDeFhHIjmMpSTuUwWxXyYzZ]", template)))
    replaced = "".join(f".replace('{code}', '{day.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(f) %}{{ f" + replaced + " }}{% endmacro %}\n" + template


def _reasoning(message: Message) -> list[str]:
    return [str(message[name]) for name in REASONING if message.get(name)]


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these aren't paths)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _marked(message: Message, has_choice: bool) -> tuple[Message, dict[str, str]]:
    """Returns the message with a mark added to each of its parts, and the part of each mark.

    Where there is no choice of tools, a call's arguments say all that its name would.
    """
    marked, marks = dict(message), dict[str, str]()

    def mark(part: str) -> str:
        marks[new := f"{MARK}{len(marks)}x"] = part
        return new

    if keys := [key for key in REASONING if message.get(key)]:
        marked |= dict.fromkeys(keys, mark("reasoning"))
    if message["content"].strip():
        marked["content"] += mark("text")
    for number, call in enumerate(message.get("tool_calls", [])):
        name = call["function"]["name"]
        arguments = {key: mark(f"tool call {name}") for key in call["function"]["arguments"]}
        if has_choice or not arguments:
            name += mark(f"tool call {name}")
        function = {"name": name, "arguments": arguments}
        marked["tool_calls"] = [*marked["tool_calls"][:number], call | {"function": function}]
    return marked, marks


def _with_parts(messages: list[Message]) -> list[Message]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def _with_json_arguments(messages: list[Message]) -> list[Message]:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        m | {"tool_calls": [*map(spelt, m["tool_calls"])]} if "tool_calls" in m else m
        for m in messages
    ]
