// SPDX-License-Identifier: MPL-2.0
//! The part of a jobspec that scheduling needs.
//!
//! Jobs that differ only in what they run have equal demands, so one shared copy serves them all.

use std::borrow::Cow;
use std::time::Duration;

use ferroflux_format::duration;
use ferroflux_resource::Constraint;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::attributes::null_as_default;
use crate::jobspec::version_for;
use crate::validate::check_resources;
use crate::{Jobspec, Resource, Task, TaskCount};

/// A job's request to the scheduler. In JSON it is a jobspec, and it can be read from any jobspec.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Demand {
    /// The resources to allocate.
    pub resources: Vec<Resource>,
    /// The time limit, if there is one. It can be as large as [`Duration::MAX`].
    pub duration: Option<Duration>,
    /// Which nodes may be used.
    pub constraints: Constraint,
    /// The queue, unless it is the anonymous one.
    pub queue: Option<String>,
    /// The part of `constraints` that the queue added, if that is recorded.
    pub queue_constraints: Option<Constraint>,
}

fn time_limit(seconds: Option<f64>) -> Option<Duration> {
    let seconds = seconds.filter(|&seconds| seconds > 0.0)?;
    Some(duration::saturating(seconds).max(Duration::from_micros(1)))
}

impl Demand {
    /// A demand with no time limit, constraints or queue.
    pub fn new(resources: Vec<Resource>) -> Demand {
        Demand {
            resources,
            duration: None,
            constraints: Constraint::Any,
            queue: None,
            queue_constraints: None,
        }
    }

    /// The demand of a jobspec.
    pub fn of(jobspec: &Jobspec) -> Demand {
        let system = &jobspec.attributes.system;
        Demand {
            resources: jobspec.resources.clone(),
            duration: time_limit(system.duration),
            constraints: system.constraints.clone(),
            queue: system.queue.clone(),
            queue_constraints: system.queue_constraints.clone(),
        }
    }
}

/// The JSON form of a [`Demand`]: a jobspec with only the fields that scheduling needs.
#[derive(Serialize, Deserialize)]
struct DemandJson<'a> {
    #[serde(skip_deserializing)]
    version: u32,
    resources: Cow<'a, [Resource]>,
    #[serde(skip_deserializing)]
    tasks: Vec<Task>,
    #[serde(default, deserialize_with = "null_as_default")]
    attributes: DemandAttributes<'a>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct DemandAttributes<'a> {
    system: DemandSystem<'a>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct DemandSystem<'a> {
    duration: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    constraints: Option<Cow<'a, Constraint>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue_constraints: Option<Cow<'a, Constraint>>,
}

impl Serialize for Demand {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Outside schedulers parse a whole jobspec, so each slot gets a task that stands in for the real ones.
        let slots = Resource::walk(&self.resources).filter(|vertex| vertex.is_slot());
        let stand_in = |label| Task::new(vec!["true".into()], label, TaskCount::PerSlot(1));
        let system = DemandSystem {
            duration: Some(self.duration.unwrap_or_default().as_secs_f64()),
            constraints: (!self.constraints.is_any()).then_some(Cow::Borrowed(&self.constraints)),
            queue: self.queue.as_deref().map(Cow::Borrowed),
            queue_constraints: self.queue_constraints.as_ref().map(Cow::Borrowed),
        };
        let json = DemandJson {
            version: version_for(&self.resources),
            resources: Cow::Borrowed(&self.resources),
            tasks: slots.filter_map(|slot| slot.label.as_deref()).map(stand_in).collect(),
            attributes: DemandAttributes { system },
        };
        json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Demand {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let DemandJson {
            resources,
            attributes: DemandAttributes { system },
            ..
        } = DemandJson::deserialize(deserializer)?;
        check_resources(&resources).map_err(D::Error::custom)?;
        Ok(Demand {
            resources: resources.into_owned(),
            duration: time_limit(system.duration),
            constraints: system.constraints.map(Cow::into_owned).unwrap_or_default(),
            queue: system.queue.map(Cow::into_owned),
            queue_constraints: system.queue_constraints.map(Cow::into_owned),
        })
    }
}
