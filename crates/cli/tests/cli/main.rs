// SPDX-License-Identifier: MPL-2.0
//! Tests through the real `flux` command, a module for each area.

#[allow(dead_code)]
mod harness;

mod instance;
mod pmi;
mod remote;
mod listing;
mod resource_set;
mod resources;
mod submit;
