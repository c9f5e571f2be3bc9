// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: job specifications and their validation.
