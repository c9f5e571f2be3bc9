// SPDX-License-Identifier: MPL-2.0
//! Tests through the real `flux` command, a module for each area.

mod harness;

mod instance;
