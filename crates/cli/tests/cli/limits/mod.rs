// SPDX-License-Identifier: MPL-2.0
//! The limits of docs/reference/limits.md, and users' text.

mod guests;
mod input;
mod text;
mod whole;
