// SPDX-License-Identifier: MPL-2.0
//! `flux start` with one broker: the initial program, directories, signals and bad options.

use crate::harness::{assert_mentions, inside, outside};

#[test]
fn a_misspelt_command_suggests_the_right_one() {
    assert_mentions(&outside("fails flux getatr size"), &["did you mean `flux getattr`"]);
}

#[test]
fn without_an_instance_commands_say_so() {
    assert_mentions(&outside("fails flux getattr size"), &["no instance", "flux start"]);
}

#[test]
fn the_exit_code_is_that_of_the_initial_program() {
    let script = r#"
        flux start true; echo $?
        flux start sh -c 'exit 7' || echo $?
        flux start 'echo a line; exit 3' || echo $?
        flux start sh -c 'kill -USR1 $$' || echo $?
        flux start /no/such/program 2>err || echo $?; grep -c /no/such/program err"#;
    assert_eq!(outside(script), "0\n7\na line\n3\n138\n127\n1");
}

#[test]
fn the_initial_program_finds_flux_and_nothing_of_an_outer_job() {
    let script = r#"
        cp "$(type -P flux)" renamed
        for program in "$(type -P flux)" ./renamed; do
            PATH=/usr/bin:/bin FLUX_JOB_SIZE=2 FLUX_KVS_NAMESPACE=x $program start \
                sh -c 'echo $(flux getattr size)$FLUX_JOB_SIZE$FLUX_KVS_NAMESPACE'
        done
        (ulimit -Sn 200; flux start sh -c 'ulimit -n')"#;
    assert_eq!(outside(script), "1\n1\n200");
}

#[test]
fn the_run_directory_is_private_and_goes_with_the_instance() {
    let script = r#"
        flux start sh -c 'flux getattr rundir >dir; stat -c %a $(cat dir)'
        test -e $(cat dir) || echo removed
        mkdir given; flux start -Srundir=given true; ls -d given
        long=$PWD/$(printf %0120d 0); mkdir $long; TMPDIR=$long flux start flux getattr rank"#;
    assert_eq!(outside(script), "700\nremoved\ngiven\n0");
}

#[test]
fn a_durable_instance_keeps_its_address_and_has_one_broker() {
    let script = r#"
        flux start -Sstatedir=state flux getattr local-uri >first
        flux start -Sstatedir=state bash -c 'flux getattr local-uri | cmp - first; fails flux start -Sstatedir=state true'"#;
    assert_mentions(&outside(script), &["another broker is using the statedir"]);
}

#[test]
fn a_signal_to_the_broker_reaches_the_initial_program() {
    let script =
        r#"flux start sh -c 'trap "exit 9" TERM; kill $(flux getattr broker.pid); sleep 100 & wait' || echo $?"#;
    assert_eq!(outside(script), "9");
}

#[test]
fn shutdown_hangs_up_on_the_initial_program() {
    let script = r#"flux start sh -c 'setsid flux shutdown --background; exec sleep 100' || echo $?"#;
    assert_eq!(outside(script), "129");
}

#[test]
fn an_instance_without_a_program_runs_until_it_is_shut_down() {
    let script = r#"
        export FLUX_URI=local://$PWD/socket
        flux broker -Sbroker.rc2_none -Slocal-uri=$FLUX_URI &
        eventually 'flux uptime | grep -w run'
        flux shutdown 2>log; wait $!; grep -c 'run -> cleanup' log; test -e socket || echo gone"#;
    assert_eq!(outside(script), "1\ngone");
}

#[test]
fn bad_options_are_refused_with_the_cause() {
    let script = r#"
        fails flux start
        fails flux start -Sstatdir=x true
        fails flux start -Srank=3 true
        fails flux start -Slog-level=loud true
        fails flux start -Sbroker.quorum=2 true
        fails flux start -Stbon.topo=star true
        fails flux start -s2 --test-hosts=a true
        fails flux start -s2 -o--no-such-option true
        touch file; fails flux start -Sstatedir=file true"#;
    let causes = [
        "needs a terminal",
        "did you mean statedir?",
        "\"rank\"",
        "log-level: expected",
        "expected 1 to 1",
    ];
    let more = [
        "kary:K or binomial",
        "names 1 hosts",
        "--no-such-option",
        "Not a directory",
    ];
    assert_mentions(&outside(script), &[&causes[..], &more].concat());
}

#[test]
fn one_broker_opens_no_network_port() {
    let script = r#"
        ls -l /proc/$(flux getattr broker.pid)/fd | sed -n 's/.*socket:\[\(.*\)\]/ \1 /p' >sockets
        test -s sockets; cat /proc/net/{tcp,udp}* | grep -cFf sockets || true"#;
    assert_eq!(inside(script), "0");
}
