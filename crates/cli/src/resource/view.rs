// SPDX-License-Identifier: MPL-2.0
//! The scheduler's view of the resources, from an instance or from a saved copy.

use std::path::PathBuf;
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use ferroflux_client::Client;
use ferroflux_format::{Rank, json};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Config;
use ferroflux_sys::inventory::{read_documents, read_json};
use ferroflux_wire::proto::resource::{SchedStatus, SchedStatusGet, Unenforced, UnenforcedGet};
use ferroflux_wire::proto::sched::ResourceStatus;
use ferroflux_wire::{Errno, Error, Json};
use serde::Deserialize;
use serde_json::json;

use super::filter::{Filter, NamedQueues};

/// Names another topic to ask.
const TOPIC_VARIABLE: &str = "FLUX_RESOURCE_LIST_RPC";

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ResourceSourceArgs {
    /// Ask no instance, and read a JSON object with the resource sets all, down and allocated
    #[arg(long)]
    from_stdin: bool,
    /// Take the queues from this file, as `flux config get` prints it
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
}

/// A set that is null or missing is empty.
#[derive(Deserialize)]
#[serde(expecting = "an object with the keys all, down and allocated")]
struct Saved {
    all: ResourceSet,
    down: Option<ResourceSet>,
    allocated: Option<ResourceSet>,
}

impl Saved {
    fn read() -> Result<Saved> {
        let documents = <[Saved; 1]>::try_from(read_documents(io::stdin())?);
        documents
            .map(|[saved]| saved)
            .map_err(|all| anyhow!("expected one JSON document, found {}", all.len()))
    }
}

impl From<Saved> for SchedStatus {
    fn from(Saved { all, down, allocated }: Saved) -> Self {
        let all = all.without_scheduling();
        SchedStatus {
            all,
            down: down.unwrap_or_default(),
            allocated: allocated.unwrap_or_default(),
        }
    }
}

impl ResourceSourceArgs {
    /// The limits that nodes can't enforce. A saved view and flux-core's brokers tell of none.
    pub fn unenforced(&self) -> Unenforced {
        let ask = || Client::connect()?.call_to(ferroflux_format::Rank::LEADER, &UnenforcedGet);
        if self.from_stdin {
            Unenforced::default()
        } else {
            ask().unwrap_or_default()
        }
    }

    /// The view of the nodes that pass `filter`. The queues are fetched only if it or `needs_queues` asks for them.
    pub fn read(&self, filter: &Filter, needs_queues: bool) -> Result<(SchedStatus, NamedQueues)> {
        let mut flux = (!self.from_stdin).then(Client::connect).transpose()?;
        let status = match &mut flux {
            Some(flux) => ask(flux)?,
            None => Saved::read().context("standard input")?.into(),
        };
        let queues = match (&self.config_file, &mut flux) {
            (Some(path), _) => NamedQueues::new(&Config::from_json(read_json::<Json>(path)?)?, &status.all)?,
            (None, Some(flux)) if needs_queues || !filter.queues.is_empty() => NamedQueues::fetch(flux, &status.all)?,
            (None, _) => NamedQueues::default(),
        };
        let all = status.all.restrict(&filter.ranks_among(&queues, &status.all)?);
        Ok((SchedStatus { all, ..status }, queues))
    }
}

/// Where the resource service lacks the topic, the scheduler is asked.
fn ask(flux: &mut Client) -> Result<SchedStatus, Error> {
    let answer = match env::var(TOPIC_VARIABLE).ok().filter(|topic| !topic.is_empty()) {
        Some(topic) => flux.call_json(&topic, json!({})).and_then(|answer| {
            json::from_value::<Saved>(&answer)
                .map(SchedStatus::from)
                .map_err(Error::protocol)
        }),
        None => flux.call_to(Rank::LEADER, &SchedStatusGet),
    };
    match answer {
        Err(error) if error.errno == Errno::ENOSYS => {
            let view = flux.call_to(Rank::LEADER, &ResourceStatus).map_err(|_| error)?;
            Ok(SchedStatus {
                all: view.all,
                down: view.down,
                allocated: view.allocated,
            })
        }
        answer => answer,
    }
}
