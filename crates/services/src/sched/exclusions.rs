// SPDX-License-Identifier: MPL-2.0
//! Refusing a constraint that excludes a host or a rank which does not exist.
//!
//! Every node meets such a constraint, so a mistyped name would send the job to the very node that it was to avoid.

use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset};
use ferroflux_resource::{Constraint, ResourceSet};
use ferroflux_service::Setup;
use ferroflux_wire::Error;
use rustc_hash::FxHashSet;

pub(super) struct ExclusionCheck {
    /// The hosts of the brokers, which exist even if the inventory lacks them.
    hosts: Arc<Hostlist>,
    /// An instance that is a job has only some of the site's hosts, and a script may well exclude any of the others.
    is_nested: bool,
}

/// The hosts and ranks that a constraint names under an odd number of negations.
#[derive(Default)]
struct Excluded<'a> {
    hosts: Vec<&'a Hostlist>,
    ranks: Idset,
}

impl<'a> Excluded<'a> {
    fn collect(&mut self, constraint: &'a Constraint, is_negated: bool) {
        match constraint {
            Constraint::Hostlist(lists) if is_negated => self.hosts.extend(lists),
            Constraint::Ranks(sets) if is_negated => {
                for ranks in sets {
                    self.ranks.insert_all(ranks);
                }
            }
            Constraint::And(terms) | Constraint::Or(terms) | Constraint::Not(terms) => {
                for term in terms {
                    self.collect(term, is_negated != matches!(constraint, Constraint::Not(_)));
                }
            }
            // A property that no node has now may be given to one later.
            Constraint::Any | Constraint::Properties(_) | Constraint::Hostlist(_) | Constraint::Ranks(_) => {}
        }
    }
}

impl ExclusionCheck {
    pub fn new(setup: &Setup) -> ExclusionCheck {
        ExclusionCheck {
            hosts: setup.hosts.clone(),
            is_nested: setup.enclosing_job.is_some(),
        }
    }

    pub fn check(&self, constraint: &Constraint, inventory: &ResourceSet) -> Result<(), Error> {
        if constraint.is_any() || self.is_nested {
            return Ok(());
        }
        let mut excluded = Excluded::default();
        excluded.collect(constraint, false);
        let unknown = excluded
            .ranks
            .difference(inventory.ranks())
            .difference(&Idset::below(self.hosts.len() as u32));
        if !unknown.is_empty() {
            return Err(Error::invalid(format_args!(
                "the job excludes rank {unknown}, which the instance does not have"
            )));
        }
        if excluded.hosts.is_empty() {
            return Ok(());
        }
        let known: FxHashSet<String> = self.hosts.iter().chain(inventory.hosts().iter()).collect();
        // A few bytes of hostlist can repeat known hosts almost without end, so only so many names are looked at.
        let mut named = excluded
            .hosts
            .iter()
            .flat_map(|list| list.iter())
            .take(16 * known.len());
        match named.find(|host| !known.contains(host)) {
            Some(host) => Err(Error::invalid(format_args!(
                "the job excludes the host {host:?}, which the instance does not have"
            ))),
            None => Ok(()),
        }
    }
}
