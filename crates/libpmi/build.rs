// SPDX-License-Identifier: MPL-2.0
//! Compiles the two C libraries for embedding. Stable Cargo can't hand a `cdylib` to another crate, so this runs rustc.

use std::env;
use std::process::Command;

const PROTOCOL: &str = "../pmi/src";

fn main() {
    for source in ["library", PROTOCOL] {
        println!("cargo::rerun-if-changed={source}");
    }
    let out = variable("OUT_DIR");
    compile("ferroflux_pmi", &format!("{PROTOCOL}/lib.rs"), &["--crate-type=rlib"]);
    let protocol = format!("--extern=ferroflux_pmi={out}/libferroflux_pmi.rlib");
    for name in ["pmi", "pmi2"] {
        let soname = format!("-Clink-arg=-Wl,-soname,lib{name}.so.0");
        let options = ["--crate-type=cdylib", "-Cstrip=symbols", &protocol, &soname];
        compile(name, &format!("library/{name}.rs"), &options);
    }
}

fn compile(name: &str, source: &str, options: &[&str]) {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([
        source,
        "--crate-name",
        name,
        "--edition=2024",
        "--cap-lints=allow",
        "-Cpanic=abort",
    ]);
    rustc
        .args(["--target", &variable("TARGET"), "--out-dir", &variable("OUT_DIR")])
        .args(options);
    rustc.args(is_release().then_some("-Copt-level=s"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(
        rustc.status().expect("rustc can be run").success(),
        "{source} does not compile"
    );
}

fn is_release() -> bool {
    variable("PROFILE") == "release"
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}
