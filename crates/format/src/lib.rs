// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the small text formats of the Flux RFCs.
