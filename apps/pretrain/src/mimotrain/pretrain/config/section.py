"""What the sections of a config share: strictness, counts, and lengths in any unit."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

UNITS = ("iters", "samples", "tokens")


def in_any_unit(stem: str) -> tuple[str, ...]:
    """Returns the keys that give one length in different units, of which a config takes one."""
    return tuple(f"{stem}_{unit}" for unit in UNITS)


def _scientific(value: object) -> object:
    # Through Decimal, because a float would round a large count.
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        return Decimal(value)
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_scientific)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(_scientific)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def length(self, stem: str) -> tuple[str, int] | None:
        """Returns the unit and amount of `STEM_iters`, `STEM_samples` or `STEM_tokens`, whichever is set."""
        given = [(unit, amount) for unit in UNITS if (amount := getattr(self, f"{stem}_{unit}")) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(f'{stem}_{unit}' for unit, _ in given)} give the same length: keep one")
        return given[0] if given else None
