// SPDX-License-Identifier: MPL-2.0
//! The JSON Graph Format of RFC 40, which is the serde form of [`Graph`](crate::Graph).
//!
//! Both the RFC's form and Fluxion's are read, as a stream. The output has every field that either requires.
//! Nothing that was read is lost but the order of the vertices and edges.

mod assemble;
mod merge;
mod read;
mod stage;
mod write;
