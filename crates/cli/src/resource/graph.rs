// SPDX-License-Identifier: MPL-2.0
//! `flux resource graph`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::Rank;
use ferroflux_resource::graph::{CONTAINMENT, UsageMarks};
use ferroflux_resource::{Graph, ResourceSet, Scheduling};
use ferroflux_sys::inventory::read_json;
use ferroflux_wire::Errno;
use ferroflux_wire::proto::resource::{GraphGet, SchedStatusGet, StatusGet};
use ferroflux_wire::proto::sched::GetPoolUsage;
use serde::Deserialize;

use super::filter::Targets;
use super::stream::print_json;
use crate::command::Run;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum GraphForm {
    /// A tree in which like nodes share a line
    Tree,
    /// Graphviz
    Dot,
    /// JSON Graph Format (RFC 40)
    Jgf,
}

/// Draw the machine with what is in use, or write its graph
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux resource graph\n  flux resource graph -i node0 --format=dot | dot -Tsvg >node0.svg"
)]
pub struct Draw {
    /// The form of the output
    #[arg(short = 'o', long, value_name = "FORMAT", default_value = "tree")]
    format: GraphForm,
    /// Only these ranks or hosts, and what serves them
    #[arg(short, long, value_name = "TARGETS")]
    include: Option<Targets>,
    /// Draw this subsystem, such as power [default: containment for a tree, all for DOT]
    #[arg(short, long, value_name = "NAME")]
    subsystem: Option<String>,
    /// Read an R or JGF file, and ask no instance
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
}

impl Run for Draw {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        ensure!(
            self.format != GraphForm::Jgf || self.subsystem.is_none(),
            "JGF always has every subsystem"
        );
        let (mut graph, usage) = match &self.from {
            Some(path) => (read_graph(path)?, UsageMarks::default()),
            None => fetch()?,
        };
        if let Some(targets) = &self.include {
            let all = graph.execution();
            graph = graph.fit(&all.restrict(&targets.among(&all)))?;
        }
        let (subsystem, known) = (self.subsystem.as_deref(), graph.subsystems());
        if let Some(name) = subsystem {
            ensure!(
                known.contains(&name),
                "there is no subsystem {name}: the graph has {}",
                known.join(", ")
            );
        }
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout());
        match self.format {
            GraphForm::Tree => write!(out, "{}", graph.tree(subsystem.unwrap_or(CONTAINMENT), &usage))?,
            GraphForm::Dot => write!(out, "{}", graph.dot(subsystem, &usage))?,
            GraphForm::Jgf => {
                return print_json(&Scheduling {
                    graph: Some(graph.clone()),
                    ..Scheduling::default()
                });
            }
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

fn fetch() -> Result<(Arc<Graph>, UsageMarks)> {
    let mut flux = Client::connect()?;
    let graph = flux.call_to(Rank::LEADER, &GraphGet)?.graph;
    let allocated = flux.call_to(Rank::LEADER, &SchedStatusGet)?.allocated;
    let status = flux.call_to(Rank::LEADER, &StatusGet)?;
    let pools = match flux.call_to(Rank::LEADER, &GetPoolUsage) {
        Err(error) if error.errno == Errno::ENOSYS => Default::default(),
        usage => usage?.pools,
    };
    let mut notes = vec![("excluded".into(), status.exclude), ("offline".into(), status.offline)];
    notes.push(("torpid".into(), status.torpid));
    notes.extend(status.drain.into_iter().map(|(ranks, drained)| {
        if drained.reason.is_empty() {
            ("drained".into(), ranks)
        } else {
            (format!("drained: {}", drained.reason), ranks)
        }
    }));
    Ok((
        graph,
        UsageMarks {
            allocated,
            pools,
            notes,
        },
    ))
}

fn read_graph(path: &Path) -> Result<Arc<Graph>> {
    #[derive(Deserialize)]
    #[serde(expecting = "R, or JGF with the key `graph`")]
    struct Document {
        graph: Option<Arc<Graph>>,
    }

    if let Some(graph) = read_json::<Document>(path)?.graph {
        return Ok(graph);
    }
    let resources: ResourceSet = read_json(path)?;
    Ok(match resources.whole_graph() {
        Some(graph) => graph.fit(&resources)?,
        None => Arc::new(Graph::flat(&resources)),
    })
}
