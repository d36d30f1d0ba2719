"""Laying out an item's neighbours in the graphs, around the item at (0, 0)."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.vocabulary import UNKNOWN

Neighbours = dict[str, dict[str, float]]  # for each path, the weight of each neighbour
Coordinates = list[tuple[int, int]]

_ROW_HEIGHT = 46
_ARC_X_OFFSET, _ARC_CURVATURE = 190, 45
_COLUMN_X_OFFSET = 92
_EDGE_SPACING = 7


class Edge(NamedTuple):
    path: int  # an index into `NeighbourDiagram.paths`
    weight: float
    width: float
    svg_path: str  # SVG path data


class Vertex(NamedTuple):
    item_id: str
    x: int
    y: int
    edges: list[Edge]


class NeighbourDiagram(NamedTuple):
    paths: list[str]
    vertices: list[Vertex]
    height: int


def get_neighbours(snapshot: Snapshot, item_id: str) -> Neighbours:
    """Return the neighbours of `item_id` by path, or {} if `snapshot` has none for it."""
    if (row := int(snapshot.items.get_rows([item_id])[0])) == UNKNOWN:
        return {}
    by_path = {}
    for name in sorted(snapshot.neighbours):
        match name.split("/"):
            case [path, "rows"]:
                rows = snapshot.neighbours[name][row].tolist()
                weights = snapshot.neighbours[f"{path}/weights"][row].tolist()
                by_path[path] = {
                    snapshot.items.get_id(neighbour): weight
                    for neighbour, weight in zip(rows, weights, strict=True)
                    if neighbour != UNKNOWN
                }
    return by_path


def build_diagram(
    neighbours: Neighbours, visible_ids: Collection[str], layout: Callable[[int], Coordinates]
) -> NeighbourDiagram | None:
    """Lay out the `neighbours` that are in `visible_ids`. Return None if there are none."""
    paths = [path for path, weights in neighbours.items() if any(i in visible_ids for i in weights)]
    if not paths:
        return None
    # A neighbour on several paths is one vertex, with one edge per path.
    edges_by_item: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    for path_index, path in enumerate(paths):
        max_weight = max(neighbours[path].values())
        for item_id, weight in neighbours[path].items():
            if item_id in visible_ids:
                edges_by_item[item_id].append((path_index, weight, 1 + 4 * weight / max_weight))

    coordinates = layout(len(edges_by_item))
    vertices = []
    for (item_id, item_edges), (x, y) in zip(edges_by_item.items(), coordinates, strict=True):
        edges = [
            Edge(
                *edge_fields,
                _build_svg_path(x, y, _EDGE_SPACING * (index - (len(item_edges) - 1) / 2)),
            )
            for index, edge_fields in enumerate(item_edges)
        ]
        vertices.append(Vertex(item_id, x, y, edges))
    return NeighbourDiagram(paths, vertices, 2 * (max(y for _, y in coordinates) + _ROW_HEIGHT))


def compute_arc_layout(count: int) -> Coordinates:
    """Return `count` points, down an arc on the right and then one on the left."""
    coordinates = []
    for side, size in ((1, count - count // 2), (-1, count // 2)):
        for index in range(size):
            center_offset = index - (size - 1) / 2
            x = _ARC_X_OFFSET - _ARC_CURVATURE * (2 * center_offset / size) ** 2
            coordinates.append((round(side * x), round(center_offset * _ROW_HEIGHT)))
    return coordinates


def compute_column_layout(count: int) -> Coordinates:
    """Return `count` points in one column, for a narrow screen."""
    return [
        (_COLUMN_X_OFFSET, round((row - (count - 1) / 2) * _ROW_HEIGHT)) for row in range(count)
    ]


def _build_svg_path(x: int, y: int, y_offset: float) -> str:
    return f"M0 {y_offset} C{x / 2} {y_offset} {x / 2} {y + y_offset} {x} {y + y_offset}"
