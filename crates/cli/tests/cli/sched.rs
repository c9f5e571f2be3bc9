// SPDX-License-Identifier: MPL-2.0
//! The scheduler in an instance, `flux job explain` and `flux simulate`.

use ferroflux_client::Client;
use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, Priority};
use ferroflux_wire::proto::sched::{Alloc, AllocResult, CancelAlloc, Free, Prioritize, ResourceStatus};
use serde_json::{Value, json};

use crate::harness::{Instance, Sandbox, assert_mentions, configured};

/// Two nodes of 4 cores and 8G.
const MACHINE: &str = r#"
    resource.noverify = true
    resource.config = [{ hosts = "n[0-1]", cores = "0-3", memory = "8G" }]
"#;

/// Runs a script on [`MACHINE`], where `hold` submits a job that stays until it is canceled.
#[track_caller]
fn on_machine(config: &str, script: &str) -> String {
    let script =
        format!("hold() {{ flux submit -S exec.test.run_duration=1h \"$@\" true; }}\n{script}\nflux cancel --all");
    configured("-s2 --test-hosts='n[0-1]'", &format!("{MACHINE}{config}"), &script)
}

#[test]
fn a_short_job_backfills_and_the_others_say_why_they_wait() {
    let out = on_machine(
        "",
        r#"
        first=$(hold -n7 -t 10m); wide=$(hold -n8 -t 10m); long=$(hold -t 20m); event $(hold -t 5m) start
        field $wide contextual_info
        flux job explain $long | sed "s/$wide/WIDE/"
        flux job explain $first
        "#,
    );
    assert_mentions(
        &out,
        &[
            "eta:",
            "needs 8 cores, 0 free",
            "waits: needs 1 core, 0 free",
            "core",
            "short",
        ],
    );
    assert_mentions(
        &out,
        &[
            "2  without 1 core free",
            "Ahead of it: WIDE\n",
            "easy",
            "is not waiting: its state is RUN",
        ],
    );
}

#[test]
fn an_explanation_has_a_json_form() {
    let out = on_machine(
        "",
        r#"
        event $(hold -N2 -n2 --mem=6G -t 10m) start
        id=$(hold --mem=3G -t 1m)
        eventually "flux job explain $id | grep memory"; flux job explain --json $id
        "#,
    );
    let explanation: Value = serde_json::from_str(&out).unwrap();
    let memory = explanation["resources"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["type"] == "memory")
        .unwrap();
    assert_eq!(
        [&memory["needed"], &memory["free"], &memory["total"]],
        [3u64 << 30, 4 << 30, 16 << 30]
    );
    assert_eq!(
        explanation["ruled_out"],
        json!([{"condition": "without 3G of memory free", "nodes": 2}])
    );
    assert!(explanation["t_estimate"].is_f64() && explanation["state"] == "SCHED");
}

#[test]
fn a_job_that_the_scheduler_lacks_is_explained_too() {
    let out = on_machine(
        "",
        r#"
        held=$(hold --urgency=hold); event $held priority; flux job explain $held
        after=$(hold --dependency=afterok:$held); flux job explain $after
        flux queue stop -m repairs >/dev/null; id=$(hold); event $id priority; flux job explain $id
        fails flux job explain f1111
        "#,
    );
    assert_mentions(
        &out,
        &[
            "waits: held; `flux",
            "waits: depends on after-success",
            "waits: queue stopped: repairs",
        ],
    );
}

#[test]
fn a_waiting_job_is_denied_when_it_becomes_impossible() {
    let out = on_machine(
        "",
        r#"
        fails hold -n9
        flux resource property add fast n1; flux resource drain n1
        id=$(hold --requires=fast); eventually "flux job explain $id | grep drained"
        flux resource property remove fast n1
        event $id clean; field $id exception.type; field $id exception.note
        "#,
    );
    assert_mentions(
        &out,
        &[
            "9 cores, but the instance has 8",
            "alloc\nno node meets the constraint 'fast'",
        ],
    );
}

#[test]
fn allocations_survive_a_reload_of_the_scheduler_or_of_those_it_talks_to() {
    let out = on_machine(
        "",
        r#"
        big=$(hold -N2 -n2 --mem=6G); event $big start
        next=$(hold --mem=3G)
        for module in sched resource job-manager; do
            flux module reload $module
            event $(flux submit -t 1m -S exec.test.run_duration=1ms true) clean
            field $next state
        done
        flux cancel $big; event $next start
        "#,
    );
    assert_eq!(out, "SCHED\nSCHED\nSCHED");
}

#[test]
fn no_job_is_lost_to_reloads_under_load() {
    let out = on_machine(
        "",
        r#"
        flux submit --cc=1-300 --quiet --wait -S exec.test.run_duration=5ms true &
        for _ in 1 2 3 4 5 6; do flux module reload sched; done
        wait $!
        flux jobs -a -no '{result}' | uniq -c | xargs
        "#,
    );
    assert_eq!(out, "300 COMPLETED");
}

#[test]
fn policies_follow_the_configuration() {
    let out = on_machine(
        "sched = { queue-policy = 'fcfs', match-policy = 'high', queue-depth = 2 }",
        r#"
        first=$(hold -t 10m); event $first start; field $first nodelist
        wide=$(hold -n8 -t 10m); short=$(hold -t 1m); last=$(hold -t 1m); event $last priority
        eventually "flux job explain $short | grep fcfs"; field $short contextual_info; flux job explain $last
        sed 's/fcfs/lifo/' instance.toml | fails flux config load
        sed 's/fcfs/easy/; s/= 2 /= 9 /' instance.toml | flux config load
        event $last start; field $wide state
        "#,
    );
    assert_mentions(
        &out,
        &[
            "n1\nbehind other jobs\n",
            "scheduler's queue is full",
            "choose one of fcfs",
            "SCHED",
        ],
    );
}

/// Four cores. The third job fits beside the first, and ends before the second can start.
const TRACE: &str = "; MaxProcs: 4\r\n\
    1 0 0 100 3 -1 -1 3 100 -1 1 1 1 -1 -1 -1 -1 -1\r\n\
    2 0 0 100 4 -1 -1 4 100 -1 1 1 1 -1 -1 -1 -1 -1\r\n\
    3 0 0 50 1 -1 -1 1 50 -1 1 1 1 -1 -1 -1 -1 -1\r\n\
    4 0 0 50 9 -1 -1 9 50 -1 1 1 1 -1 -1 -1 -1 -1";

#[test]
fn simulate_compares_policies() {
    let sandbox = Sandbox::new();
    sandbox.write("log.swf", format!("\u{feff}{TRACE}"));
    let out = sandbox.outside("flux simulate --policy=fcfs --policy=easy --json --plot=waits.svg log.swf");
    let reports: Vec<Value> = out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let figures = |report: &Value| {
        [
            "/jobs",
            "/skipped",
            "/mean_bounded_slowdown",
            "/wait/p50",
            "/utilisation",
        ]
        .map(|at| report.pointer(at).unwrap().as_f64().unwrap())
    };
    assert_eq!(figures(&reports[0]), [3.0, 1.0, 8.0 / 3.0, 100.0, 0.75]);
    assert_eq!(figures(&reports[1]), [3.0, 1.0, 4.0 / 3.0, 0.0, 0.9375]);
    assert_mentions(
        &sandbox.outside("cat waits.svg"),
        &["<svg", "<polyline", "fcfs", "<polyline", "easy", "</svg>"],
    );
    let table = sandbox.outside("gzip <log.swf | flux simulate --cores=9 -");
    assert_mentions(&table, &["4 jobs on 9 cores, 0 skipped", "SLOWDOWN", "easy"]);
}

#[test]
fn simulate_knows_the_users_and_run_times_of_the_log() {
    let line =
        |run, cores, limit, user| format!("1 0 0 {run} {cores} -1 -1 {cores} {limit} -1 1 {user} 1 -1 -1 -1 -1 -1\n");
    let sandbox = Sandbox::new();
    sandbox.write(
        "log.swf",
        [
            line(99, 1, 99, 1),
            line(10, 2, 10, 2),
            line(20, 1, 20, 1),
            line(5, 1, 50, 1),
        ]
        .concat(),
    );
    let mean_wait = |options: &str| {
        let report = sandbox.outside(&format!(
            "flux simulate --cores=2 --json -p easy-shortest {options} log.swf"
        ));
        serde_json::from_str::<Value>(&report).unwrap()["wait"]["mean"]
            .as_f64()
            .unwrap()
    };
    assert_eq!(
        ["", "--exact-estimates", "--favor=2"].map(mean_wait),
        [29.75, 26.0, 12.5]
    );
    assert_mentions(
        &sandbox.outside("fails flux simulate --cores=2 --favor=3 log.swf"),
        &["no job of user 3"],
    );
}

#[test]
fn simulate_names_what_is_wrong() {
    let sandbox = Sandbox::new();
    sandbox.write("log.swf", TRACE.replace("3 0 0 50", "3 0 0 long"));
    let out = sandbox
        .outside("fails flux simulate log.swf; fails flux simulate none.swf; fails flux simulate -p lifo log.swf");
    assert_mentions(
        &out,
        &[
            "log.swf: line 4: field 4 (run time)",
            "none.swf: No such file",
            "choose one of fcfs",
        ],
    );
}

#[test]
fn the_separate_requests_of_rfc_27_are_served() {
    let instance = Instance::start("--conf=fake-resources.nnodes=2 --conf=fake-resources.cores-per-node=1");
    let mut flux = instance.client();
    let jobspec = |nodes| json!({"resources": [{"type": "slot", "count": nodes, "label": "a", "with": [{"type": "node", "count": 1}]}]});
    let allocated = |flux: &mut Client| flux.call(&ResourceStatus).unwrap().allocated.to_string();
    assert_eq!(allocated(&mut flux), "");
    let error = flux
        .call_json("feasibility.check", json!({"jobspec": jobspec(3)}))
        .unwrap_err();
    assert_mentions(&error.text, &["3 nodes", "has 2"]);

    // These responses have no matchtag, so they are taken in the order in which they come.
    let [too_big, first, second, third] = [(4, 3), (1, 2), (2, 1), (3, 1)].map(|(id, nodes)| {
        let request = json!({"id": id, "priority": 16, "userid": 0, "jobspec": jobspec(nodes)});
        flux.send(&serde_json::from_value::<Alloc>(request).unwrap()).unwrap()
    });
    assert!(matches!(
        flux.wait(&too_big).unwrap().verdict,
        AllocResult::Deny(Some(_))
    ));
    let AllocResult::Success {
        resources: Some(resources),
        ..
    } = flux.wait(&first).unwrap().verdict
    else {
        panic!()
    };
    assert_eq!(
        instance.run(&format!(
            "flux kvs get {} | flux R decode --short",
            JobId(1).kvs_key("R")
        )),
        "rank[0-1]/core0"
    );

    flux.send(&Prioritize {
        jobs: vec![(JobId(3), Priority(17))],
    })
    .unwrap();
    let part = resources.restrict(&"1".parse().unwrap());
    flux.send(&Free {
        id: AttemptId::first(JobId(1)),
        resources: Some(part.into()),
        last: false,
    })
    .unwrap();
    assert!(matches!(
        flux.wait(&third).unwrap().verdict,
        AllocResult::Success { .. }
    ));
    flux.send(&CancelAlloc {
        id: AttemptId::first(JobId(2)),
    })
    .unwrap();
    assert!(matches!(flux.wait(&second).unwrap().verdict, AllocResult::Cancel));
    flux.send(&Free {
        id: AttemptId::first(JobId(1)),
        resources: None,
        last: true,
    })
    .unwrap();
    assert_eq!(allocated(&mut flux), "rank1/core0");
}
