"""The one filter for secrets, and the exits that it guards: log records and the standard streams.

A secret is the value of an environment variable, since config/secrets.py moves typed ones there.
So every child process knows the same secrets. A short one may also be an ordinary word or number,
and the less likely a text is to quote it, the longer it must be to be replaced there.
"""

import io
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Literal
from urllib.parse import quote, quote_plus

HIDDEN = "<hidden>"
LISTED = "TRAINKEEL_HIDE"  # names the variables that a config uses as secrets

# Who wrote a text: any code; trainkeel, for people; or trainkeel, to read it back.
Kind = Literal["any", "message", "record"]

_KEYS = r"(api|access|account|private|secret|auth|sas|wandb)_?key(_id)?"
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passwords?|passwd|passphrase|credentials?|authorization|cookie)(_|$)"
    rf"|(^|_)(token|auth|connection_string|{_KEYS})$|^key$"
)
_ALWAYS_SECRET = re.compile(
    rf"(^|[_.])(secret|password|passwd|passphrase|authorization|cookie|connection_string|{_KEYS})$"
    r"|(^|\.|(^|[_.])(hf|hub|api|access|auth)_)token$"
)
_OF_A_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|stop|end|per|max)_token$")
_WORD = re.compile(r"(?!.{21})([A-Z]+|[A-Za-z][a-z]*([A-Z][a-z]+)*)?\d{0,4}([a-z]\d?)?")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?")
_PLACEHOLDER = r"\$\{oc\.env:\w+\}|<hidden>"

# Credentials that their place gives away. In a URL, digits before a slash are a port.
_IN_URL = re.compile(
    r'://(?P<name>[^\s/:@"]*:(?!\d+/|:))?'
    r'(?P<value>(?(name)[^\s@"]{1,2000}+(@[^\s@/"]+)*|[^\s/:@"]+))(?=@)'
)
_ASSIGNED = re.compile(
    r"(?<![\w-])(?P<name>[\w-]*(token|secret|passw(or)?d|key|authorization|sig|signature))"
    r"""["']? ?[=:] ?["']?(bearer |basic )?(?P<value>\w[\w+/%.~=!@#*-]*)""",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_known: dict[str, str] = {}  # each spelling of each secret, and what is shown in its place
_variables_read = 0
_printing: ContextVar[Kind] = ContextVar("printing", default="any")


@cache
def is_secret(name: str) -> bool:
    """Whether an environment variable or a dotted key is named like a secret."""
    parts = _snake_case(name).split(".")
    return any(_SECRET_NAME.search(_OF_A_VOCABULARY.sub("", part)) for part in parts)


def is_secret_value(name: str, value: str) -> bool:
    """Any `password` is a secret, but `key=images` and `image_token=<image>` are settings."""
    if not (value and is_secret(name)) or re.fullmatch(r"<.*>|\[.*\]", value):
        return False
    name = _snake_case(name)
    if _ALWAYS_SECRET.search(name):
        return True
    return not _is_plain(value) or (name.endswith("_token") and len(value) >= 12)


def hide_variable(name: str) -> None:
    """Makes its value a secret, in this process and in those that it starts."""
    listed = os.environ.get(LISTED, "").split()
    if name not in listed:
        os.environ[LISTED] = " ".join([*listed, name])
    _read_environment()


def scrub(text: str, kind: Kind = "any") -> str:
    """Returns `text` with each secret's reference, or `<hidden>`, in place of the secret."""
    return replace_secrets(text, lambda secret: _known.get(secret, HIDDEN), kind)


def scrub_bytes(content: bytes) -> bytes:
    return scrub(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def replace_secrets(text: str, replace: Callable[[str], str], kind: Kind) -> str:
    if len(os.environ) != _variables_read:  # as after load_dotenv
        _read_environment()
    if pattern := _pattern(kind, len(_known)):
        text = pattern.sub(lambda match: match["placeholder"] or replace(match[0]), text)
    return text if kind == "record" else replace_credentials(text, replace)


def replace_credentials(text: str, replace: Callable[[str], str]) -> str:
    """Finds those in a URL, or assigned to a secret's name, whether or not the job knows them."""

    def substitute(match: re.Match[str]) -> str:
        if not _is_credential(match):
            return match[0]
        return match[0].removesuffix(match["value"]) + replace(match["value"])

    return _ASSIGNED.sub(substitute, _IN_URL.sub(substitute, text))


def printable(text: str) -> str:
    """Escapes the characters that a terminal would act on, except newlines and tabs."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def filter_output() -> None:
    """Filters every log record and print of this process, the user's and the libraries' too."""
    _read_environment()
    factory = logging.getLogRecordFactory()
    if getattr(factory, "func", None) is not _filtered_record:
        logging.setLogRecordFactory(partial(_filtered_record, factory))
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is not getattr(sys, f"__{name}__"):  # a notebook's, or this has been done
            continue
        if stream is None:  # closed from the start, so a file of the run would get its number
            _discard(descriptor)
        else:
            stream.flush()
        filtered = io.TextIOWrapper(
            _FilteredStream(descriptor, "w", closefd=False),
            encoding=stream and stream.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        setattr(sys, name, filtered)


@contextmanager
def printing_messages() -> Iterator[None]:
    """What is printed inside is trainkeel's own, so its steps and names aren't short secrets."""
    token = _printing.set("message")
    try:
        yield
    finally:
        _printing.reset(token)


class _FilteredStream(io.FileIO):
    """It may be closed, as by `| head`, without changing how the job ends."""

    def write(self, data: Any) -> int:
        text = scrub(bytes(data).decode(errors="surrogateescape"), _printing.get())
        left = text.encode(errors="surrogateescape")
        try:
            while left:
                left = left[super().write(left) or 0 :]
        except OSError:  # the reader has gone, or the terminal, or the disk is full
            _discard(self.fileno())
        return len(data)


def _discard(descriptor: int) -> None:
    if (nowhere := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)


def _filtered_record(
    make: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any
) -> logging.LogRecord:
    record = make(*args, **kwargs)
    try:
        message = record.getMessage()
    except Exception:  # a bad format, which a handler will report
        return record
    ours = str(record.name).startswith("trainkeel.")
    plain = message if ours else re.sub(r"\x1b\[[0-9;]*m", "", message)  # a library's colors
    if (filtered := printable(scrub(plain, "message" if ours else "any"))) != message:
        record.msg, record.args = filtered, ()
    if record.exc_info:
        lines = traceback.format_exception(*record.exc_info)
        record.exc_text = printable(scrub("".join(lines))).rstrip()
    return record


def _read_environment() -> None:
    global _variables_read
    environment = dict(os.environ)
    listed = environment.get(LISTED, "").split()
    for name, value in environment.items():
        is_setting = len(value) < 3 or value.lower() in ("true", "false", "yes", "off", "none")
        if name in listed or (
            is_secret_value(name, value) and not is_setting and not _is_a_path(value)
        ):
            _remember(value, f"${{oc.env:{name}}}")
            for part in re.split(r"\r?\n|^(?:Bearer|Basic) ", value):
                if part and not _is_plain(part):
                    _remember(part, HIDDEN)
        if "://" in value or name in listed:
            replace_credentials(value, lambda part: _remember(part, HIDDEN))
    _variables_read = len(environment)


def _remember(secret: str, shown: str) -> str:
    raw = os.fsencode(secret)
    escaped = repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", "''")
    for spelling in (secret.strip(), *escaped, quote(raw, safe=""), quote_plus(raw), secret):
        if spelling.strip():
            _known.setdefault(spelling, shown)
    return shown


@cache
def _pattern(kind: Kind, known: int) -> re.Pattern[str] | None:
    """Matches the secrets that `kind` of text is searched for. `known` only keys the cache."""
    found = []
    for secret in sorted(_known.copy(), key=len, reverse=True):
        number = _NUMBER.fullmatch(secret)
        ordinary = number or secret.isalpha() or (len(secret) < 6 and _is_plain(secret))
        if kind == "record" and (len(secret) < 12 or number or _WORD.fullmatch(secret)):
            continue
        if kind == "message" and len(secret) < 6 and _is_plain(secret):
            continue
        text = re.escape(secret)
        if number:  # and not a part of 0.25, 1,000, 10:30 or 7/40
            text = rf"(?<!\d[.,:/]){text}(?![.,:/]\d)"
        found.append(rf"(?<![^\W_]){text}(?![^\W_])" if ordinary and len(secret) < 12 else text)
    return re.compile("|".join([f"(?P<placeholder>{_PLACEHOLDER})", *found])) if found else None


def _is_credential(match: re.Match[str]) -> bool:
    name, value = match["name"], match["value"]
    if re.search(r"\$\{|<hidden>", match[0]):
        return False
    if match.re is _IN_URL:
        return bool(name) or not _is_plain(value)
    in_shell = name.isupper() and f"{name}=" in match[0]
    in_quotes = match[0].removesuffix(value).endswith(("'", '"'))
    if in_shell or (in_quotes and name.lower() not in ("token", "key")):
        return is_secret_value(name, value)
    in_query = match.string.endswith(("?", "&"), 0, match.start())
    if re.search(r"(^|_)sig(nature)?$|^key$", _snake_case(name)):  # elsewhere, ordinary words
        return in_query and not _is_plain(value)
    return is_secret(name) and not _is_plain(value)


def _is_plain(value: str) -> bool:
    """Whether it is a number, or reads as words, as `layer1.conv_2` does."""
    return bool(_NUMBER.fullmatch(value)) or all(map(_WORD.fullmatch, re.split(r"[\W_]+", value)))


def _is_a_path(value: str) -> bool:
    return os.path.isabs(value) and os.path.exists(value)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
