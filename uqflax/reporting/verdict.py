"""The verdict as text for the terminal."""

import textwrap

from uqflax.diagnostics.verdict import Verdict

MOST_LINES = 5  # of failures, and of advice


def verdict_text(verdict: Verdict) -> str:
    """The status and its sentence, then the other checks that failed, then the advice."""
    lines = [f"Verdict: {verdict.status}", paragraph(verdict.sentence)]
    for label, sentences in ("Also", verdict.further_failures), ("Advice", verdict.advice):
        lines += [paragraph(sentence, label) for sentence in sentences[:MOST_LINES]]
        if len(sentences) > MOST_LINES:
            lines.append(paragraph(f"{len(sentences) - MOST_LINES:,} more, in the JSON.", label))
    return "\n".join(lines)


def paragraph(text: str, label: str = "") -> str:
    """Text wrapped under a heading, after an optional label."""
    lead = f"  {label:10}" if label else "  "
    return textwrap.fill(
        text,
        100,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
