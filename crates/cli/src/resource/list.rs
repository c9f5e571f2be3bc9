// SPDX-License-Identifier: MPL-2.0
//! `flux resource list`, `info` and `R`: the resources as the scheduler sees them.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::Idset;
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::resource::SchedStatus;

use super::filter::{Filter, NamedQueues};
use super::layout::{ResourceLayoutArgs, merge_lines};
use super::stream::print_json;
use super::view::ResourceSourceArgs;
use crate::command::Run;
use crate::output::{Builtin, CellValue, Column, NamedFormats, Row, counted, warning};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-resource",
    table: Some("list"),
    variable: "FLUX_RESOURCE_LIST_FORMAT_DEFAULT",
    builtin: &[
        Builtin {
            name: "default",
            description: "Counts and hosts",
            format: "{state:>10} ?+:{queue:<5} ?:{propertiesx:<10.10+} {nnodes:>6} +:{ncores:>6} +:{ngpus:>5} {nodelist}",
        },
        Builtin {
            name: "rlist",
            description: "Counts, and the cores and GPUs of each rank",
            format: "{state:>10} ?+:{queue:<5} ?:{propertiesx:<10.10+} {nnodes:>6} +:{ncores:>6} +:{ngpus:>5} {rlist}",
        },
    ],
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum AllocationState {
    Free,
    Allocated,
    Down,
    Up,
    All,
}

impl AllocationState {
    fn name(self) -> &'static str {
        ["free", "allocated", "down", "up", "all"][self as usize]
    }

    fn select(self, status: &SchedStatus) -> ResourceSet {
        match self {
            Self::Free => Self::Up.select(status).difference(&status.allocated),
            Self::Allocated => status.all.intersection(&status.allocated),
            Self::Down => status.all.restrict(status.down.ranks()),
            Self::Up => status.all.without(status.down.ranks()),
            Self::All => status.all.clone(),
        }
    }
}

/// Resources that are alike in all that the format shows.
struct Line {
    state: AllocationState,
    queue: String,
    properties: String,
    /// The properties that are not the names of queues.
    other_properties: String,
    resources: ResourceSet,
}

impl Row for Line {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("state", "STATE", |line| line.state.name().into()),
        Column::new("queue", "QUEUE", |line| line.queue.as_str().into()),
        Column::new("properties", "PROPERTIES", |line| line.properties.as_str().into()),
        Column::new("propertiesx", "PROPERTIES", |line| {
            line.other_properties.as_str().into()
        }),
        Column::new("nnodes", "NNODES", |line| line.resources.node_count().into()),
        Column::new("ncores", "NCORES", |line| line.resources.core_count().into()),
        Column::new("ngpus", "NGPUS", |line| line.resources.gpu_count().into()),
        Column::new("ranks", "RANKS", |line| CellValue::display(line.resources.ranks())),
        Column::new("nodelist", "NODELIST", |line| {
            CellValue::display(line.resources.hosts())
        }),
        Column::new("rlist", "LIST", |line| CellValue::display(&line.resources)),
    ];
}

/// List the resources that are free, allocated and down
#[derive(clap::Parser)]
#[command(
    after_help = "Fields: state queue properties propertiesx nnodes ncores ngpus ranks nodelist rlist\n\n\
                        Example:\n  flux resource list -s free -no '{ncores} {nodelist}'"
)]
pub struct ResourceListArgs {
    /// The states to show
    #[arg(
        short,
        long,
        value_name = "STATE,...",
        value_delimiter = ',',
        default_value = "free,allocated,down"
    )]
    states: Vec<AllocationState>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    layout: ResourceLayoutArgs,
    #[command(flatten)]
    empty: EmptyLines,
    #[command(flatten)]
    source: ResourceSourceArgs,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct EmptyLines {
    /// Leave out lines with no resources, as a list does with --include
    #[arg(long, overrides_with = "no_skip_empty")]
    skip_empty: bool,
    /// Keep lines with no resources
    #[arg(long)]
    no_skip_empty: bool,
}

impl Run for ResourceListArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let Some(format) = FORMATS.select::<Line>(self.layout.format.as_deref())? else {
            return Ok(ExitCode::SUCCESS);
        };
        let (status, queues) = self.source.read(&self.filter, true)?;
        let shown = self.shown_queues(&queues)?;
        let keep_empty = self.empty.no_skip_empty || !(self.empty.skip_empty || self.filter.include.is_some());
        let mut lines = Vec::new();
        for &state in &self.states {
            let found = lines_of(state, &state.select(&status), &queues, &shown);
            if found.is_empty() && keep_empty {
                lines.extend(empty_lines(state, &shown));
            }
            lines.extend(found);
        }
        let fields: BTreeSet<&str> = format.fields().collect();
        let key = |line: &Line| {
            let texts = [
                ("queue", &line.queue),
                ("properties", &line.properties),
                ("propertiesx", &line.other_properties),
            ];
            (
                fields.contains("state").then_some(line.state),
                texts.map(|(name, text)| fields.contains(name).then(|| text.clone())),
            )
        };
        let absorb = |first: &mut Line, next: Line| first.resources = union(&first.resources, &next.resources);
        format.print(&mut merge_lines(lines, key, absorb), self.layout.style())?;
        Ok(ExitCode::SUCCESS)
    }
}

impl ResourceListArgs {
    /// The queues that the `queue` field names, with their ranks.
    fn shown_queues<'a>(&self, queues: &'a NamedQueues) -> Result<Vec<(&'a str, &'a Idset)>> {
        let asked = &self.filter.queues;
        let hidden: Vec<String> = if queues.0.is_empty() {
            Vec::new()
        } else {
            FORMATS.setting("hidden-queues")?
        };
        let shown = queues.0.iter().filter(|(name, queue)| {
            if asked.is_empty() {
                !queue.is_virtual && !hidden.contains(name)
            } else {
                asked.contains(name)
            }
        });
        Ok(shown.map(|(name, queue)| (name.as_str(), &queue.ranks)).collect())
    }
}

/// Splits `resources` into parts whose ranks have the same properties and queues.
fn lines_of(
    state: AllocationState,
    resources: &ResourceSet,
    queues: &NamedQueues,
    shown: &[(&str, &Idset)],
) -> Vec<Line> {
    let mut parts = vec![resources.ranks().clone()];
    for divider in resources
        .properties()
        .values()
        .chain(shown.iter().map(|(_, ranks)| *ranks))
    {
        parts = parts
            .iter()
            .flat_map(|part| [part.intersection(divider), part.difference(divider)])
            .collect();
        parts.retain(|part| !part.is_empty());
    }
    parts.sort_by_key(Idset::first);
    let line = |ranks: &Idset| {
        let resources = resources.restrict(ranks);
        let properties = || resources.properties().keys().map(String::as_str);
        let serving = shown
            .iter()
            .filter(|(_, served)| ranks.is_subset(served))
            .map(|(name, _)| *name);
        Line {
            state,
            queue: joined(serving),
            properties: joined(properties()),
            other_properties: joined(properties().filter(|name| !queues.0.contains_key(*name))),
            resources,
        }
    };
    parts.iter().filter(|part| !part.is_empty()).map(line).collect()
}

/// A line with no resources for each queue, or one if there are none.
fn empty_lines(state: AllocationState, queues: &[(&str, &Idset)]) -> Vec<Line> {
    let names = queues
        .iter()
        .map(|(name, _)| *name)
        .chain(queues.is_empty().then_some(""));
    let line = |queue: &str| Line {
        state,
        queue: queue.to_owned(),
        properties: String::new(),
        other_properties: String::new(),
        resources: ResourceSet::default(),
    };
    names.map(line).collect()
}

fn joined<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.collect::<Vec<_>>().join(",")
}

/// The union of two parts of one inventory, which can't contradict each other.
fn union(left: &ResourceSet, right: &ResourceSet) -> ResourceSet {
    left.union(right).unwrap_or_else(|_| left.clone())
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct ResourceSelectionArgs {
    /// Only the resources in these states
    #[arg(short, long, value_name = "STATE,...", value_delimiter = ',', default_value = "all")]
    states: Vec<AllocationState>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    source: ResourceSourceArgs,
}

impl ResourceSelectionArgs {
    fn fetch(&self) -> Result<ResourceSet> {
        let (status, _) = self.source.read(&self.filter, false)?;
        let parts = self.states.iter().map(|state| state.select(&status));
        Ok(parts.reduce(|left, right| union(&left, &right)).unwrap_or_default())
    }
}

/// Count the nodes, cores and GPUs
///
/// A limit that some of the nodes can't enforce is named on standard error.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource info --states=free")]
pub struct ResourceInfoArgs {
    #[command(flatten)]
    selection: ResourceSelectionArgs,
    #[command(flatten)]
    empty: EmptyLines,
}

impl Run for ResourceInfoArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let resources = self.selection.fetch()?;
        if resources.is_empty() && self.empty.skip_empty {
            return Ok(ExitCode::SUCCESS);
        }
        let counts = [
            (resources.node_count(), "Node"),
            (resources.core_count(), "Core"),
            (resources.gpu_count(), "GPU"),
        ];
        let counts = counts.map(|(count, noun)| counted(count, noun));
        writeln!(io::stdout(), "{}", counts.join(", "))?;
        for (limit, ranks) in self.selection.source.unenforced().limits {
            let hosts = resources.hosts_of(&ranks.intersection(resources.ranks()));
            if !hosts.is_empty() {
                warning!("flux-resource: on {hosts}, no cgroup can limit {limit}");
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Print the resources as a resource set (RFC 20)
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux resource R --states=allocated | flux R decode --nodelist")]
pub struct Emit {
    #[command(flatten)]
    selection: ResourceSelectionArgs,
}

impl Run for Emit {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        print_json(&self.selection.fetch()?)
    }
}
