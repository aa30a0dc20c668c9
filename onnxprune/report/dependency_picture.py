"""The dependency graph as an SVG picture: a row for each layer, and a line for each group."""

import heapq
from xml.etree.ElementTree import Element, tostring

import networkx as nx

from onnxprune.report.charts import SVG
from onnxprune.report.document import element
from onnxprune.report.text import printable

ROW, LANE, CHARACTER, MARGIN, RADIUS = 18, 16, 7.3, 12, 4
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#a07400", "#6a3d9a")
FROZEN = "#767676"
LEGEND = "Each line is a group of channels, which ● writes and ○ reads. A dashed one is frozen."
LEGEND_ROWS = 2


def dependency_picture(graph: nx.DiGraph) -> str:
    """`graph` is a `ChannelGraph.to_networkx()`."""
    layers = [name for name, kind in graph.nodes(data="kind") if kind == "layer"]
    row_of = {name: row for row, name in enumerate(layers, LEGEND_ROWS)}
    spans = {
        name: (min(rows), max(rows))
        for name, kind in graph.nodes(data="kind")
        if kind == "group" and (rows := [row_of[x] for x in nx.all_neighbors(graph, name)])
    }
    lanes = _lanes(spans)
    colours = {
        name: FROZEN if graph.nodes[name]["frozen"] else COLOURS[index % len(COLOURS)]
        for index, name in enumerate(lanes)
    }
    left = MARGIN + CHARACTER * max((len(printable(name)) for name in layers), default=0)
    right = left + LANE * (max(lanes.values(), default=0) + 2)
    notes = {layer: _note(graph, layer) for layer in layers}
    longest = max((sum(len(text) for _, text in note) for note in notes.values()), default=0)
    width = round(max(right + CHARACTER * longest, CHARACTER * len(LEGEND)) + 2 * MARGIN)
    height = ROW * (len(layers) + LEGEND_ROWS + 1)

    parts = [element("rect", width=width, height=height, fill="white"), _text(MARGIN, 0, LEGEND)]
    for layer, row in row_of.items():
        if row % 2:
            parts += [element("rect", y=_y(row) - ROW / 2, width=width, height=ROW, fill="#f3f3f3")]
        spans_of_note = (element("tspan", text, fill=colours[g]) for g, text in notes[layer])
        parts += [_text(left, row, layer, text_anchor="end"), _text(right, row, *spans_of_note)]
    for group, lane in lanes.items():
        x, (first, last) = left + LANE * (lane + 1), spans[group]
        dashes = "3 3" if graph.nodes[group]["frozen"] else "none"
        line = element("line", x1=x, x2=x, y1=_y(first), y2=_y(last), stroke_dasharray=dashes)
        dots = [(layer, RADIUS, "white") for layer in graph.successors(group)]
        for layer in graph.predecessors(group):
            dots.append((layer, 1 if graph.has_edge(group, layer) else RADIUS, colours[group]))
        circles = (element("circle", cx=x, cy=_y(row_of[at]), r=r, fill=f) for at, r, f in dots)
        title = element("title", group)
        parts.append(element("g", title, line, *circles, stroke=colours[group], stroke_width=2))
    style = {"font_family": "monospace", "font_size": 12}
    svg = element("svg", *parts, xmlns=SVG, width=width, height=height, **style)
    return tostring(svg, encoding="unicode") + "\n"


def _lanes(spans: dict[str, tuple[int, int]]) -> dict[str, int]:
    """The leftmost column that is free over all of a group's rows."""
    lanes: dict[str, int] = {}
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for name, (first, last) in sorted(spans.items(), key=lambda item: item[1]):
        while busy and busy[0][0] < first:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes[name] = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (last, lanes[name]))
    return lanes


def _note(graph: nx.DiGraph, layer: str) -> list[tuple[str, str]]:
    """A few words on each group that this layer is the first to write."""
    note = []
    for group in graph.successors(layer):
        facts = graph.nodes[group]
        if next(graph.predecessors(group)) == layer:
            units = f"{facts['units']} unit" + "s" * (facts["units"] > 1)
            because = f", frozen: {facts['frozen']}" if facts["frozen"] else ""
            note.append((group, printable(f"{units}{because}. ")))
    return note


def _y(row: int) -> int:
    return ROW * (row + 1)


def _text(x: float, row: int, *content: object, **style: object) -> Element:
    return element("text", *content, x=x, y=_y(row) + RADIUS, **style)
