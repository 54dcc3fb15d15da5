"""A result, and results as a table."""

import statistics
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]


def row(name: str, target: str, met: bool, **figures: Any) -> Row:
    """A figure's name ends in its unit. It is a number, a text, or what `spread` gives."""
    return {"name": name, **figures, "target": target, "met": bool(met)}


def spread(samples: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def table(rows: Sequence[Row]) -> str:
    lines = []
    for each in rows:
        figures = {name: value for name, value in each.items() if name not in ("name", "target", "met")}
        lines.append(f"{'met' if each['met'] else 'MISSED':8}{each['name']}: {each['target']}")
        lines += [f"{'':10}{name:38}{_shown(value)}" for name, value in figures.items()]
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{median:.4g} ({min:.4g} to {max:.4g})".format(**value)
    return f"{value:.5g}" if isinstance(value, float) else str(value)
