"""Values typed as text, where no type is declared for them."""

import math
import re
from typing import Any


def guess_value(text: str) -> Any:
    """The number, truth value or None that `text` spells; otherwise the text."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"[-+]?(0|[1-9]\d*(_\d+)*)", text):  # not 007, which is more likely a name
        return int(text)
    if re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", text):
        return float(text)
    return {".inf": math.inf, "-.inf": -math.inf}.get(text, text)
