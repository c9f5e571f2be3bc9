// SPDX-License-Identifier: MPL-2.0
//! Runs each fuzz target on its seeds, and on the inputs that once broke it.

use std::fs;
use std::path::Path;

use ferroflux_fuzz::TARGETS;

#[test]
fn every_seed_is_valid() {
    for target in TARGETS {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            assert!((target.run)(seed), "seed {number} of {}", target.name);
        }
    }
}

#[test]
fn no_kept_input_breaks_its_target() {
    for directory in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("kept"))
        .unwrap()
        .flatten()
    {
        let target = TARGETS
            .iter()
            .find(|target| directory.file_name() == target.name)
            .expect("it names a target");
        for file in fs::read_dir(directory.path()).unwrap().flatten() {
            println!("{}", file.path().display());
            (target.run)(&fs::read(file.path()).unwrap());
        }
    }
}
