"""Numbers as text, and text into a page."""

import math
import re


def figure(value):
    """Three digits, or all before the point."""
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0)}f}"


def duration(seconds):
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e3)) if seconds * pair[1] >= 1), ("µs", 1e6))
    return f"{figure(seconds * scale)} {unit}"


def times(ratio):
    return f"{ratio:,.{0 if ratio >= 20 else 1 if ratio >= 3 else 2}f}x"


def table(head, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])


def fill(page, section, content):
    """Replace what the page has between `<!-- section -->` and the next `<!-- end -->`."""
    pattern = rf"(?s)(<!-- {section} -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(pattern, lambda match: f"{match[1]}\n{content}\n\n{match[2]}", page.read_text()))
