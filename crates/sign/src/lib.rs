// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the signed envelope of a job request.
