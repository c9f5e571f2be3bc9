// SPDX-License-Identifier: MPL-2.0
//! `flux resource status`: the nodes as an administrator sees them. `flux resource drain` lists the same way.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{Hostlist, Idset, Rank};
use ferroflux_wire::proto::job_manager::GetStats;
use ferroflux_wire::proto::resource::{DrainInfo, ResourceStatus, SchedStatusGet, StatusGet};
use ferroflux_wire::{Errno, Error};

use super::filter::Filter;
use super::layout::{ResourceLayoutArgs, merge_lines};
use crate::command::Run;
use crate::output::{Builtin, CellValue, Color, Column, NamedFormats, Row};

const FORMATS: NamedFormats = NamedFormats {
    file: "flux-resource",
    table: Some("status"),
    variable: "FLUX_RESOURCE_STATUS_FORMAT_DEFAULT",
    builtin: &[
        Builtin {
            name: "default",
            description: "States and hosts",
            format: "{state:>12} {up:>2} {nnodes:>6} {nodelist}",
        },
        Builtin {
            name: "long",
            description: "The same, with the reasons for drains",
            format: "{state:>12} {up:>2} {nnodes:>6} +:{reason:<30.30} {nodelist}",
        },
    ],
};

/// The states in the order of their lines, and then the words that stand for several.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum NodeState {
    Avail,
    Exclude,
    Allocated,
    Torpid,
    Housekeeping,
    Draining,
    Drained,
    Drain,
    Online,
    Offline,
    All,
}

impl NodeState {
    const USUAL: [Self; 6] = [
        Self::Avail,
        Self::Exclude,
        Self::Torpid,
        Self::Housekeeping,
        Self::Draining,
        Self::Drained,
    ];

    fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self)
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }

    /// The states that have lines of their own, of those that `asked` stands for.
    fn expand(asked: &[Self]) -> BTreeSet<Self> {
        let states: BTreeSet<Self> = asked
            .iter()
            .flat_map(|&state| match state {
                Self::Drain => vec![Self::Draining, Self::Drained],
                Self::Online | Self::Offline => Vec::new(),
                Self::All => Self::USUAL.into_iter().chain([Self::Allocated]).collect(),
                state => vec![state],
            })
            .collect();
        if states.is_empty() { Self::USUAL.into() } else { states }
    }
}

/// Nodes that are alike in all that the format shows.
pub struct Line {
    state: NodeState,
    online: bool,
    drained: Option<DrainInfo>,
    ranks: Idset,
    hosts: Hostlist,
}

impl Row for Line {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("state", "STATE", |line| {
            (line.state.name() + if line.online { "" } else { "*" }).into()
        }),
        Column::new("statex", "STATE", |line| line.state.name().into()),
        Column::new("status", "STATUS", |line| {
            if line.online { "online" } else { "offline" }.into()
        }),
        Column::new("up", "UP", |line| if line.online { "✔" } else { "✗" }.into()),
        Column::new("up.ascii", "UP", |line| if line.online { "y" } else { "n" }.into()),
        Column::new("nnodes", "NNODES", |line| line.ranks.len().into()),
        Column::new("ranks", "RANKS", |line| CellValue::display(&line.ranks)),
        Column::new("nodelist", "NODELIST", |line| CellValue::display(&line.hosts)),
        Column::new("timestamp", "TIME", |line| {
            line.drained.as_ref().map(|why| why.timestamp.as_secs_f64()).into()
        }),
        Column::new("reason", "REASON", |line| {
            line.drained.as_ref().map(|why| why.reason.as_str()).into()
        }),
        // flux-core's formats colour one field with these two. Here the whole line has the colour.
        Column::new("color_up", "", |_| CellValue::Empty),
        Column::new("color_off", "", |_| CellValue::Empty),
    ];

    fn color(&self) -> Option<Color> {
        (!self.online).then_some(Color::Red)
    }
}

/// The answers of the services from which the states are computed.
struct Facts {
    status: ResourceStatus,
    allocated: Idset,
    housekeeping: Idset,
}

/// Takes the absence of a job manager, or of an inventory, to mean that nothing is held.
fn unless_absent(ranks: Result<Idset, Error>) -> Result<Idset, Error> {
    ranks.or_else(|error| {
        if [Errno::ENOSYS, Errno::EAGAIN].contains(&error.errno) {
            Ok(Idset::new())
        } else {
            Err(error)
        }
    })
}

impl Facts {
    fn fetch(flux: &mut Client) -> Result<Self> {
        let status = flux.send_to(Rank::LEADER, &StatusGet)?;
        let view = flux.send_to(Rank::LEADER, &SchedStatusGet)?;
        let stats = flux.send_to(Rank::LEADER, &GetStats)?;
        let status = flux.wait(&status)?;
        let allocated = flux.wait(&view).map(|view| view.allocated.ranks().clone());
        let running = match flux.wait(&stats) {
            // Housekeeping goes by job, so private mode hides it from a guest, to whom those nodes are just allocated.
            Err(error) if error.errno == Errno::EPERM => Ok(Default::default()),
            stats => stats.map(|stats| stats.housekeeping.running),
        };
        let housekeeping = running.map(|running| running.values().flat_map(|run| run.pending.ranges()).collect());
        Ok(Self {
            status,
            allocated: unless_absent(allocated)?,
            housekeeping: unless_absent(housekeeping)?,
        })
    }

    /// The ranks that are in a state, in one part for each reason.
    fn parts(&self, state: NodeState) -> Vec<(Idset, Option<DrainInfo>)> {
        let ResourceStatus {
            resources,
            drain,
            exclude,
            torpid,
            ..
        } = &self.status;
        let ranks = match state {
            NodeState::Draining | NodeState::Drained => {
                let keep = if state == NodeState::Draining {
                    Idset::intersection
                } else {
                    Idset::difference
                };
                return drain
                    .iter()
                    .map(|(ranks, why)| (keep(ranks, &self.allocated), Some(why.clone())))
                    .collect();
            }
            NodeState::Exclude => exclude.clone(),
            NodeState::Allocated => self.allocated.clone(),
            NodeState::Torpid => torpid.clone(),
            NodeState::Housekeeping => self.housekeeping.clone(),
            _ => {
                let withheld = drain.keys().chain([exclude, torpid, &self.housekeeping]);
                resources
                    .ranks()
                    .difference(&withheld.flat_map(Idset::ranges).collect())
            }
        };
        vec![(ranks, None)]
    }
}

/// Prints the nodes that are in the `asked` states. With `keep_empty`, a state that has none still gets a line.
pub fn print(
    formats: &NamedFormats,
    layout: &ResourceLayoutArgs,
    filter: &Filter,
    asked: &[NodeState],
    keep_empty: bool,
) -> Result<ExitCode> {
    let Some(format) = formats.select::<Line>(layout.format.as_deref())? else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut flux = Client::connect()?;
    let facts = Facts::fetch(&mut flux)?;
    let chosen = filter.ranks(&mut flux, &facts.status.resources)?;
    let sides = [
        (true, chosen.intersection(&facts.status.online)),
        (false, chosen.difference(&facts.status.online)),
    ];
    let sides = match (asked.contains(&NodeState::Online), asked.contains(&NodeState::Offline)) {
        (true, false) => &sides[..1],
        (false, true) => &sides[1..],
        _ => &sides[..],
    };
    let mut lines = Vec::new();
    for state in NodeState::expand(asked) {
        let line = |online, ranks, drained| Line {
            state,
            online,
            drained,
            ranks,
            hosts: Hostlist::new(),
        };
        let before = lines.len();
        for (ranks, drained) in facts.parts(state) {
            let split = sides
                .iter()
                .map(|(online, side)| line(*online, ranks.intersection(side), drained.clone()));
            lines.extend(split.filter(|line| !line.ranks.is_empty()));
        }
        if lines.len() == before && keep_empty {
            lines.push(line(sides[0].0, Idset::new(), None));
        }
    }
    let shows = |names: &[&str]| format.fields().any(|field| names.contains(&field));
    let key = |line: &Line| {
        let drained = |field| line.drained.as_ref().filter(|_| shows(&[field]));
        (
            shows(&["state", "statex"]).then_some(line.state),
            shows(&["state", "status", "up", "up.ascii"]).then_some(line.online),
            drained("timestamp").map(|drained| drained.timestamp),
            drained("reason")
                .map(|drained| drained.reason.clone())
                .unwrap_or_default(),
        )
    };
    let mut lines = merge_lines(lines, key, |first, next| first.ranks.insert_all(&next.ranks));
    for line in &mut lines {
        line.hosts = facts.status.resources.hosts_of(&line.ranks);
    }
    format.print(&mut lines, layout.style())?;
    Ok(ExitCode::SUCCESS)
}

/// Show which nodes are available, excluded, drained or offline
#[derive(clap::Parser)]
#[command(
    after_help = "Fields: state statex status up up.ascii nnodes ranks nodelist timestamp reason\n\n\
                        Example:\n  flux resource status -s offline -no '{nodelist}'"
)]
pub struct ShowStatus {
    /// The states to show [default: all but allocated]
    #[arg(short, long, value_name = "STATE,...", value_delimiter = ',')]
    states: Vec<NodeState>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    layout: ResourceLayoutArgs,
    /// Leave out lines with no nodes, even with --states
    #[arg(long)]
    skip_empty: bool,
}

impl Run for ShowStatus {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let keep_empty = !self.states.is_empty() && !self.skip_empty && self.filter.include.is_none();
        print(&FORMATS, &self.layout, &self.filter, &self.states, keep_empty)
    }
}
