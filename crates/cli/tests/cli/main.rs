// SPDX-License-Identifier: MPL-2.0
//! Tests through the real `flux` command, a module for each area.

mod accounting;
mod attempts;
mod cluster;
mod compatibility;
mod control;
mod front;
mod guests;
mod harness;
mod instance;
mod limits;
mod listing;
mod manuals;
mod peer;
mod platform;
mod pmi;
mod remote;
mod resource_set;
mod resources;
mod restart;
mod sched;
mod security;
mod shell;
mod storage;
mod submit;
mod workflow_tools;
