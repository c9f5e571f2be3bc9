// SPDX-License-Identifier: MPL-2.0
//! Gives libFuzzer the target that `FUZZ_TARGET` names, and writes its seeds to `FUZZ_SEEDS`. With no name, it lists
//! the targets.

#![no_main]

use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, process};

use ferroflux_fuzz::{TARGETS, Target};

static TARGET: OnceLock<&Target> = OnceLock::new();

fn choose() -> &'static Target {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        for target in TARGETS {
            println!("{}", target.name);
        }
        process::exit(0);
    };
    let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
        eprintln!("no fuzz target is named {name:?}");
        process::exit(1);
    };
    if let Some(directory) = env::var_os("FUZZ_SEEDS") {
        for (number, seed) in (target.seeds)().into_iter().enumerate() {
            fs::write(Path::new(&directory).join(format!("seed-{number}")), seed).expect("FUZZ_SEEDS takes files");
        }
    }
    target
}

libfuzzer_sys::fuzz_target!(
    init: { TARGET.get_or_init(choose); },
    |input: &[u8]| {
        (TARGET.get_or_init(choose).run)(input);
    }
);
