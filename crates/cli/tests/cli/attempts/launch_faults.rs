// SPDX-License-Identifier: MPL-2.0
//! Whose fault a host finds a failed launch to be.

use crate::harness::{Sandbox, assert_mentions};

#[test]
fn a_node_whose_run_directory_is_unusable_is_drained_and_loses_no_job() {
    let script = r#"
        flux run -N2 true; rundir=$(flux exec -r1 flux getattr rundir); mv $rundir moved
        flux submit --quiet --wait -N1 --cc=1-4 true
        mv moved $rundir; flux resource drain -no '{ranks} {reason}'"#;
    assert_mentions(
        &Sandbox::new().inside("-s2", script),
        &["1 ", "can't create the directory"],
    );
}

#[test]
fn a_missing_program_is_tried_elsewhere_but_a_bad_option_is_not() {
    let script = r#"
        tried() { id=$(flux submit "$@"); event $id clean; echo $(field $id result) $(field $id attempts); }
        tried ./missing; tried --cwd=/missing true; tried --output=/dev/null/out true
        tried --taskmap=manual:0-5 true
        flux resource drain -n"#;
    assert_eq!(
        Sandbox::new().inside("-s2", script),
        "FAILED 2\nFAILED 2\nFAILED 2\nFAILED 1"
    );
}
