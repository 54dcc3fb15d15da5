"""A result, and results as a table."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]


def row(name: str, target: str, met: bool, **figures: Any) -> Row:
    """A figure's name ends in its unit. It is a number, a text, or what `spread` gives."""
    return {"name": name, **figures, "target": target, "met": bool(met)}


def figures_row(name: str, **figures: Any) -> Row:
    """Figures that have no target, so there is none to meet or to miss."""
    return {"name": name, **figures, "target": None, "met": None}


def spread(samples: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def verdict(ours: Mapping[str, float], *peers: Mapping[str, float], are_rates: bool = False) -> str:
    """Our `spread` of times against the fastest peer's. Where two ranges overlap, their medians prove nothing."""
    below, above = ("slower", "faster") if are_rates else ("faster", "slower")
    each = {below if ours["max"] < peer["min"] else above if ours["min"] > peer["max"] else "draw" for peer in peers}
    return next(word for word in ("slower", "draw", "faster") if word in each)


def summary(rows: Sequence[Row]) -> str:
    judged = [each["met"] for each in rows if each["target"] is not None]
    others = len(rows) - len(judged)
    return f"{sum(judged)} of {len(judged)} targets met" + f", and {others} of {len(rows)} rows have none" * (
        others > 0
    )


def table(rows: Sequence[Row]) -> str:
    lines = []
    for each in rows:
        figures = {name: value for name, value in each.items() if name not in ("name", "target", "met")}
        if each["target"] is None:
            lines.append(f"{'':8}{each['name']}")
        else:
            lines.append(f"{'met' if each['met'] else 'MISSED':8}{each['name']}: {each['target']}")
        lines += [f"{'':10}{name:38}{_shown(value)}" for name, value in figures.items()]
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{median:.4g} ({min:.4g} to {max:.4g})".format(**value)
    return f"{value:.5g}" if isinstance(value, float) else str(value)
