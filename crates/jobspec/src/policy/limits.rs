// SPDX-License-Identifier: MPL-2.0
//! How long and how large the jobs of a queue may be.

use std::time::Duration;

use ferroflux_format::duration::Fsd;
use ferroflux_resource::ResourceSet;

use crate::{Demand, Resource, Totals};

/// The limits of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The longest time limit.
    pub duration: Option<Duration>,
    /// How many nodes.
    pub nodes: Bounds,
    /// How many cores.
    pub cores: Bounds,
    /// How many GPUs.
    pub gpus: Bounds,
}

/// The minimum and maximum count of a type of resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    /// The minimum.
    pub min: u64,
    /// The maximum, if there is one.
    pub max: Option<u64>,
}

/// Numbers of nodes, cores and GPUs: those of a job, or a limit on them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Size {
    /// Nodes.
    pub nodes: u64,
    /// Cores.
    pub cores: u64,
    /// GPUs, with the sum of any fractions rounded up.
    pub gpus: u64,
}

impl Size {
    /// No limit on any of the three.
    pub const UNLIMITED: Size = Size {
        nodes: u64::MAX,
        cores: u64::MAX,
        gpus: u64::MAX,
    };

    /// The size of an allocation.
    pub fn of(resources: &ResourceSet) -> Size {
        Size {
            nodes: resources.node_count() as u64,
            cores: resources.core_count() as u64,
            gpus: resources.gpu_amount().ceil() as u64,
        }
    }

    /// The largest counts that a request names, with each range at its maximum.
    pub fn most_named(resources: &[Resource]) -> Size {
        let [nodes, cores, gpus] = [Resource::NODE, Resource::CORE, Resource::GPU].map(|kind| most(resources, kind));
        Size { nodes, cores, gpus }
    }

    /// This limit, raised to the counts that a request names. Those passed the limit at submission, so lowering the
    /// limit later must not keep the job from running.
    pub fn allowing(self, resources: &[Resource]) -> Size {
        if self == Size::UNLIMITED {
            return self;
        }
        let Totals { nodes, cores, gpus, .. } = Totals::of(resources);
        Size {
            nodes: self.nodes.max(nodes),
            cores: self.cores.max(cores),
            gpus: self.gpus.max(gpus),
        }
    }

    /// Checks this size against a limit.
    pub fn check(self, limit: Size) -> Result<(), Excess> {
        let counts = [
            (Resource::NODE, self.nodes, limit.nodes),
            (Resource::CORE, self.cores, limit.cores),
            (Resource::GPU, self.gpus, limit.gpus),
        ];
        match counts.into_iter().find(|(_, count, most)| count > most) {
            Some((kind, count, most)) => Err(Excess::TooMany(kind, count, most)),
            None => Ok(()),
        }
    }
}

/// How a request breaks a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Excess {
    /// It has no time limit, and the queue allows at most this.
    #[error("the job needs a time limit, of at most {0}")]
    Endless(Fsd),
    /// Its time limit is longer than the queue allows.
    #[error("the time limit of {0} exceeds the policy limit of {1}")]
    TooLong(Fsd, Fsd),
    /// It asks for more than the maximum of a type.
    #[error("the {0} count of {1} exceeds the policy limit of {2}")]
    TooMany(&'static str, u64, u64),
    /// It has a range of counts that goes past the maximum.
    #[error("the {0} count has a range that goes past the policy limit of {1}")]
    OpenRange(&'static str, u64),
    /// It asks for less than the minimum of a type.
    #[error("the {0} count of {1} is below the policy minimum of {2}")]
    TooFew(&'static str, u64, u64),
}

impl Limits {
    /// The largest allocation that a job may get.
    pub fn largest(&self) -> Size {
        let [nodes, cores, gpus] = [self.nodes, self.cores, self.gpus].map(|bounds| bounds.max.unwrap_or(u64::MAX));
        Size { nodes, cores, gpus }
    }

    /// Checks the time limit and the counts that a job names. Counts that depend on where it is placed, such as the GPUs
    /// of a whole node or the nodes that its cores span, are held to [`Self::largest`] by the scheduler.
    pub fn check(&self, demand: &Demand) -> Result<(), Excess> {
        self.check_duration(demand.duration)?;
        for (kind, bounds) in [
            (Resource::NODE, self.nodes),
            (Resource::CORE, self.cores),
            (Resource::GPU, self.gpus),
        ] {
            if bounds != Bounds::default() {
                let least = Resource::amount(&demand.resources, kind, |count| count.min());
                bounds.check(kind, least)?;
                if let Some(max) = bounds.max.filter(|&max| most(&demand.resources, kind) > max) {
                    return Err(Excess::OpenRange(kind, max));
                }
            }
        }
        Ok(())
    }

    /// Checks a time limit, or the lack of one.
    pub fn check_duration(&self, duration: Option<Duration>) -> Result<(), Excess> {
        match (duration, self.duration) {
            (None, Some(limit)) => Err(Excess::Endless(Fsd(limit))),
            (Some(asked), Some(limit)) if asked > limit => Err(Excess::TooLong(Fsd(asked), Fsd(limit))),
            _ => Ok(()),
        }
    }
}

impl Bounds {
    /// Checks a number of resources of the type `kind`.
    fn check(self, kind: &'static str, count: u64) -> Result<(), Excess> {
        match self.max {
            Some(max) if count > max => Err(Excess::TooMany(kind, count, max)),
            _ if count < self.min => Err(Excess::TooFew(kind, count, self.min)),
            _ => Ok(()),
        }
    }
}

/// The largest count of a type that a request could be granted.
fn most(resources: &[Resource], kind: &str) -> u64 {
    Resource::amount(resources, kind, |count| count.max().unwrap_or(u64::MAX))
}
