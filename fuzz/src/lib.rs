// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: a fuzz target for each parser that it has. `fuzz/run` drives them.
//!
//! A target must not panic, hang or exhaust memory, whatever its input. Where the format can be written too, what was
//! read must also come back the same.

// `cargo test --lib` would build the tests of the included files, which belong to their own crates.
#![cfg(not(test))]

mod jobs;
mod messages;
mod output;
mod resources;
mod storage;
mod templates;
mod text;

/// One parser, or a few that take the same input.
pub struct Target {
    /// Its name for `fuzz/run`, and that of its directory in `fuzz/kept`.
    pub name: &'static str,
    /// Parses an input and uses the result. It tells whether the input was valid.
    pub run: fn(&[u8]) -> bool,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub const TARGETS: &[Target] = &[
    messages::STREAM,
    messages::PAYLOAD,
    messages::PMI,
    text::IDSET,
    text::HOSTLIST,
    text::TASKMAP,
    text::SCALAR,
    text::ADDRESS,
    text::TABLE,
    templates::TEMPLATE,
    output::FORMAT,
    resources::CONSTRAINT,
    resources::SET,
    resources::HWLOC,
    jobs::JOBSPEC,
    jobs::SHAPE,
    jobs::DIRECTIVES,
    jobs::EVENTLOG,
    jobs::TRACE,
    storage::LOG,
    storage::ARCHIVE,
];

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect()
}

fn parse<T: std::str::FromStr>(input: &[u8]) -> Option<T> {
    str::from_utf8(input).ok()?.parse().ok()
}
