// SPDX-License-Identifier: MPL-2.0
//! The key-value store, the content store and their files.

mod commands;
mod durability;
mod formats;
mod full_disk;
mod protocol;
mod restarts;
