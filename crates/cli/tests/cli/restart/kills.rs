// SPDX-License-Identifier: MPL-2.0
//! Brokers are killed at random while jobs are submitted and run, and then every job is accounted for.
//!
//! `FERROFLUX_KILLS` sets the number of kills.

use std::collections::BTreeMap;
use std::{env, fs};

use super::{CLUSTER, FUNCTIONS};
use crate::harness::Sandbox;

/// Each task has a node to itself, and exits with the number of its job's nodes.
const TASK: &str = r#"
echo $FLUX_JOB_ID $FLUX_TASK_RANK >>ran
node=held.${FLUX_URI##*/}; mkdir $node || echo $FLUX_JOB_ID >>clashes
ask 'cmd=init pmi_version=1 pmi_subversion=1' >/dev/null
for part in 0 1 2; do seq $((part * $1 + 1)) $((part * $1 + $1)); ask cmd=barrier_in >/dev/null; sleep 0.0$((RANDOM % 5)); done
rmdir $node; exit $FLUX_JOB_SIZE
"#;

/// Starts every broker again whenever it dies, and keeps a few jobs and commits coming.
const BEGIN: &str = r#"
touch ran accepted committed clashes
for host in a b c d; do
    until test -e end; do
        serve $host & echo $! >$host.pid; wait $! || true; rm $host.pid; sleep 0.$((RANDOM % 3))
    done >/dev/null 2>&1 &
done
until test -e stop; do
    number=$((number + 1)) nodes=$((RANDOM % 4 + 1)) lines=$((RANDOM % 8 ? 20 : 40000)) file=$((RANDOM % 3))
    flux kvs put key.$number=kept && echo key.$number >>committed
    test "$(flux jobs -f pending -no {id} | wc -l)" -lt 4 || { sleep 0.05; continue; }
    id=$(submit -xN$nodes -n$nodes $(test $file = 0 && echo -l --output='out.{{id}}') bash task $lines) &&
        echo $id $nodes $lines >>accepted || sleep 0.05
done >/dev/null 2>&1 && touch stopped &
full
"#;

/// Kills one broker or all. Half of the time it first lets a job begin, so that there is progress on any machine.
const KILL: &str = r#"
count=$(wc -l <ran); ((RANDOM % 2)) || eventually "test \$(wc -l <ran) -gt $count"
sleep 0.$((RANDOM % 3))$((RANDOM % 10))
victims=(a a b c d '[a-d]'); eventually "kill -9 \$(cat ${victims[RANDOM % 6]}.pid)"
"#;

const END: &str = r#"
touch stop; hold stopped; eventually 'flux queue drain'; full
flux jobs -ac0 -no '{id} {returncode} {exception.type}' >listed
xargs -r flux kvs get <committed >kept
"#;

const OUTPUTS: &str = r#"
while read id _; do test -e out.$id || flux job attach -l $id >out.$id 2>/dev/null </dev/null || true; done
"#;

#[test]
fn real_kills_lose_nothing() {
    let kills: usize = env::var("FERROFLUX_KILLS").map_or(12, |count| count.parse().unwrap());
    let sandbox = Sandbox::new();
    let run = |script: &str| sandbox.outside(&format!("{FUNCTIONS}{CLUSTER}{script}"));
    let read = |name: &str| fs::read_to_string(sandbox.path(name)).unwrap();
    sandbox.write("task", TASK);
    run(BEGIN);
    (0..kills).for_each(|_| drop(run(KILL)));
    run(END);

    let (accepted, listed, ran) = (read("accepted"), read("listed"), read("ran"));
    for chunk in accepted.lines().collect::<Vec<_>>().chunks(50) {
        run(&format!("{} <<'END'\n{}\nEND", OUTPUTS.trim(), chunk.join("\n")));
    }
    run("touch end; flux shutdown --quiet");
    let results: BTreeMap<_, _> = listed.lines().filter_map(|line| line.trim().split_once(' ')).collect();
    let mut starts = BTreeMap::<_, usize>::new();
    ran.lines().for_each(|task| *starts.entry(task).or_default() += 1);
    assert!(starts.values().all(|count| *count == 1), "a task has started twice: {starts:?}");
    assert_eq!(read("clashes"), "", "these jobs found their node in use");
    assert_eq!(read("kept").lines().count(), read("committed").lines().count());
    assert!(!accepted.is_empty());
    for line in accepted.lines() {
        let [id, nodes, lines] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert_eq!(results.get(id), Some(&nodes), "the result of job {id}");
        let output = read(&format!("out.{id}"));
        for task in 0..nodes.parse().unwrap() {
            assert!(starts.contains_key(&*format!("{id} {task}")), "task {task} of job {id} has not run");
            let label = format!("{task}: ");
            let numbers = output.lines().filter_map(|line| line.strip_prefix(&label)).map(|text| text.parse().ok());
            assert!(numbers.eq((1..=3 * lines.parse::<u32>().unwrap()).map(Some)), "task {task} of job {id}: output");
        }
    }
    eprintln!("{kills} kills, {} jobs, {} commits", accepted.lines().count(), read("committed").lines().count());
}
