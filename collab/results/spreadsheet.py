"""A table as CSV that a spreadsheet opens without changing or running any of its labels."""

import csv
import io
import math
import re
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)"
)
# Quotation marks do not protect these: a spreadsheet looks at what is inside them.
_NOT_TAKEN_AS_TEXT = re.compile(
    r"[\t\r\n'].*|\s*[-=+@#\uff0d\uff1d\uff0b\uff20].*"  # formulas, errors such as #N/A
    r"|\s*(true|false)\s*"
    rf"|(?=.*\d)([\d\s.,:/%()$€£¥+-]|(?<=[\d.])[et](?=[-+\d])|[ap]m|{_MONTH})+",  # 007, 1e-3, 1/32
    re.IGNORECASE | re.DOTALL,
)


def _cell(value: Any) -> Any:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, Real | np.bool_) and value != -math.inf:
        return value if value == value else ""
    if isinstance(value, pd.Timestamp):
        return str(value)
    text = str(value)
    return f"'{text}" if _NOT_TAKEN_AS_TEXT.fullmatch(text) else text


def to_csv(table: pd.DataFrame) -> bytes:
    """Text that would be taken for a formula, a number or a date gets an apostrophe in front."""
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_cell(str(name)) for name in table.columns)
    writer.writerows(map(_cell, row) for row in table.itertuples(index=False, name=None))
    # Without the byte order mark, Excel shows "µs" as "Âµs".
    return file.getvalue().encode("utf-8-sig", errors="replace")
