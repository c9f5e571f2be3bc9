// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the resource set R (RFC 20), the graph (RFC 4) with its JGF form (RFC 40),
//! constraints (RFC 31 and 35) and the hardware of a node. Nothing here does I/O.

mod configured;
mod constraint;
pub mod graph;
mod jgf;
mod set;
pub mod topology;
pub mod verify;

pub use configured::{ConfigEntry, ConfigError, Configured, MemorySizes};
pub use constraint::{Constraint, QueryError};
pub use graph::{Graph, GraphError, Selection, Shape};
pub use set::{
    Children, ExecutionTarget, FractionError, GpuFraction, GpuFractions, Group, Properties, ResourceSet,
    ResourceSetBuilder, Scheduling, SetError, Slots, check_property,
};
pub use topology::Topology;
