// SPDX-License-Identifier: MPL-2.0
//! C programs that are compiled against the headers and libraries as they are written out.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;

/// A directory with the libraries, the headers, and `program` built from the C source of the library `name`.
fn build(name: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for _twice in 0..2 {
        ferroflux_libpmi::write_libraries(directory.path()).unwrap();
        ferroflux_libpmi::write_headers(directory.path()).unwrap();
    }
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/{name}.c"));
    let mut cc = Command::new("cc");
    cc.arg(source)
        .args(["-Wall", "-Werror", "-I.", "-L.", "-o", "program", &format!("-l{name}")]);
    assert!(cc.current_dir(directory.path()).status().unwrap().success());
    directory
}

fn run(directory: &TempDir, arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    let mut program = Command::new(directory.path().join("program"));
    program
        .args(arguments)
        .env_clear()
        .env("LD_LIBRARY_PATH", directory.path())
        .envs(variables.iter().copied());
    program.current_dir(directory.path()).output().unwrap()
}

#[test]
fn a_program_without_a_launcher_is_alone() {
    for name in ["pmi", "pmi2"] {
        let output = run(&build(name), &[], &[]);
        assert!(
            output.status.success() && output.stdout == b"0 of 1, among 1 from 0\n",
            "{output:?}"
        );
    }
}

#[test]
fn abort_prints_its_message_and_exits() {
    let output = run(&build("pmi"), &["out of luck"], &[]);
    assert_eq!(
        (output.status.code(), &*output.stderr),
        (Some(7), &b"out of luck\n"[..])
    );
}

#[test]
fn a_bad_environment_is_explained() {
    let output = run(&build("pmi"), &[], &[("PMI_FD", "9")]);
    assert!(
        output
            .stderr
            .starts_with(b"libpmi: PMI_FD is set, but PMI_RANK is missing"),
        "{output:?}"
    );
}

#[test]
fn each_library_exports_what_its_header_declares() {
    let directory = build("pmi");
    for (name, count) in [("pmi", 33), ("pmi2", 21)] {
        let header = fs::read_to_string(directory.path().join(format!("{name}.h"))).unwrap();
        let declared: BTreeSet<_> = header
            .lines()
            .filter_map(|line| line.strip_prefix("int ")?.split('(').next())
            .collect();
        let library = directory.path().join(format!("lib{name}.so"));
        let symbols = Command::new("nm")
            .args(["-D", "--defined-only"])
            .arg(library)
            .output()
            .unwrap()
            .stdout;
        let symbols = String::from_utf8(symbols).unwrap();
        assert_eq!(
            symbols
                .lines()
                .filter_map(|line| line.rsplit(' ').next())
                .collect::<BTreeSet<_>>(),
            declared
        );
        assert_eq!(declared.len(), count);
    }
}
