// SPDX-License-Identifier: MPL-2.0
//! Reading, checking and writing jobspecs.

mod bytes;
mod reading;
mod request;
mod sizes;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(14),
        failure_persistence: None,
        ..Config::default()
    }
}
