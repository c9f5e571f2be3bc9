// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: messages and the payload of each topic.

pub mod job;
