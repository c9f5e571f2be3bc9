// SPDX-License-Identifier: MPL-2.0
//! Builds a [`Machine`] from a graph. The cost grows with the number of nodes and of shapes, not of cores.

use std::sync::Arc;

use ferroflux_resource::graph::{self, PartId, Shape, VertexId};
use ferroflux_resource::{Children, Graph};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{Cell, CellLayout, CellReach, KindId, Kinds, Machine, MachineNode, Model, PoolCell, PoolSupply};
use crate::bits::{NodeSet, Span, spans_of};

impl Machine {
    pub fn new(graph: Arc<Graph>) -> Machine {
        let mut kinds = survey(&graph);
        let (above, cell_of) = lay_out_above(&graph, &mut kinds);
        let count = graph.nodes().len() as u32;
        let mut machine = Machine {
            graph: graph.clone(),
            kinds,
            nodes: Span::covering(0..count).collect(),
            out_of_service: NodeSet::none(count),
            models: Vec::new(),
            reaches: vec![CellReach::default(); above.cells.len()],
            above,
            cell_of,
            members: Vec::with_capacity(count as usize),
            mix: vec![SmallVec::new(); count.div_ceil(64) as usize],
            supplies: FxHashMap::default(),
        };
        machine.add_nodes(&graph);
        machine.find_contained_nodes(&graph);
        machine.follow_other_subsystems(&graph);
        machine.find_tangles();
        let pooled_above = machine.kinds.iter().filter(|(_, info)| info.above && info.is_pooled());
        machine.supplies = pooled_above
            .map(|(kind, _)| (kind, PoolSupply::new(&machine, kind)))
            .collect();
        machine
    }

    fn add_nodes(&mut self, graph: &Graph) {
        let mut models = FxHashMap::default();
        for (number, &(rank, id)) in (0..).zip(graph.nodes()) {
            let (vertex, span) = (graph.vertex(id), Span::of(number));
            let shape = vertex.node.as_ref().expect("a graph's list of nodes holds nodes").shape;
            let kind = self.kinds.intern(&vertex.pool.kind);
            let model = *models.entry((kind, shape)).or_insert_with(|| {
                self.models.push(model(kind, graph.shape(shape), &mut self.kinds));
                self.models.len() as u32 - 1
            });
            match self.mix[span.index()].iter_mut().find(|(known, _)| *known == model) {
                Some((_, mask)) => *mask |= span.mask,
                None => self.mix[span.index()].push((model, span.mask)),
            }
            let rack = vertex.parent.and_then(|parent| self.cell_of(parent));
            self.out_of_service.set(
                span,
                vertex.pool.is_down() || rack.is_some_and(|rack| !self.above.cell(rack).up),
            );
            self.members.push(MachineNode {
                rank,
                vertex: id,
                model,
                rack,
            });
        }
    }

    fn find_contained_nodes(&mut self, graph: &Graph) {
        for (span, node) in (0..).map(Span::of).zip(&self.members) {
            let containers = std::iter::successors(Some(node.vertex), |&vertex| graph.vertex(vertex).parent);
            for cell in containers.filter_map(|vertex| self.cell_of[vertex.0 as usize]) {
                let nodes = &mut self.reaches[cell as usize].nodes;
                match nodes.last_mut() {
                    Some(last) if last.word == span.word => last.mask |= span.mask,
                    _ => nodes.push(span),
                }
            }
        }
    }

    fn follow_other_subsystems(&mut self, graph: &Graph) {
        let suppliers: FxHashSet<_> = other_edges(graph)
            .filter_map(|(upper, _)| self.cell_of(upper))
            .collect();
        let found: Vec<_> = suppliers
            .into_iter()
            .map(|cell| (cell, self.served_by(graph, cell)))
            .collect();
        for (cell, served) in found {
            let reach = &mut self.reaches[cell as usize];
            reach.cells = served.cells;
            if reach.nodes.is_empty() {
                reach.nodes = served.nodes;
            }
        }
    }

    /// The cells that are below a cell in subsystems other than containment, which may have cycles.
    fn served_by(&self, graph: &Graph, top: u32) -> CellReach {
        let start = VertexId(self.above.cell(top).vertex);
        let (mut seen, mut pending) = (FxHashSet::from_iter([start]), vec![start]);
        let (mut nodes, mut cells) = (Vec::new(), Vec::new());
        while let Some(vertex) = pending.pop() {
            let edges = graph
                .edges_below(vertex.into())
                .filter(|edge| !edge.relation.is_containment());
            for lower in edges.map(|edge| edge.lower.vertex).filter(|&lower| seen.insert(lower)) {
                nodes.extend(graph.rank(lower.into()).and_then(|rank| self.node_at(rank)));
                if let Some(cell) = self.cell_of(lower) {
                    nodes.extend(self.reach(cell).nodes.iter().flat_map(|span| span.members()));
                    cells.push(cell);
                    pending.push(lower);
                }
            }
        }
        nodes.sort_unstable();
        cells.sort_unstable();
        cells.retain(|cell| !self.above.subtree(top).contains(cell));
        CellReach {
            nodes: spans_of(nodes),
            cells,
        }
    }

    fn find_tangles(&mut self) {
        let mut reached: FxHashMap<KindId, NodeSet> = FxHashMap::default();
        for (cell, reach) in self.above.cells.iter().zip(&self.reaches) {
            for &span in &reach.nodes {
                let nodes = reached
                    .entry(cell.kind)
                    .or_insert_with(|| NodeSet::none(self.members.len() as u32));
                self.kinds[cell.kind].tangled |= nodes.within(span).mask != 0;
                nodes.set(span, true);
            }
        }
    }
}

/// The upper and lower ends of the edges outside containment. A part stands for its node.
pub(super) fn other_edges(graph: &Graph) -> impl Iterator<Item = (VertexId, VertexId)> {
    let edges = graph.edges().iter().filter(|edge| !edge.relation.is_containment());
    edges.map(|edge| (edge.upper.vertex, edge.lower.vertex))
}

/// Finds every type of a graph, and how it is handed out.
fn survey(graph: &Graph) -> Kinds {
    let mut kinds = Kinds::default();
    for shape in graph.shapes() {
        for (id, part) in (0..).map(PartId).zip(shape.parts()) {
            let kind = kinds.observe(&part.pool, shape.inside(Some(id)).is_empty());
            kinds[kind].inside = true;
        }
    }
    let containers: FxHashSet<_> = graph.vertices().iter().filter_map(|vertex| vertex.parent).collect();
    let suppliers: FxHashSet<_> = other_edges(graph).map(|(upper, _)| upper).collect();
    for (id, vertex) in graph.vertex_ids().zip(graph.vertices()) {
        if vertex.node.is_some() {
            let kind = kinds.intern(&vertex.pool.kind);
            kinds[kind].is_node = true;
        } else {
            let kind = kinds.observe(&vertex.pool, !containers.contains(&id));
            kinds[kind].above = true;
            kinds[kind].nested |= suppliers.contains(&id);
        }
    }
    kinds
}

/// The cells and pools of a layout, as they are added in preorder.
#[derive(Default)]
struct LayoutBuilder {
    cells: Vec<Cell>,
    pools: Vec<PoolCell>,
}

impl LayoutBuilder {
    /// Adds a cell with nothing below it yet, and returns its number.
    fn open(&mut self, kind: KindId, id: Option<u32>, vertex: u32, up: bool) -> u32 {
        let cell = self.cells.len() as u32;
        self.cells.push(Cell {
            kind,
            id,
            vertex,
            end: cell + 1,
            up,
        });
        cell
    }

    /// Adds the cell of a vertex, and its pool if its kind is handed out in amounts.
    fn open_vertex(&mut self, pool: &graph::Pool, vertex: u32, up: bool, kinds: &mut Kinds) -> u32 {
        let kind = kinds.intern(&pool.kind);
        let cell = self.open(kind, pool.id.and_then(|id| id.try_into().ok()), vertex, up);
        if kinds[kind].is_pooled() {
            let grain = kinds[kind].worth(pool.unit()).unwrap_or(kinds[kind].grain);
            self.pools.push(PoolCell {
                cell,
                size: pool.size.min(u64::MAX / grain) * grain,
                grain,
            });
        }
        cell
    }

    /// Makes the cells that were added since `cell` its subtree.
    fn close(&mut self, cell: u32) {
        self.cells[cell as usize].end = self.cells.len() as u32;
    }

    fn add_parts(&mut self, shape: &Shape, container: Option<PartId>, up: bool, kinds: &mut Kinds) {
        for id in shape.contents(container) {
            let part = shape.part(id);
            let (kind, up) = (kinds.intern(&part.pool.kind), up && !part.pool.is_down());
            let mut last = None;
            if kind.is_child() {
                for child in part.ids.iter() {
                    last = Some(self.open(kind, Some(child), id.0, up));
                }
            } else {
                last = Some(self.open_vertex(&part.pool, id.0, up, kinds));
            }
            self.add_parts(shape, Some(id), up, kinds);
            if let Some(cell) = last {
                self.close(cell);
            }
        }
    }
}

fn model(kind: KindId, shape: &Shape, kinds: &mut Kinds) -> Model {
    let mut tree = LayoutBuilder::default();
    let node = tree.open(kind, None, u32::MAX, true);
    tree.add_parts(shape, None, true, kinds);
    tree.close(node);
    let layout = CellLayout::new(tree.cells, tree.pools);
    let mut children = Children::default();
    layout.list(layout.whole(), &mut children);
    let mut parts: Vec<_> = layout.cells[1..]
        .iter()
        .filter(|cell| cell.up)
        .map(|cell| PartId(cell.vertex))
        .collect();
    parts.dedup();
    Model {
        children,
        parts: parts
            .into_iter()
            .map(|part| (part, shape.part(part).pool.size))
            .collect(),
        layout,
    }
}

fn lay_out_above(graph: &Graph, kinds: &mut Kinds) -> (CellLayout, Vec<Option<u32>>) {
    struct Walk<'a> {
        graph: &'a Graph,
        contents: FxHashMap<Option<VertexId>, Vec<VertexId>>,
        tree: LayoutBuilder,
        cell_of: Vec<Option<u32>>,
    }

    fn descend(walk: &mut Walk, container: Option<VertexId>, up: bool, kinds: &mut Kinds) {
        for id in walk.contents.remove(&container).unwrap_or_default() {
            let pool = &walk.graph.vertex(id).pool;
            let up = up && !pool.is_down();
            let cell = walk.tree.open_vertex(pool, id.0, up, kinds);
            walk.cell_of[id.0 as usize] = Some(cell);
            descend(walk, Some(id), up, kinds);
            walk.tree.close(cell);
        }
    }

    let cell_of = vec![None; graph.vertices().len()];
    let mut walk = Walk {
        graph,
        contents: FxHashMap::default(),
        tree: LayoutBuilder::default(),
        cell_of,
    };
    for (id, vertex) in graph
        .vertex_ids()
        .zip(graph.vertices())
        .filter(|(_, vertex)| vertex.node.is_none())
    {
        walk.contents.entry(vertex.parent).or_default().push(id);
    }
    descend(&mut walk, None, true, kinds);
    (CellLayout::new(walk.tree.cells, walk.tree.pools), walk.cell_of)
}
