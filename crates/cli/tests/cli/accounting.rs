// SPDX-License-Identifier: MPL-2.0
//! `flux usage` and `flux metrics`.

use crate::harness::{assert_mentions, configured};

const MACHINE: &str = "fake-resources = {nnodes = 4, cores-per-node = 8, gpus-per-node = 2}
queues.a = {}\nqueues.b = {}\npolicy.jobspec.defaults.system.queue = 'a'";

/// `start` leaves a mock job running. `per_hour` prints each line's keys, and its hours over those of the job `$1`.
const HELPERS: &str = r#"
flux queue start --all --quiet
start() { local id=$(flux submit -S exec.test.run_duration=1h "$@" true); event $id start; echo $id; }
stop() { flux cancel $1; event $1 clean; eventually "field $1 state | grep INACTIVE"; }
per_hour() {
    local seconds=$(field $1 runtime); shift
    flux usage "$@" -no '{name}{queue}{bank}: {njobs} {node_hours:.12f} {core_hours:.12f} {gpu_hours:.12f}' |
        awk -v h=$seconds '{printf "%s %d %.1f %.1f %.1f\n", $1, $2, $3*3600/h, $4*3600/h, $5*3600/h}'
}
"#;

fn run(script: &str) -> String {
    configured("", MACHINE, &format!("{HELPERS}{script}"))
}

#[test]
fn usage_counts_a_fraction_of_a_gpu_as_that() {
    let script = "id=$(start -n3 -g0.5 --job-name=halves); stop $id; per_hour $id --by=name";
    assert_eq!(run(script), "halves: 1 1.0 3.0 1.5");
}

#[test]
fn usage_sums_what_each_group_held_within_the_window() {
    let script = r#"
        wide=$(start -N2 -n2 -c3 -g1 --job-name=wide -B physics); stop $wide
        small=$(start -n1 -q b --job-name=small); stop $small
        flux submit --urgency=hold true >/dev/null
        per_hour $wide --by=name,bank -q a; per_hour $small --by=queue -q b
        per_hour $small --by=none --since=$(field $small t_submit)
        middle=$(flux jobs -no '{t_run} {t_cleanup}' $wide | awk '{printf "%.6f", ($1 + $2) / 2}')
        per_hour $wide --by=none --until=$middle
        running=$(start); eventually "field $running state | grep RUN"
        flux usage | awk '{print $1, $2}' | sed "s/^$(id -un) /me /"; flux usage -nu 54321
        fails flux usage --by=colour >/dev/null; fails flux usage --since=-1h --until=-2h"#;
    let expected = "widephysics: 1 2.0 6.0 2.0\nb: 1 1.0 1.0 0.0\n: 1 1.0 1.0 0.0\n: 1 1.0 3.0 1.0
USER JOBS\nme 3\nflux-usage: --since is later than --until";
    assert_eq!(run(script), expected);
}

#[test]
fn usage_follows_a_job_that_grows() {
    let script = r#"
        id=$(start -N1); flux job grow $id -N2 >/dev/null; stop $id
        grown=$(flux job eventlog -p R-history $id | awk 'END {print $1}')
        ratio() { flux usage "$@" -no '{node_hours:.12f}' | awk -v s=$seconds '{printf "%.1f\n", $1 * 3600 / s}'; }
        seconds=$(field $id t_run | awk "{print $grown - \$1}") ratio --until=$grown
        seconds=$(field $id t_cleanup | awk "{print \$1 - $grown}") ratio --since=$grown"#;
    assert_eq!(run(script), "1.0\n3.0");
}

#[test]
fn metrics_count_jobs_queues_and_resources() {
    let script = r#"
        stop $(start); id=$(start -n1 -c3 -g1 -q b); flux queue stop a >/dev/null; flux resource drain 3
        eventually "field $id state | grep RUN"; flux metrics"#;
    let samples = [
        "# TYPE flux_jobs gauge",
        "flux_jobs{state=\"run\"} 1\n",
        "flux_inactive_jobs{result=\"canceled\"} 1\n",
        "flux_queue_jobs{queue=\"a\",state=\"run\"} 0\n",
        "flux_queue_jobs{queue=\"b\",state=\"run\"} 1\n",
        "flux_queue_started{queue=\"a\"} 0\nflux_queue_started{queue=\"b\"} 1\n",
        "flux_cores{state=\"all\"} 32\nflux_cores{state=\"free\"} 21\nflux_cores{state=\"allocated\"} 3\n",
        "flux_gpus{state=\"down\"} 2\n",
        "flux_ranks{state=\"drained\"} 1\n",
        "\n# EOF",
    ];
    assert_mentions(&run(script), &samples);
}

#[test]
fn metrics_are_served_despite_a_silent_client() {
    let script = r#"
        read -r url < <(flux metrics --listen=0); port=${url##*:}; port=${port%/*}
        ask() { exec 4<>/dev/tcp/127.0.0.1/$port; printf '%s HTTP/1.1\r\nHost: localhost\r\n\r\n' "$*" >&4; cat <&4; }
        exec 3<>/dev/tcp/127.0.0.1/$port
        ask GET /metrics; ask GET /other; ask DELETE /metrics; fails flux metrics --listen=$port
        flux module remove job-list; ask GET /metrics"#;
    let answers = [
        "200 OK",
        "openmetrics-text",
        "flux_jobs{",
        "# EOF",
        "404",
        "405",
        "cannot listen",
        "503",
        "job-list",
    ];
    assert_mentions(&run(script), &answers);
}
