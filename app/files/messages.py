"""Error messages that refer to import options, which each interface spells in its own way.

A message is a template string with `ImportOption` values, such as
`t"use {ImportOption('time_format', 'unix')}"`. It stays a template until an interface renders it.
"""

import re
from collections.abc import Callable
from string.templatelib import Template, convert
from typing import NamedTuple

from pgcn.errors import UserError


class ImportOption(NamedTuple):
    """A reference to an import option in a message.

    Attributes:
        name: The option of `pgcn import`, in snake case.
        value: The suggested value, True for a switch, or None to name only the option. `columns`
            takes a column name by field, or all column names in order.
    """

    name: str
    value: str | bool | dict[str, str] | list[str] | None = None


type Message = str | Template
type OptionFormatter = Callable[[ImportOption], str]


class MessageError(Exception):
    """An error whose `message` may refer to options. `str` spells them as on the command line."""

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        return render_message(self.message, format_cli_option)


class SourceError(MessageError, UserError):
    """A file or a table cannot be imported."""


class DecodeError(MessageError, ValueError):
    """A cell cannot be decoded."""


def get_message(error: Exception) -> Message:
    """Return the message of any exception, with its options not yet rendered."""
    return error.message if isinstance(error, MessageError) else str(error)


def render_message(message: Message, format_option: OptionFormatter) -> str:
    """Render `message` and any nested templates, spelling each option with `format_option`."""
    if isinstance(message, str):
        return message
    parts = []
    for part in message:
        if isinstance(part, str):
            parts.append(part)
        elif isinstance(part.value, ImportOption):
            parts.append(format_option(part.value))
        elif isinstance(part.value, Template):
            parts.append(render_message(part.value, format_option))
        else:
            parts.append(format(convert(part.value, part.conversion), part.format_spec))
    return "".join(parts)


def format_cli_option(option: ImportOption) -> str:
    """Spell `option` as an argument of `pgcn import`, such as `--time-format unix`."""
    flag = f"--{option.name.replace('_', '-')}"
    match option:
        case ImportOption("skip_bad", True):
            return f"{flag} FILE"
        case ImportOption(_, None | True):
            return flag
    return f"{flag} {format_option_value(option, _quote_argument)}"


def format_option_value(option: ImportOption, quote: Callable[[str], str] = str) -> str:
    """Format the value of `option` as the text that `Source` takes, with `quote` on each name."""
    if isinstance(option.value, dict):
        return ",".join(f"{field}={quote(name)}" for field, name in option.value.items())
    if isinstance(option.value, list):
        return ",".join(map(quote, option.value))
    return quote(str(option.value))


def _quote_argument(text: str) -> str:
    return text if re.fullmatch(r"[\w%…-]*", text) else repr(text)
