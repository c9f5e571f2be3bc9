// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: resource sets, the resource graph and constraints.
