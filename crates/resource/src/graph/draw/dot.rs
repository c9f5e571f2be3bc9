// SPDX-License-Identifier: MPL-2.0
//! A graph in Graphviz's DOT language.

use std::fmt::{self, Display, Formatter};

use ferroflux_format::text;

use super::{UsageMarks, labels_of, size_of};
use crate::graph::{CONTAINMENT, Graph, Place};

impl Graph {
    /// One subsystem, or all, as DOT. Vertices in use are filled, and edges other than containment are dashed.
    pub fn dot<'a>(&'a self, subsystem: Option<&'a str>, usage: &'a UsageMarks) -> impl Display + 'a {
        let subsystems = subsystem.map_or_else(|| self.subsystems(), |only| vec![only]);
        let is_linked = |place, name| {
            self.parents(place, name)
                .chain(self.children(place, name))
                .next()
                .is_some()
        };
        fmt::from_fn(move |out| {
            writeln!(out, "digraph resources {{\n  rankdir=LR;\n  node [shape=box];")?;
            for place in self
                .places()
                .filter(|&place| subsystem.is_none_or(|name| is_linked(place, name)))
            {
                self.write_vertex(place, usage, out)?;
                for name in &subsystems {
                    self.write_edges_to(place, name, out)?;
                }
            }
            writeln!(out, "}}")
        })
    }

    fn write_vertex(&self, place: Place, usage: &UsageMarks, out: &mut Formatter) -> fmt::Result {
        let pool = self.pool(place);
        let mut label = vec![pool.name().into_owned()];
        label.extend(size_of(pool).into_iter().chain(labels_of(pool)));
        if let (Some(rank), None) = (self.rank(place), place.part) {
            label.extend(usage.notes_on(rank).map(String::from));
        }
        let idle = usage.busy(self, place).is_empty() && usage.taken(self, place) == 0;
        let style = if idle { "" } else { ", style=filled" };
        writeln!(
            out,
            "  {} [label={}{style}];",
            quoted(&self.key(place)),
            quoted(&label.join(", "))
        )
    }

    fn write_edges_to(&self, place: Place, subsystem: &str, out: &mut Formatter) -> fmt::Result {
        for above in self.parents(place, subsystem) {
            write!(out, "  {} -> {}", quoted(&self.key(above)), quoted(&self.key(place)))?;
            match subsystem {
                CONTAINMENT => writeln!(out, ";"),
                other => writeln!(out, " [label={}, style=dashed];", quoted(other)),
            }?;
        }
        Ok(())
    }
}

fn quoted(label: &str) -> String {
    format!("\"{}\"", text::escape(label).replace('\\', "\\\\").replace('"', "\\\""))
}
