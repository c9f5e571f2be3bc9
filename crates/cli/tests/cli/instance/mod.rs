// SPDX-License-Identifier: MPL-2.0
//! Starting instances, and the broker's own services.

mod allocation;
mod changes;
mod clock;
mod configured;
mod connections;
mod modules;
mod overlay;
mod services;
mod start;
