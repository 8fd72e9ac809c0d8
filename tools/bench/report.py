"""The table and the chart."""

from pathlib import Path

from timing import Row


def ratio(row: Row) -> float:
    return row.ours[0] / row.theirs[0] if row.theirs else row.ours[0]


def _figures(pair: tuple[float, float] | None, unit: str) -> str:
    if pair is None:
        return ""
    best, median = (f"{value:,.0f}" if value >= 10 or unit != "ms" else f"{value:.1f}" for value in pair)
    return f"{best} / {median} ms" if unit == "ms" else f"{best} {unit}"


def _cells(row: Row) -> list[str]:
    shown = f"{ratio(row):.{4 if row.unit == 'kB' else 2}f}" if row.theirs else ""
    return [row.work, _figures(row.ours, row.unit), row.peer, _figures(row.theirs, row.unit), shown]


def _line(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def table(rows: list[Row]) -> str:
    lines = ["| Work | Ours | Peer | Theirs | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
    for row in rows:
        target = ""
        if row.target is not None:
            verdict = "met" if ratio(row) <= row.target else "**missed**"
            target = f"{row.target:g}{'' if row.theirs else ' ' + row.unit}, {verdict}"
        lines.append(_line([*_cells(row), target]))
    return "\n".join(lines)


def update(page: Path, rows: list[Row]) -> None:
    """The page chooses its rows: each one that names a work and a peer gets the new figures."""
    measured = {(row.work, row.peer): _cells(row) for row in rows}
    lines, ratios = page.read_text("utf-8").splitlines(), {}
    for at, line in enumerate(lines):
        if len(cells := [cell.strip() for cell in line.split("|")[1:-1]]) == 5:
            cells = measured.get((cells[0], cells[2]), cells)
            lines[at] = _line(cells) if cells[0] != "---" else line
            if cells[3].endswith(" ms"):
                ratios[f"{cells[0].replace('`', '')}, against {cells[2]}"] = float(cells[4])
    page.write_text("\n".join(lines) + "\n", "utf-8")
    _chart(dict(reversed(ratios.items())), page.with_suffix(".svg"))


def _chart(ratios: dict[str, float], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.3 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["#2a7ab0" if value <= 1 else "#c9822b" for value in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Our time / the peer's time (shorter is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.01)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
