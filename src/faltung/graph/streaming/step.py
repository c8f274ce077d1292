"""One push as a graph: from a chunk and the halos to the new outputs and the new halos."""

import math
from dataclasses import replace

import numpy as np

from faltung.core.chain import Chain
from faltung.core.dtypes import DType
from faltung.core.symbolic import Index, maximum
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.nodes import Input, Map, Node, Shape
from faltung.graph.shapes import image_order
from faltung.graph.streaming.paces import Pace
from faltung.graph.streaming.schedule import Member, Schedule


def halo_size(schedule: Schedule) -> int:
    """All halos lie in one flat array. Before the first sample they hold nothing that is read."""
    return sum(math.prod(_halo_shape(node, member)) for node, member in schedule.members.items())


def _halo_shape(node: Node, member: Member) -> Shape:
    return shapes.with_size(node.shape, member.axis, member.halo)


def _converted(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else Map((node,), node.shape, Chain(), dtype=dtype)


def build_step(
    schedule: Schedule, ended: bool, graph: Graph, chunk: Node, halos: Node, position: np.ndarray
) -> list[Node]:
    """`position` holds the number of samples before the chunk."""
    members, samples = schedule.members, position.item()
    (time,) = (member.axis for node, member in members.items() if isinstance(node, Input))
    done, due = schedule.counts(samples), schedule.counts(samples + chunk.shape[time], ended)
    held: dict[Node, Node] = {}
    kept, offset = [graph.narrow(halos, 0, 0, 0)], 0

    def part(source: Node, first: Index, stop: Index) -> Node:
        member = members[source]
        return graph.narrow(held[source], member.axis, first - done[source] + member.halo, stop - first)

    def outputs(node: Node, member: Member) -> Node:
        shape, inputs = shapes.with_size(node.shape, member.axis, due[node] - done[node]), list(node.inputs)
        if not shape[member.axis]:
            return graph.expand(np.zeros((), node.dtype), shapes.with_size(shape, member.axis, 0))
        firsts = {at: maximum(pace.first(done[node], due[source]), 0) for at, (source, pace) in member.feeds.items()}
        for at, (source, pace) in member.feeds.items():
            inputs[at] = part(source, firsts[at], due[node if type(pace) is Pace else source])
        at, (_, pace) = next(iter(member.feeds.items()))
        return pace.remade(graph, replace(node, inputs=tuple(inputs), shape=shape), firsts[at], done[node], ended)

    for node, member in members.items():
        held[node] = new = chunk if isinstance(node, Input) else outputs(node, member)
        if member.halo:
            order, shape = image_order(node), _halo_shape(node, member)
            flat = graph.narrow(halos, 0, offset, math.prod(shape))
            halo = graph.permute(graph.reshape(flat, [shape[axis] for axis in order]), shapes.inverse(order))
            held[node], offset = (
                graph.concat([_converted(halo, node.dtype), new], member.axis),
                offset + math.prod(shape),
            )
            tail = graph.narrow(held[node], member.axis, new.shape[member.axis], member.halo)
            kept.append(graph.reshape(graph.permute(_converted(tail, halos.dtype), order), flat.shape))
    return [new] if ended else [new, graph.concat(kept, 0)]
