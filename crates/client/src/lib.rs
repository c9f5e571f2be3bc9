// SPDX-License-Identifier: MPL-2.0
//! A client library for Ferroflux and Flux instances.
