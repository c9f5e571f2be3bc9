// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the built-in services.
