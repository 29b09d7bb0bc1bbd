"""Rewards for task=grpo: functions of a completion's text and its prompt's record in the file."""

import re
from decimal import Decimal
from typing import Any

from trainkeel import UsageError

NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def right_number(completion: str, record: dict[str, Any], field: str = "answer") -> float:
    """Returns 1 if the completion's last number is the last number in `field`, and else 0."""
    expected = _last_number(str(record.get(field)))
    if expected is None:
        raise UsageError(
            f"task.reward needs a number in the field {field} of {record!r:.200}. Name another "
            "with +task.reward.field=NAME, or your own function with task.reward._target_."
        )
    return float(_last_number(completion) == expected)


def _last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
