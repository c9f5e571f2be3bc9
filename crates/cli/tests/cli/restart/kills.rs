// SPDX-License-Identifier: MPL-2.0
//! Brokers are killed at random while jobs are submitted and run, and then every job is accounted for.
//!
//! `FERROFLUX_KILLS` sets the number of kills.

use std::collections::BTreeMap;
use std::{env, fs};

use super::{CLUSTER, FUNCTIONS};
use crate::harness::Sandbox;

/// Each task has a node to itself, and exits with the number of its job's nodes. So every attempt fails, and
/// `--retry=1` gives exactly two. With `$2` it expects input.
const TASK: &str = r#"
echo $FLUX_JOB_ID $FLUX_TASK_RANK $FLUX_JOB_ATTEMPT >>ran
ls alive.$FLUX_JOB_ID.* 2>/dev/null | grep -v "\.$FLUX_JOB_ATTEMPT$" >>clashes
alive=alive.$FLUX_JOB_ID.$FLUX_TASK_RANK.$FLUX_JOB_ATTEMPT; touch $alive
node=held.${FLUX_URI##*/}; mkdir $node || echo $FLUX_JOB_ID >>clashes
ask 'cmd=init pmi_version=1 pmi_subversion=1' >/dev/null
for part in 0 1 2; do seq $((part * $1 + 1)) $((part * $1 + $1)); ask cmd=barrier_in >/dev/null; sleep 0.0$((RANDOM % 5)); done
test -z "$2" || cmp - <(seq $2)
rm $alive; rmdir $node; exit $FLUX_JOB_SIZE
"#;

/// Starts every broker again whenever it dies, and keeps a few jobs and commits coming. On the first and the
/// last level of the tree, one `flux run` follows another.
///
/// A line of `accepted` has a job's id, its nodes, the lines of each of its three parts, its attempts, and how many of
/// those its output shows.
const BEGIN: &str = r#"
touch ran attached accepted committed clashes
for host in a b c d; do
    until test -e end; do
        serve $host & echo $! >$host.pid; wait $! || true; rm $host.pid; sleep 0.$((RANDOM % 3))
    done >/dev/null 2>&1 &
done
until test -e stop; do
    number=$((number + 1)) nodes=$((RANDOM % 4 + 1)) lines=$((RANDOM % 8 ? 20 : 40000)) file=$((RANDOM % 3))
    retries=$((RANDOM % 3 == 0))
    flux kvs put key.$number=kept && echo key.$number >>committed
    test "$(flux jobs -f pending -no {id} | wc -l)" -lt 4 || { sleep 0.05; continue; }
    id=$(submit --retry=$retries -o pmi=simple -xN$nodes -n$nodes \
        $(test $file = 0 && echo -l --output='out.{{id}}') bash task $lines) &&
        echo $id $nodes $lines $((retries + 1)) $((file ? 1 : retries + 1)) >>accepted || sleep 0.05
done >/dev/null 2>&1 && touch stopped &
for host in a c; do
    until test -e stop; do
        retries=$((RANDOM % 3 == 0))
        seq 100000 | on $host flux run -v -l --retry=$retries -o cpu-affinity=off -xN2 -n2 bash task 20 100000 \
            >$host.out 2>$host.err && status=0 || status=$?
        id=$(sed -n 's/^jobid: //p' $host.err); test -n "$id" || { sleep 0.1; continue; }
        mv $host.out out.$id; mv $host.err err.$id
        echo $id 2 20 $((retries + 1)) $((retries + 1)) >>accepted; echo $id $status >>attached
    done >/dev/null 2>&1 && touch $host.stopped &
done
full
"#;

/// Kills one broker or all. Half of the time it first lets a job begin, so that there is progress on any machine.
const KILL: &str = r#"
count=$(wc -l <ran); ((RANDOM % 2)) || eventually "test \$(wc -l <ran) -gt $count"
sleep 0.$((RANDOM % 3))$((RANDOM % 10))
victims=(a a b c d '[a-d]'); eventually "kill -9 \$(cat ${victims[RANDOM % 6]}.pid)"
"#;

const END: &str = r#"
touch stop; hold stopped; hold a.stopped; hold c.stopped; eventually 'flux queue drain'; full
flux jobs -ac0 -no '{id} {returncode} {attempts} {exception.type}' >listed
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
    for _ in 0..kills {
        run(KILL);
    }
    run(END);

    let (accepted, listed, ran) = (read("accepted"), read("listed"), read("ran"));
    for chunk in accepted.lines().collect::<Vec<_>>().chunks(50) {
        run(&format!("{} <<'END'\n{}\nEND", OUTPUTS.trim(), chunk.join("\n")));
    }
    run("touch end; flux shutdown --quiet");
    let results: BTreeMap<_, _> = listed.lines().filter_map(|line| line.trim().split_once(' ')).collect();
    let mut starts = BTreeMap::<_, usize>::new();
    for task in ran.lines() {
        *starts.entry(task).or_default() += 1;
    }
    let twice: Vec<_> = starts.iter().filter(|(_, count)| **count > 1).collect();
    let lost: Vec<_> = accepted
        .lines()
        .filter_map(|line| fault_of(line, &results, &starts, read))
        .collect();
    let [jobs, attached, commits] = ["accepted", "attached", "committed"].map(|name| read(name).lines().count());
    eprintln!(
        "{kills} kills, {commits} commits, {jobs} jobs ({attached} under flux run): {} lost or wrong, {} tasks run twice",
        lost.len(),
        twice.len()
    );
    assert!(jobs > 0 && lost.is_empty() && twice.is_empty(), "{lost:#?}\n{twice:#?}");
    assert_eq!(
        read("clashes"),
        "",
        "these jobs found their node in use, or another of their attempts running"
    );
    assert_eq!(read("kept").lines().count(), commits);
    for (id, status) in read("attached").lines().filter_map(|line| line.split_once(' ')) {
        assert_eq!(status, "2", "flux run said:\n{}", read(&format!("err.{id}")));
    }
}

/// Says what is wrong with the job of a line of `accepted`.
fn fault_of(
    line: &str,
    results: &BTreeMap<&str, &str>,
    starts: &BTreeMap<&str, usize>,
    read: impl Fn(&str) -> String,
) -> Option<String> {
    let [id, nodes, lines, attempts, shown] = line.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    if results.get(id) != Some(&&*format!("{nodes} {attempts}")) {
        return Some(format!("job {id} has the result {:?}", results.get(id)));
    }
    let output = read(&format!("out.{id}"));
    let is_right = |task: &u32| {
        let label = format!("{task}: ");
        let numbers = output
            .lines()
            .filter_map(|line| line.strip_prefix(&label))
            .map(|text| text.parse().ok());
        let expected = (0..shown.parse::<u32>().unwrap()).flat_map(|_| 1..=3 * lines.parse::<u32>().unwrap());
        let has_run = |attempt: u32| starts.contains_key(&*format!("{id} {task} {attempt}"));
        (0..attempts.parse().unwrap()).all(has_run) && numbers.eq(expected.map(Some))
    };
    let wrong = (0..nodes.parse().unwrap()).find(|task| !is_right(task))?;
    Some(format!("task {wrong} of job {id} has not run, or its output is wrong"))
}
