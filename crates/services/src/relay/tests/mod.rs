// SPDX-License-Identifier: MPL-2.0
//! Tests of the relay.

mod host;
mod junction;
