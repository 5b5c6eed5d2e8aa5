"""llguidance's errors, in words for the user."""

import re

NO_TEXT = "no text that this model can write satisfies it"
TOO_COSTLY = "it is too complex to enforce"
_REWORDED = {
    "too many expressions": TOO_COSTLY,
    "too many states": TOO_COSTLY,
    "lexer precomputation": TOO_COSTLY,
    "Current row has": TOO_COSTLY,
    "fuel exhausted": TOO_COSTLY,
    "too big (limit": TOO_COSTLY,
    "grammar.symbols.len()": TOO_COSTLY,
    "NoExtensionBias": NO_TEXT,
}


def reason(error: str) -> str:
    """One line of llguidance's message, without its quotation of a grammar that we wrote."""
    for sign, reworded in _REWORDED.items():
        if sign in error:
            return reworded
    lines = [line for line in error.splitlines() if not re.match(r"\s*(\d* \||\^+$)|<", line)]
    line = re.sub(r"at \d+\(\d+\): ", "", " ".join(" ".join(lines).split())).rstrip(" .^")
    return line if len(line) < 300 else f"{line[:100]} ... {line[-150:]}"
