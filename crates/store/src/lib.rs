// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: content, the KVS tree, the commit log and the job index.

pub mod index;
