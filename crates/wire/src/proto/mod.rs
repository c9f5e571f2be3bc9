// SPDX-License-Identifier: MPL-2.0
//! The payloads of every topic, a module for each service.

pub mod broker;
pub mod content;
pub mod exec;
mod id_and_attempt;
pub mod ingest;
pub mod job_info;
pub mod job_list;
pub mod job_manager;
pub mod kvs;
pub mod log;
pub mod module;
pub mod overlay;
pub mod resource;
pub mod rexec;
pub mod sched;
pub mod shell;
pub mod trace;
