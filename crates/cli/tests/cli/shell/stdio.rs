// SPDX-License-Identifier: MPL-2.0
//! Standard input and output (RFC 24).

use super::cluster;
use crate::harness::assert_mentions;

#[test]
fn any_output_arrives_unchanged() {
    let script = r#"
        head -c 3000000 /dev/urandom >binary; head -c 2500000 /dev/zero | tr '\0' é >line; seq 400000 >lines
        for file in binary line lines; do run --requires=rank:3 cat $file | cmp - $file; done
        run sh -c 'cat lines >&2' 2>&1 >/dev/null | cmp - lines
        run printf 'no newline'"#;
    assert_eq!(cluster(4, script), "no newline");
}

#[test]
fn the_lines_of_tasks_are_not_mixed() {
    let script = r#"
        run -N3 -n6 seq 100000 199999 | sort | uniq -c | awk '{print $1, length($2)}' | uniq -c | xargs"#;
    assert_eq!(cluster(3, script), "100000 6 6");
}

#[test]
fn the_logs_have_the_events_of_the_rfcs() {
    let script = r#"
        id=$(submit --error=err sh -c 'cat; printf "\377"'); echo hi | flux job attach -q $id >/dev/null
        for log in exec output input; do flux job eventlog -p $log $id | cut -d' ' -f2 | xargs; done
        flux job info $id guest.output | grep -o '"encoding":"base64","data":"[^"]*"'"#;
    let expected = [
        "init starting shell.init shell.start shell.task-exit shell-exit complete done",
        "header redirect data data data",
        "header data data",
        r#""encoding":"base64","data":"/w==""#,
    ];
    assert_eq!(cluster(1, script), expected.join("\n"));
}

#[test]
fn output_goes_to_a_file_for_the_job_each_node_or_each_task() {
    let script = r#"
        say='echo o$FLUX_TASK_RANK; echo e$FLUX_TASK_RANK >&2'
        echo old >job; run -N2 -n4 --output=job sh -c "$say" 2>/dev/null; sort job | xargs
        run -N2 -n4 --output='node.{{node.id}}' --error='task.{{task.id}}' sh -c "$say" 2>/dev/null
        sort node.1 | xargs; cat task.3
        run -o output.mode=append -l --output=task.3 printf 'a\nb\n' 2>/dev/null; cat task.3"#;
    assert_eq!(cluster(2, script), "e0 e1 e2 e3 o0 o1 o2 o3\no2 o3\ne3\ne3\n0: a\n0: b");
}

/// The second node's broker is stopped until the first node has written its lines.
#[test]
fn a_node_that_starts_late_erases_no_output() {
    let script = r#"
        late=$(flux exec -r1 flux getattr broker.pid); echo old >out.0
        id=$(submit --urgency=hold -N2 -n3 --output='out.{{task.index}}' --error='err.{{node.ngpus}}' sh -c '
            echo o$FLUX_TASK_RANK; echo e$FLUX_TASK_RANK >&2')
        kill -STOP $late; flux job urgency $id default; eventually 'grep -qs o0 out.0 && grep -qs e0 err.*'
        kill -CONT $late; flux job status $id; for file in out.* err.*; do sort $file | xargs; done"#;
    assert_eq!(cluster(2, script), "o0 o2\no1\ne0 e1 e2");
}

#[test]
fn brokers_on_one_machine_share_the_file_with_its_name() {
    let script = r#"
        late=$(flux exec -r1 flux getattr broker.pid)
        id=$(flux submit --urgency=hold -N2 --output='{{node.name}}.out' printenv FLUX_TASK_RANK)
        kill -STOP $late; flux job urgency $id default; eventually 'grep -qs 0 *.out'
        kill -CONT $late; flux job status $id; cat *.out"#;
    assert_eq!(crate::harness::configured("-s2", "", script), "0\n1");
}

#[test]
fn a_shared_file_gets_all_output_after_its_writer_has_finished() {
    let script = r#"
        run -N3 --output=all sh -c 'test $FLUX_TASK_RANK = 0 || seq 1000000' 2>/dev/null
        wc -l <all"#;
    assert_eq!(cluster(3, script), "2000000");
}

#[test]
fn a_file_that_takes_nothing_fails_the_job() {
    let script = r#"
        fails run --output=/dev/full echo lost
        fails run -N2 --output=/dev/full sh -c 'test $FLUX_TASK_RANK = 0 || echo lost'"#;
    assert_mentions(&cluster(2, script), &["No space left", "No space left"]);
}

#[test]
fn a_limit_on_output_says_when_it_is_hit() {
    let script = "run -o output.limit=1K seq 10000 2>err | wc -c; cat err";
    assert_mentions(
        &cluster(1, script),
        &["1024\n", "output.limit of 1K", "47870 of 48894 bytes"],
    );
}

#[test]
fn input_reaches_the_chosen_tasks() {
    let script = r#"
        echo hi | run -N3 -l cat | sort | xargs
        echo hi | run -N3 -l --input=0,2 cat | sort | xargs
        echo a >in.0; echo b >in.1; run -N2 -l --input='in.{{task.id}}' cat | sort | xargs
        head -c 30000000 /dev/zero | run wc -c
        seq 100000 | run -o input.limit=1K wc 2>&1 || true"#;
    assert_mentions(
        &cluster(3, script),
        &["0: hi 1: hi 2: hi\n0: hi 2: hi\n0: a 1: b\n30000000\n", "input.limit"],
    );
}

#[test]
fn a_task_that_reads_nothing_does_not_hold_up_one_that_does() {
    let script = r#"
        head -c 5000000 /dev/zero |
            run -N2 sh -c 'if test $FLUX_TASK_RANK = 0; then wc -c; touch read; fi; until test -e read; do sleep 0.05; done'"#;
    assert_eq!(cluster(2, script), "5000000");
}

#[test]
fn chosen_tasks_have_a_terminal() {
    let script = r#"
        run -n2 -o pty.ranks=1 sh -c 'test -t 1 && echo $FLUX_TASK_RANK $(stty size </dev/tty) || echo none' | tr -d '\r' | sort
        printf 'typed' | run -o pty sh -c 'stty -echo; cat >got' >/dev/null; cat got"#;
    assert_eq!(cluster(1, script), "1 24 80\nnone\ntyped");
}
