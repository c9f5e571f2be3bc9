// SPDX-License-Identifier: MPL-2.0
//! The `--signal` of a batch job reaches whoever has a handler for it, and ends nobody else.

use super::cluster;

/// Runs a batch script on two nodes until the file `up` is written, makes its warning due, and gives the file `log` and
/// the job's result. The program `./task NAME` notes each signal in `log`, and ends a moment after the first.
fn warned(signal: &str, body: &str) -> String {
    cluster(
        2,
        &format!(
            r#"cat >task <<'END'
#!/bin/bash
trap "echo $1 >>log; warned=1" {signal}; echo >up
until test -n "$warned"; do sleep 0.05; done; sleep 0.3
END
            cat >script <<'END'
#!/bin/bash
{body}
echo end >>log
END
            chmod +x task; id=$(flux batch -N2 -o cpu-affinity=off -t 1h --signal={signal}@10m script); written up
            flux update $id duration=9m; event $id clean; echo $(cat log) $(field $id result)"#
        ),
    )
}

const RUN: &str = "flux run -o cpu-affinity=off ./task job";

#[test]
fn a_script_without_a_handler_goes_on_and_its_job_is_warned_once() {
    for signal in ["USR1", "TERM", "URG"] {
        assert_eq!(warned(signal, RUN), "job end COMPLETED", "{signal}");
    }
}

#[test]
fn the_command_that_such_a_script_waits_in_is_spared() {
    let body = "set -e; flux submit -o cpu-affinity=off ./task job; flux queue drain";
    assert_eq!(warned("USR2", body), "job end COMPLETED");
}

#[test]
fn an_exit_trap_is_no_handler() {
    assert_eq!(
        warned("USR1", &format!("trap 'echo tidy >>log' EXIT\n{RUN}")),
        "job end tidy COMPLETED"
    );
}

#[test]
fn a_program_with_a_handler_is_warned_under_a_script_without_one() {
    assert_eq!(warned("USR1", "./task direct"), "direct end COMPLETED");
}

#[test]
fn a_script_with_a_handler_is_woken() {
    let body = "trap 'echo tidy >>log' EXIT; trap 'echo script >>log' USR1\nsh -c 'echo >up; exec sleep 300'";
    assert_eq!(warned("USR1", body), "script end tidy COMPLETED");
}

#[test]
fn a_trap_in_a_sourced_file_is_a_handler() {
    let body = r#"echo '. ./traps' >setup; echo "trap 'echo script >>log' USR1" >traps
        trap 'echo tidy >>log' EXIT; source "$PWD/setup"; sh -c 'echo >up; exec sleep 300'"#;
    assert_eq!(warned("USR1", body), "script end tidy COMPLETED");
}

#[test]
fn neither_a_sourced_environment_nor_a_stray_quote_is_a_handler() {
    let body = format!("echo 'export TERM' >setup; . ./setup; trap 'echo tidy >>log' EXIT\n: <<X\nit's\nX\n{RUN}");
    assert_eq!(warned("TERM", &body), "job end tidy COMPLETED");
}

#[test]
fn a_script_with_a_handler_keeps_its_commands_in_the_background() {
    let body = "trap 'echo script >>log; touch stop' USR1
        sh -c 'echo >up; until test -e stop; do sleep 0.05; done; echo saved >>log' &
        until test -e stop; do wait; done; wait";
    assert_eq!(warned("USR1", body), "script saved end COMPLETED");
}

#[test]
fn a_script_with_a_handler_keeps_the_pipeline_of_its_job() {
    let body = format!("trap 'echo script >>log' USR1\n{RUN} | (cat; echo piped >>log)");
    assert_eq!(warned("USR1", &body), "job piped script end COMPLETED");
}
