// SPDX-License-Identifier: MPL-2.0
//! `flux run` and `flux job attach`: streams, exit codes, signals and terminals.

use super::on_two_nodes;
use crate::harness::{assert_mentions, inside};

/// Starts `flux run` in the background, and sets `pid` and `id` once its task runs.
const IN_BACKGROUND: &str = r#"
start() {
    rm -f out; flux run sh -c "$1"'; echo $FLUX_JOB_ID; while :; do sleep 0.05; done' >out 2>err & pid=$!
    eventually 'test -s out'; id=$(cat out)
}
"#;

#[test]
fn streams_and_the_exit_code_pass_through() {
    let output = inside(
        "head -c 3000000 /dev/urandom >blob; flux run cat <blob | cmp - blob
         flux run sh -c 'echo out; echo err >&2; exit 3' 2>err || echo $?; cat err
         flux run sh -c 'kill -TERM $$' 2>err || echo $?; grep -o Terminated err
         flux run cat <&-
         echo kept | { flux run --input=/dev/null cat; cat; }",
    );
    assert_eq!(
        output,
        "out\n3\nerr\nflux-job: the job exited with exit code 3\n143\nTerminated\nkept"
    );
}

#[test]
fn input_goes_to_all_tasks_or_to_those_named() {
    let output = on_two_nodes(
        "printf 'a\\nb\\n' | flux run -N2 -l cat | sort | xargs
         echo c | flux run -N2 -l --input=1 cat
         fails flux run --input=5 cat; event $(flux job last) exception",
    );
    assert_mentions(&output, &["0: a 0: b 1: a 1: b\n1: c\n", "task 5"]);
}

#[test]
fn a_finished_job_replays_its_output_and_leaves_input_alone() {
    let output = inside(
        "id=$(flux submit --wait seq 100000)
         echo kept | { flux job attach $id | wc -l; cat; }
         flux job attach --tail=2 -l $id
         flux job attach -E -X -w clean $id 2>&1 >/dev/null | grep -cE 's: (job.clean|exec.done)'
         fails flux job attach f1111zzz",
    );
    assert_mentions(&output, &["100000\nkept\n0: 99999\n0: 100000\n2\n", "not found"]);
}

/// The memos make the job's eventlog take many reads, so word of its tasks comes first. After a restart, any log may.
#[test]
fn input_is_sent_when_the_tasks_are_known_before_the_allocation() {
    let output = inside(
        "id=$(flux submit --urgency=hold cat)
         for turn in {1..12}; do printf 'x%0500000d' 0 | flux job memo $id note=-; done
         flux job urgency $id default; event -p exec $id shell.start
         echo sent | flux job attach $id
         echo kept | { flux job attach $id; cat; }",
    );
    assert_eq!(output, "sent\nsent\nkept");
}

#[test]
fn tail_goes_on_with_what_comes_later() {
    let output = inside(
        "id=$(flux submit sh -c 'seq 5; until test -e go; do sleep 0.02; done; echo 6')
         eventually \"flux job info $id guest.output | grep '5.n'\"
         flux job attach --tail=1 --read-only $id >out & eventually 'test -s out'; touch go; wait; xargs <out",
    );
    assert_eq!(output, "5 6");
}

#[test]
fn one_interrupt_warns_and_a_second_cancels_or_detaches() {
    let output = inside(&format!(
        "{IN_BACKGROUND}
         start :; kill -INT $pid; eventually 'grep ctrl-C err'; field $id state
         eventually '! kill -INT $pid'; wait $pid || echo $?; event $id clean; field $id result
         start :; kill -INT $pid; kill -TSTP $pid; wait $pid; field $id state; flux cancel $id"
    ));
    assert_eq!(output, "RUN\n143\nCANCELED\nRUN");
}

#[test]
fn other_signals_reach_the_job_or_cancel_one_that_waits() {
    let output = inside(&format!(
        "{IN_BACKGROUND}
         start 'trap \"exit 7\" USR1'; kill -USR1 $pid; wait $pid || echo $?
         id=$(flux submit --urgency=hold true); flux job attach --show-status $id 2>status & pid=$!
         eventually 'grep \"is held\" status'; kill $pid; wait $pid || echo $?; event $id clean; field $id result"
    ));
    assert_eq!(output, "7\n1\nCANCELED");
}

#[test]
fn a_job_whose_output_is_closed_is_canceled() {
    let output = inside(
        "flux run sh -c 'while echo y; do sleep 0.02; done' | head -1
         id=$(flux job last); event $id clean; field $id result",
    );
    assert_eq!(output, "y\nCANCELED");
}
