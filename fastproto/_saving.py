"""The format number that every saved model carries."""

from typing import Any

# Format 2 added each class's lows and highs to its moments, and keeps one scatter for a pooled
# model. `Moments` reads both formats, so a state from format 1 needs no change.
FORMAT = 2


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, **state}


def opened(state: dict[str, Any]) -> dict[str, Any]:
    """A saved state as today's format has it."""
    if state["format"] > FORMAT:
        raise ValueError(
            f"This model was saved in format {state['format']}, and this release of fastproto "
            f"reads formats up to {FORMAT}. Upgrade fastproto to open it."
        )
    return {key: value for key, value in state.items() if key != "format"}
