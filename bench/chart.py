"""A bar chart in SVG."""

from html import escape

COLORS = ["#0e7384", "#a8b3bd", "#d08a2e", "#7a5ea8", "#5b9150"]
WIDTH = 760
LEFT = 120
LONGEST = 560
BAR = 13
GAP = 12
TOP = 62


def draw(names: list[str], rows: dict[str, dict[str, float]]) -> str:
    """Each row is scaled to its own longest bar."""
    colors = {name: COLORS[index % len(COLORS)] for index, name in enumerate(names)}
    parts = [
        text(
            12,
            22,
            "Messages per CPU-second. Longer is better, and each row has its own scale.",
            'font-weight="600"',
        )
    ]
    for index, name in enumerate(names):
        parts += [bar(LEFT + 110 * index, 34, BAR, colors[name]), text(LEFT + 110 * index + 18, 44, name)]
    y = TOP
    for title, values in rows.items():
        parts.append(text(LEFT - 8, y + BAR * len(values) // 2 + 4, title, 'text-anchor="end"'))
        for name, value in values.items():
            length = LONGEST * value / max(values.values())
            label = f"{float(f'{value:.3g}'):,.0f}"
            parts += [
                bar(LEFT, y, length, colors[name]),
                text(LEFT + length + 5, y + 10, label, 'font-size="11"'),
            ]
            y += BAR
        y += GAP
    size = f'viewBox="0 0 {WIDTH} {y}" width="{WIDTH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect width="{WIDTH}" height="{y}" fill="#fff"/>', *parts, "</svg>\n"])


def bar(x: float, y: float, length: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 1}" fill="{color}"/>'


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {more}>{escape(words)}</text>'
