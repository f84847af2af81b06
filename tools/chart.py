"""Draws the manual's chart: a pair of bars for each figure that the peer has too."""

from html import escape

LABELS, BARS, ROW, TOP = 230, 400, 38, 34  # pixels
COLOURS = {"Outrider": "#1f6feb", "llama.cpp": "#9aa4af"}

Bar = tuple[float, str]  # a value, and the words beside it


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="13" fill="{colour}"/>'


def draw(rows: list[tuple[str, list[Bar]]]) -> str:
    shapes = [text(LABELS - 10, 19, "tok/s; each pair has its own scale", "end")]
    for place, (name, colour) in enumerate(COLOURS.items()):
        shapes += [bar(LABELS + 100 * place, 8, 13, colour), text(LABELS + 100 * place + 18, 19, name)]
    for index, (case, pair) in enumerate(rows):
        top = TOP + index * ROW
        shapes.append(text(LABELS - 10, top + 18, case, "end"))
        for place, ((value, words), colour) in enumerate(zip(pair, COLOURS.values(), strict=True)):
            width = BARS * value / max(pair)[0]
            shapes.append(bar(LABELS, top + 15 * place, width, colour))
            shapes.append(text(LABELS + width + 5, top + 15 * place + 11, words))
    size = f'width="{LABELS + BARS + 110}" height="{TOP + len(rows) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
