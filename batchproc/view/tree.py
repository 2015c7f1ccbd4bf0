"""Arranges a trace's spans and logs as a tree, in linear time and without recursion."""

from collections.abc import Container, Iterator
from operator import attrgetter

from msgspec import Struct

from batchproc.view.records import Note, Span


class Node(Struct, eq=False, gc=False):
    """A span, or the place of one that a child or a log names but that has not come."""

    id: bytes
    span: Span | None = None
    children: "list[Node]" = []
    logs: list[Note] = []
    in_cycle: bool = False  # it is drawn as a root, to break a cycle of parents


class Row(Struct, gc=False):
    node: Node
    parent: Span | None
    depth: int
    is_last: bool  # of its parent's children


def rows(spans: list[Span], logs: list[Note], left_out: Container[bytes]) -> Iterator[Row]:
    """Every span once, each below its parent and in order of start. Every log is on some row's node.

    A span whose parent is one of those *left_out* on purpose becomes a root.
    """
    nodes = [Node(span.id, span) for span in sorted(spans, key=attrgetter("start"))]
    by_id = {node.id: node for node in reversed(nodes) if node.id}
    roots: list[Node] = []
    missing: list[Node] = []

    def node_of(span_id: bytes) -> Node:
        if span_id not in by_id:
            missing.append(by_id.setdefault(span_id, Node(span_id)))
        return by_id[span_id]

    parents: dict[Node, Node] = {}
    for node in nodes:
        parent_id = node.span.parent_id if node.span else b""
        if not parent_id or (parent_id in left_out and parent_id not in by_id):
            roots.append(node)
        else:
            parent = parents[node] = node_of(parent_id)
            parent.children.append(node)
    for log in logs:
        node_of(log.span_id).logs.append(log)

    stack = [Row(root, None, 0, True) for root in reversed(roots + missing + _break_cycles(parents))]
    while stack:
        yield (row := stack.pop())
        children = row.node.children
        for child in reversed(children):
            stack.append(Row(child, row.node.span, row.depth + 1, child is children[-1]))


def _break_cycles(parents: dict[Node, Node]) -> list[Node]:
    """Detach one span of each cycle from its parent, and return those spans."""
    detached = []
    reached_from: dict[Node, Node] = {}
    for start in parents:
        node = start
        while node in parents and node not in reached_from:
            reached_from[node] = start
            node = parents[node]
        if reached_from.get(node) is start:
            parents[node].children.remove(node)
            node.in_cycle = True
            detached.append(node)
    return detached
