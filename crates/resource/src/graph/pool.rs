// SPDX-License-Identifier: MPL-2.0
//! The resource pool of RFC 4: what a vertex is, apart from where it is and how it is identified.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The types that Ferroflux itself makes or gives a meaning to. A graph may hold any others.
pub mod kind {
    /// The root of a generated graph.
    pub const CLUSTER: &str = "cluster";
    /// An execution target.
    pub const NODE: &str = "node";
    /// A processor package.
    pub const SOCKET: &str = "socket";
    /// A NUMA domain, in a socket that has several.
    pub const NUMA: &str = "numanode";
    /// A core, with all of its hardware threads.
    pub const CORE: &str = "core";
    /// A GPU.
    pub const GPU: &str = "gpu";
    /// Main memory. Generated graphs count it in `MiB`.
    pub const MEMORY: &str = "memory";
}

/// One or more indistinguishable resources of one type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pool {
    /// The type, such as `core`.
    pub kind: Arc<str>,
    /// The stem of the name, where that is not the type.
    pub basename: Option<Arc<str>>,
    /// The name, where that is not the basename followed by the id.
    pub name: Option<Arc<str>>,
    /// The number that tells the pool from its siblings.
    pub id: Option<i64>,
    /// How many resources it holds.
    pub size: u64,
    /// The unit of `size`, such as `GB`.
    pub unit: Option<Arc<str>>,
    /// Static properties.
    pub properties: Labels,
    /// Dynamic tags.
    pub tags: Labels,
    /// The state of RFC 4.
    pub state: Option<PoolStatus>,
    /// Fluxion's `status`: whether the pool is down.
    pub down: Option<bool>,
    /// In the graph of an allocation, whether the job has the pool to itself rather than passing through it.
    pub exclusive: bool,
}

impl Pool {
    /// A pool of one resource.
    pub fn new(kind: impl Into<Arc<str>>, id: Option<i64>) -> Self {
        Self {
            kind: kind.into(),
            basename: None,
            name: None,
            id,
            size: 1,
            unit: None,
            properties: Labels::default(),
            tags: Labels::default(),
            state: None,
            down: None,
            exclusive: false,
        }
    }

    /// Whether the pool is of this type.
    pub fn is(&self, kind: &str) -> bool {
        &*self.kind == kind
    }

    /// The stem of the name: by default the type.
    pub fn basename(&self) -> &str {
        self.basename.as_deref().unwrap_or(&self.kind)
    }

    /// The name: by default the basename followed by the id. A node's name is its host name.
    pub fn name(&self) -> Cow<'_, str> {
        match (&self.name, self.id) {
            (Some(name), _) => Cow::Borrowed(name),
            (None, Some(id)) => Cow::Owned(format!("{}{id}", self.basename())),
            (None, None) => Cow::Borrowed(self.basename()),
        }
    }

    /// The unit of the size. It is empty when the size counts whole resources.
    pub fn unit(&self) -> &str {
        self.unit.as_deref().unwrap_or_default()
    }

    /// Whether the pool, and so everything in it, is out of service.
    pub fn is_down(&self) -> bool {
        self.down == Some(true) || self.state == Some(PoolStatus::Down)
    }

    /// Sets the state, and Fluxion's status to agree with it.
    pub fn set_state(&mut self, state: PoolStatus) {
        self.down = Some(state == PoolStatus::Down);
        self.state = Some(state);
    }
}

/// The state of a pool. Only `Down` keeps it from being scheduled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolStatus {
    /// In service.
    Up,
    /// Out of service.
    Down,
    /// In service, with less than its full function.
    Degraded,
    /// In service, and expected to fail.
    Failing,
    /// Not known.
    Unknown,
    /// A state of the site's own.
    #[serde(untagged)]
    Other(Box<Value>),
}

/// Names with optional values, in the order given: the properties or the tags of a pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Labels(pub(crate) Vec<(String, Option<Value>)>);

impl Labels {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether one has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.names().any(|other| other == name)
    }

    /// The value under this name, if it has one.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(other, _)| other == name)?.1.as_ref()
    }

    /// The names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Adds a label, replacing any of the same name.
    pub fn set(&mut self, name: &str, value: Option<Value>) {
        self.remove(name);
        self.0.push((name.to_owned(), value));
    }

    /// Removes a label, if it is there.
    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(other, _)| other != name);
    }
}
