// SPDX-License-Identifier: MPL-2.0
//! The `flux` command.

fn main() {}
