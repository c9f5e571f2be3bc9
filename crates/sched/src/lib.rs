// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: resource matching and queue policies.
