// SPDX-License-Identifier: MPL-2.0
//! The behaviour of `flux-imp` before it needs privilege.

use std::process::Command;

fn imp(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_flux-imp"))
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn it_tells_its_version_and_ids() {
    assert_eq!(
        imp(&["version"]),
        (Some(0), format!("flux-imp v{}\n", env!("CARGO_PKG_VERSION")))
    );
    assert!(
        imp(&["whoami"])
            .1
            .contains(&format!(" euid={} ", rustix::process::geteuid().as_raw()))
    );
}

#[test]
fn a_wrong_command_line_is_refused() {
    for (arguments, cause) in [
        (&[][..], "usage"),
        (&["exec", "/bin/sh"], "usage"),
        (&["run", "prolog", "argument"], "usage"),
        (&["kill", "TERM", "1"], "must be a number"),
    ] {
        let (code, text) = imp(arguments);
        assert!(code == Some(1) && text.contains(cause), "{arguments:?}: {text}");
    }
}
