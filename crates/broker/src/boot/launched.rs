// SPDX-License-Identifier: MPL-2.0
//! Bootstrap under a launcher that offers PMI-1 or PMIx: `flux start -sN`, Flux, `mpiexec`, `mpirun` or `srun`.
//!
//! In a first round each broker publishes a business card with its key and its machine. It then knows how its children
//! can reach it, and publishes that in a second round. Only rank 0 reads every broker's card.

use std::fs;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ferroflux_format::{Hostlist, Rank, Taskmap, json};
use ferroflux_wire::Error;
use ferroflux_zmq::KeyPair;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exchange::{Exchange, failure};
use super::{TreePosition, address};
use crate::attributes::Attributes;
use crate::settings::Timing;
use crate::sockets::Sockets;

/// The facts that a broker publishes in the first round.
#[derive(Serialize, Deserialize)]
struct BusinessCard {
    host: String,
    key: String,
    /// Brokers with the same value share a kernel and a network namespace, whatever their host names are.
    machine: String,
}

/// Where a broker's children reach it.
#[derive(Default, Serialize, Deserialize)]
struct Endpoints {
    same_machine: Option<String>,
    other_machines: Option<String>,
}

/// The bootstrap of one broker.
pub struct Launched {
    pub launcher: Exchange,
}

impl Launched {
    /// Publishes a value, and waits until all have. It is in base64, since launchers differ in the characters they allow.
    fn exchange(&mut self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        let text = BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(value).map_err(failure)?);
        self.launcher.publish(name, text)
    }

    fn read<T: DeserializeOwned>(&mut self, name: &str, rank: Rank) -> Result<T, Error> {
        let text = self.launcher.get(name, rank)?;
        let text = text.ok_or_else(|| failure(format_args!("process {rank} is not a Ferroflux broker")))?;
        json::parse(&BASE64_URL_SAFE_NO_PAD.decode(text).map_err(failure)?).map_err(failure)
    }

    pub fn connect(
        mut self,
        place: &mut TreePosition,
        timing: Timing,
        attributes: &mut Attributes,
    ) -> Result<Option<Sockets>, Error> {
        let mut hosts = Hostlist::from_iter((self.launcher.rank == Rank::LEADER).then_some(&place.hostname));
        let sockets = (self.launcher.size > 1)
            .then(|| self.meet_neighbours(place, timing, attributes))
            .transpose()?;
        if self.launcher.rank == Rank::LEADER {
            for rank in (1..self.launcher.size).map(Rank) {
                hosts.push(&self.read::<BusinessCard>("card", rank)?.host);
            }
            if let Some(nodes) = self.launcher.nodes(hosts.iter())? {
                attributes.set(
                    "broker.mapping",
                    Taskmap::from_runs(nodes.into_iter().map(|node| (node, 1))),
                );
            }
        }
        place.hosts = Arc::new(hosts);
        self.launcher.finalize()?;
        Ok(sockets)
    }

    fn meet_neighbours(
        &mut self,
        place: &TreePosition,
        timing: Timing,
        attributes: &mut Attributes,
    ) -> Result<Sockets, Error> {
        let mut sockets = Sockets::new(KeyPair::generate().map_err(failure)?, timing, false)?;
        let own = BusinessCard {
            host: place.hostname.clone(),
            key: sockets.public_key().to_string(),
            machine: machine(),
        };
        self.exchange("card", &own)?;
        let mut endpoints = Endpoints::default();
        for child in place.tree.children(self.launcher.rank) {
            let card: BusinessCard = self.read("card", child)?;
            let is_near = card.machine == own.machine && attributes.get("tbon.prefertcp") != Some("1");
            if is_near && endpoints.same_machine.is_none() {
                let name = attributes.get("broker.uuid").unwrap_or_default();
                endpoints.same_machine = Some(sockets.listen(&format!("ipc://@flux-{name}"))?);
            } else if !is_near && endpoints.other_machines.is_none() {
                endpoints.other_machines = Some(sockets.listen(&format!("tcp://{}:*", address::choose(attributes)?))?);
            }
            sockets.allow(card.key.parse().map_err(failure)?);
        }
        if let Some(endpoint) = endpoints.other_machines.as_ref().or(endpoints.same_machine.as_ref()) {
            attributes.set("tbon.endpoint", endpoint);
        }
        self.exchange("endpoints", &endpoints)?;
        if let Some(parent) = place.tree.parent(self.launcher.rank) {
            let (card, endpoints): (BusinessCard, Endpoints) =
                (self.read("card", parent)?, self.read("endpoints", parent)?);
            let endpoint = endpoints
                .same_machine
                .filter(|_| card.machine == own.machine)
                .or(endpoints.other_machines);
            let endpoint = endpoint.ok_or_else(|| failure("the brokers differ in tbon.topo"))?;
            sockets.connect(&endpoint, &card.key.parse().map_err(failure)?, attributes)?;
        }
        Ok(sockets)
    }
}

fn machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let boot = boot.unwrap_or_else(|_| ferroflux_sys::hostname());
    format!(
        "{}{}",
        boot.trim(),
        fs::read_link("/proc/self/ns/net").unwrap_or_default().display()
    )
}
