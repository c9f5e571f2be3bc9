// SPDX-License-Identifier: MPL-2.0
//! Fractions of a GPU, from the command line to the task.

use crate::harness::{Sandbox, assert_mentions, configured};

const NODE: &str = "resource = {noverify = true, config = [{hosts = 'n0', cores = '0-15', gpus = '0-1'}]}\n";

#[test]
fn each_task_sees_the_one_gpu_that_its_fraction_is_on() {
    let script = r#"
        show='echo $CUDA_VISIBLE_DEVICES'
        flux run -o cpu-affinity=off -l -n3 -g0.5 sh -c "$show" | sort
        flux run -o cpu-affinity=off --resources-shape='slot/[core;gpu{unit:25%}]' sh -c "$show"
        flux run -o cpu-affinity=off -g2.00 sh -c "$show"
        flux alloc -o cpu-affinity=off -n1 -g0.5 flux run -o cpu-affinity=off -g1 sh -c "$show""#;
    assert_eq!(
        configured("--test-hosts=n0 -s1", NODE, script),
        "0: 0\n1: 0\n2: 1\n0\n0,1\n0"
    );
}

#[test]
fn fractions_stay_taken_over_a_reload_and_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.write("instance.toml", NODE);
    sandbox.write(
        "first.sh",
        r#"mock() { flux submit -S exec.test.run_duration=1h "$@" true; }
        for _ in 1 2; do event $(mock -g0.75) start; done
        flux module reload sched
        mock -g0.5 >waiting
        event $(mock -g0.25 --urgency=20) start
        flux job explain $(<waiting) | grep -o -m1 'needs a node with 0.5 of a gpu free'
        kill -9 $(flux getattr broker.pid)"#,
    );
    let script = r#"
        start() { flux start --test-hosts=n0 -s1 --config-path=instance.toml -Sstatedir=state bash -ec "$1"; }
        mkdir state; start "$(<first.sh)" || true
        start 'flux run -S exec.test.run_duration=1ms -g0.25 --urgency=20 true
            flux jobs -f running -no {state} | xargs; field $(<waiting) state; flux cancel --all 2>/dev/null'"#;
    assert_eq!(
        sandbox.outside(script),
        "needs a node with 0.5 of a gpu free\nRUN RUN RUN\nSCHED"
    );
}

#[test]
fn limits_count_the_sum_of_the_fractions_and_bad_amounts_are_refused() {
    let config = format!("{NODE}policy.limits.job-size.max.ngpus = 1");
    let script = r#"
        flux run -S exec.test.run_duration=1ms -n4 -g0.25 true
        fails flux submit -n5 -g0.25 true
        for amount in 1.5 0.00001 half 0,5; do fails flux submit -g$amount true; done
        fails flux submit -N1 --gpus-per-node=0.5 true"#;
    let expected = [
        "gpu count of 2 exceeds the policy limit of 1",
        "or a fraction of one from 0.0001 to 1, not \"1.5\"",
        "not \"0.00001\"",
        "not \"half\"",
        "not \"0,5\"",
        "--gpus-per-node",
    ];
    assert_mentions(&configured("--test-hosts=n0 -s1", &config, script), &expected);
}
