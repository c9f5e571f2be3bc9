// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: message routing and module hosting.
