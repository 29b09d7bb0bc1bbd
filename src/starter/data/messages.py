"""Brings the usual forms of a chat record to one list of messages, as templates expect it.

What is wrong with a record is raised as a ValueError, to which the caller adds its place.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeel import UsageError

Row = dict[str, Any]
Message = dict[str, Any]

FIELDS = (
    *("messages", "prompt", "completion", "system", "reasoning"),
    *("tools", "text", "chosen", "rejected"),
)
OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "completion": ("output", "response"),
    "system": ("system_prompt", "system_message"),
    "tools": ("functions",),
}
PAIR = ("chosen", "rejected")
INSTRUCTION = ("instruction", "input", "context")  # the parts of Alpaca's and Dolly's prompts
REASONING = ("reasoning_content", "thinking", "reasoning")
THOUGHTS = ("thought", "thoughts", "rationale", "cot", "complex_cot", "chain_of_thought")
ANSWER_FIELDS = {
    *("completion", "answer", "assistant", "chosen"),
    *OTHER_NAMES["completion"],
    *REASONING,
    *THOUGHTS,
}
# A field with one of these names is a part of the conversation, so it can't be left out unasked.
CONVERSATION_FIELDS = {
    *("messages", "prompt", "system", "tools", "history", "documents"),
    *("question", "query", "instructions", "passage", "choices", "options"),
    *INSTRUCTION,
    *ANSWER_FIELDS,
    *(name for names in OTHER_NAMES.values() for name in names),
}
ARGUMENTS = ("arguments", "parameters", "args", "input")  # what formats call those of a tool call
# The keys with which other trainers mark a message, and the value of each that means "learn it".
LEARNT_IF = {"train": True, "training": True, "loss": True, "loss_mask": True, "masked": False}
ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
OTHER_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")


def rename_fields(row: Row, fields: dict[str, str | None] | None) -> Row:
    """Returns the row under the names in FIELDS, without its nulls. `fields` is data.fields."""
    json.dumps(row, ensure_ascii=False, default=str).encode()  # fails on half of an escaped emoji
    row = {name: value for name, value in row.items() if value is not None}
    fields = fields or {}
    pairs = [_source_and_target(key, value, row) for key, value in fields.items()]
    renamed = {name: value for name, value in row.items() if name not in dict(pairs)}
    for target in {target for source, target in pairs if target and source in row}:
        sources = [source for source, own in pairs if own == target and source in row]
        if target in renamed and target not in fields:
            raise ValueError(
                f"it has {target} as well as {sources[0]}. Join them with +data.fields.{target}="
                f"{target}, or leave it out with +data.fields.{target}=null"
            )
        renamed[target] = _joined(row, sources)
    for name, others in OTHER_NAMES.items():
        if name not in renamed and (found := [other for other in others if other in renamed]):
            renamed[name] = renamed.pop(found[0])
    if not {"prompt", "messages"} & renamed.keys() and {"instruction", "input"} & renamed.keys():
        parts = [name for name in INSTRUCTION if name in renamed]
        renamed |= dict.fromkeys(parts, "") | {"prompt": _joined(renamed, parts)}
    return renamed


def _source_and_target(key: str, value: str | None, row: Row) -> tuple[str, str | None]:
    """An entry of data.fields may be written either way round."""
    if value is None or (value in FIELDS and (key not in FIELDS or key in row)):
        return key, value
    if key not in FIELDS:
        raise UsageError(f"data.fields.{key}={value} must name one of {', '.join(FIELDS)}.")
    return value, key


def _joined(row: Row, names: list[str]) -> Any:
    values = [str(row[name]) if type(row[name]) in (int, float) else row[name] for name in names]
    if len(values) > 1 and not all(isinstance(value, str) for value in values):
        raise ValueError(f"{' and '.join(names)} can't be joined. Make each of them text")
    return "\n\n".join(filter(None, values)) if len(values) > 1 else values[0]


def check_fields_exist(fields: dict[str, str | None], seen: set[str], file: Path) -> None:
    """`seen` has the names of all the fields in the training files, of which `file` is one."""
    for key, value in fields.items():
        names = {name for name in (key, value) if name not in FIELDS} or {key, value}
        if value and not names & seen:
            raise UsageError(
                f"data.fields.{key}={value} names no field of {file}, which has "
                f"{', '.join(sorted(seen)):.200}. Check its spelling."
            )


def check_nothing_dropped(row: Row, used: Collection[str], texts: list[str]) -> None:
    """A field that only repeats the conversation's `texts` isn't lost."""
    for name, value in row.items():
        if name.lower() in CONVERSATION_FIELDS and name not in used and _is_lost(value, texts):
            part = "reasoning" if name.lower() in (*REASONING, *THOUGHTS) else "prompt"
            raise ValueError(
                f"its field {name} would be left out of the conversation. Say what it is, as in "
                f"+data.fields.{name}={part}, or leave it out with +data.fields.{name}=null"
            )


def _is_lost(value: Any, texts: list[str]) -> bool:
    if isinstance(value, str):
        return not any(value.strip() in text for text in texts)
    if isinstance(value, dict):
        return bool(value) and _is_lost(value.get("content", value.get("value", str(value))), texts)
    return isinstance(value, list) and any(_is_lost(item, texts) for item in value)


def check_wanted(row: Row) -> None:
    """A file of unpaired preferences marks the answers that the model should avoid."""
    for name in ("label", "kto_tag"):
        if row.get(name) is False:
            raise ValueError(
                f"its {name} is false, which marks a bad answer. Remove such records, or learn "
                f"them too with +data.fields.{name}=null"
            )


def split_pair(row: Row) -> list[Row]:
    """Returns the row with only its chosen answer, and then with only its rejected one.

    Where those are whole conversations, the prompt is the messages that they share at the start.
    """
    for field in PAIR:
        if field not in row:
            raise unknown_form(row, field)
    sides = [as_messages(row[field], "assistant") for field in PAIR]
    if whole := [side for side in sides if side and side[0]["role"] != "assistant"]:
        said = [[(m["role"], m["content"], m.get("tool_calls")) for m in side] for side in whole]
        shared = max(n for n in range(min(map(len, whole))) if said[0][:n] == said[-1][:n])
        if any(side[shared]["role"] != "assistant" for side in whole):
            raise ValueError("chosen and rejected must be answers to one prompt. Give them that")
        prompt, answers = whole[0][:shared], [s[shared:] if s in whole else s for s in sides]
    elif "prompt" in row or "messages" in row:
        prompt, answers = prompt_of(row), [row[field] for field in PAIR]
    else:
        raise unknown_form(row, "chosen")
    texts = [m["content"] for side in (as_messages(prompt, "user"), *sides) for m in side]
    prompts: Row = {name: row[name] for name in ("prompt", "messages") if name in row}
    check_nothing_dropped(prompts, [] if whole else [*prompts][:1], texts)
    rest = {name: value for name, value in row.items() if name not in (*PAIR, "messages")}
    return [rest | {"prompt": prompt, f: answer} for f, answer in zip(PAIR, answers, strict=True)]


def prompt_of(row: Row) -> Any:
    """Returns the row's prompt, or else its messages."""
    return row["prompt"] if "prompt" in row else as_messages(row["messages"])


def unknown_form(row: Row, answer: str = "completion") -> ValueError:
    found = ", ".join(name for name in row if row[name] != "") or "no content"
    wanted = "messages, or prompt and completion, or text"
    return ValueError(
        f"it has {found}. Give it {wanted if answer == 'completion' else f'prompt and {answer}'}, "
        f"or name its fields, as in +data.fields.question=prompt +data.fields.answer={answer}"
    )


def opening_messages(row: Row, messages: list[Message]) -> list[Message]:
    """Returns what the row's `system` and `history` put before its `messages`."""
    opening = as_messages(row.get("system") or [], "system")
    if opening and messages and messages[0]["role"] in ("system", "developer"):
        if opening[0]["content"].strip() not in messages[0]["content"]:
            raise ValueError(
                "it has a system field, and another system message. Remove one, or leave the "
                "field out with +data.fields.system=null"
            )
        opening = []
    for turn in _listed(row.get("history") or [], "history"):
        if isinstance(turn, list) and len(turn) == 2:
            opening += as_messages(turn[0], "user") + as_messages(turn[1], "assistant")
        else:
            opening += as_messages([turn])
    return opening


def as_messages(value: Any, role: str | None = None) -> list[Message]:
    """With `role`, the value may be the text of one message."""
    if role and isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    return [_message(message) for message in _objects(value, "messages")]


def _message(given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT's
        calls, content = content, None
    # A template passes over a role that it doesn't know, and prints content that is no text.
    role = OTHER_ROLES.get(str(role).lower(), str(role).lower())
    if role not in ROLES:
        raise ValueError(f"a message's role is {role!r}. Use one of {', '.join(ROLES)}")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    elif content is None and calls:
        content = ""
    elif role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise ValueError(f"a message's content is {content!r:.60}. Make it text")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's weight is {message['weight']!r}. Make it 0 or 1")
    if any(message.get(key) == (not value) for key, value in LEARNT_IF.items()):
        message["weight"] = 0
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "tool calls")]
    return {"role": role, "content": content} | message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns the call as templates expect it, with its arguments as an object."""
    if not isinstance(call.get("function"), dict):
        own = {key: call[key] for key in ("name", *ARGUMENTS) if key in call}
        call = {key: call[key] for key in call if key not in own} | {"function": own}
    arguments = _parsed(next(filter(None, map(call["function"].get, ARGUMENTS)), {}))
    if not (isinstance(call["function"].get("name"), str) and isinstance(arguments, dict)):
        raise ValueError(
            f"a tool call is {call['function']!r:.80}. Give it a name, and arguments that are a "
            "JSON object"
        )
    function = call["function"] | {"arguments": arguments}
    return call | {"type": call.get("type") or "function", "function": function}


def _parsed(value: Any) -> Any:
    """OpenAI's files, and columns of Parquet, hold nested values as JSON in a string."""
    with suppress(json.JSONDecodeError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _listed(value: Any, what: str) -> list[Any]:
    if not isinstance(parsed := _parsed(value), list | dict):
        raise ValueError(f"expected a list of {what}, not {value!r:.60}")
    return [parsed] if isinstance(parsed, dict) else [_parsed(item) for item in parsed]


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    if not all(isinstance(item, dict) for item in _listed(value, what)):
        raise ValueError(f"expected a list of {what}, not {value!r:.60}")
    return _listed(value, what)


def template_settings(row: Row) -> dict[str, Any]:
    """Returns what the template is given besides the messages."""
    given = _objects(row.get("chat_template_kwargs") or [], "settings")
    tools = _objects(row.get("tools") or [], "tools")
    return (given[0] if given else {}) | {"tools": tools or None}
