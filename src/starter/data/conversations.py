"""From one line of chat JSONL to its tokens, and which of them the model is to learn."""

from typing import Any

import numpy as np

from trainkeel import UsageError

ROLES = ("system", "developer", "user", "assistant", "tool")
Tokens = tuple[list[int], np.ndarray]  # and a flag for each


def load_tokenizer(key: str, name: str) -> Any:
    from transformers import AutoTokenizer  # slow to import, so only when it is needed

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't load the tokenizer of {key}={name}: {str(error).splitlines()[0]}\n"
            "Give a name on the Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from None


def encode(row: Any, tokenizer: Any) -> Tokens:
    """Raises ValueError with what is wrong with the row."""
    if not isinstance(row, dict):
        raise ValueError("it isn't a JSON object. Write one object a line")
    row = {key: value for key, value in row.items() if value is not None}  # as tables export gaps
    if "messages" in row:
        return _conversation(_messages(row["messages"]), 0, row.get("tools"), tokenizer)
    if "prompt" in row and "completion" in row:
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, str) and isinstance(completion, str) and not tokenizer.chat_template:
            return _plain(prompt, completion, tokenizer)
        asked, answered = _messages(prompt, "user"), _messages(completion, "assistant")
        return _conversation(asked + answered, len(asked), row.get("tools"), tokenizer)
    if isinstance(row.get("text"), str) and row["text"]:
        return _plain("", row["text"], tokenizer)
    found = ", ".join(key for key in row if row[key] != "") or "no content"
    raise ValueError(f"it has {found}. Give it messages, or prompt and completion, or text")


def _messages(value: Any, role: str | None = None) -> list[dict[str, Any]]:
    """With `role`, the value may be the text of one message."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise ValueError(f"expected a list of messages, not {value!r:.60}")
    messages = []
    for message in value:
        # A template passes over a role that it doesn't know, and prints content that is no text.
        if message.get("role") not in ROLES:
            raise ValueError(f"a message's role is {message.get('role')!r}. Use one of {ROLES}")
        content = message.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        elif content is None and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise ValueError(f"a message's content is {content!r:.60}. Make it text")
        messages.append({k: v for k, v in message.items() if v is not None} | {"content": content})
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _plain(prompt: str, answer: str, tokenizer: Any) -> Tokens:
    encoded = tokenizer(prompt + answer, return_offsets_mapping=True, verbose=False)
    tokens, learnt = encoded["input_ids"], [end > len(prompt) for _, end in encoded.offset_mapping]
    if tokenizer.eos_token_id is None:
        return tokens, np.array(learnt, bool)
    if tokens and tokens[-1] == tokenizer.eos_token_id:  # the tokenizer or the text has added it
        tokens, learnt = tokens[:-1], learnt[:-1]
    return [*tokens, tokenizer.eos_token_id], np.array([*learnt, True])


def _conversation(messages: list[dict[str, Any]], first: int, tools: Any, tokenizer: Any) -> Tokens:
    """An answer is what the template adds for the assistant's message, after its own prompt for it.

    That includes the token that ends the turn, so the model learns to stop.
    """
    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template. Give one as data.template_path")

    def render(count: int, prompting: bool = False) -> str:
        return tokenizer.apply_chat_template(
            messages[:count], tools=tools, add_generation_prompt=prompting, tokenize=False
        )

    answers = [
        number
        for number, message in enumerate(messages)
        if number >= max(first, 1) and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise ValueError("it has no answer by the assistant to learn from. Add one, or remove it")
    text = render(answers[-1] + 1)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded.offset_mapping).T
    learnt = np.zeros(len(starts), bool)
    for number in answers:
        before, after = render(number, prompting=True), render(number + 1)
        if not (text.startswith(after) and after.startswith(before)):
            raise ValueError(
                "the chat template rewrites earlier turns, so its answers can't be told apart. "
                "Give each a prompt and completion line of its own, or set data.template_path"
            )
        learnt |= (ends > len(before)) & (starts < len(after))
    return encoded["input_ids"], learnt
