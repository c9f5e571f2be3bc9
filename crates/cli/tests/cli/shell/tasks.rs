// SPDX-License-Identifier: MPL-2.0
//! Which tasks are started, on which nodes, and in which environment.

use super::{cluster, machine};
use crate::harness::assert_mentions;

#[test]
fn tasks_know_their_place() {
    let script = r#"run -N2 -n3 sh -c 'echo $FLUX_TASK_RANK $FLUX_TASK_LOCAL_ID $FLUX_JOB_SIZE $FLUX_JOB_NNODES \
        $(flux getattr rank) {{task.id}} {{node.name}}' | sort"#;
    assert_eq!(cluster(2, script), "0 0 3 2 0 0 n0\n1 1 3 2 0 1 n0\n2 0 3 2 1 2 n1");
}

#[test]
fn tasks_get_the_surroundings_of_the_submitter() {
    let script = r#"
        mkdir 'a dir'; umask 027; ulimit -Sn 123
        flux run --cwd='a dir' --env=X="$(printf 'caf\351')" --env='Y={{size}}' -o oom.adjust=700 sh -c '
            basename "$(pwd)"; umask; ulimit -n; printf %s "$X" | od -An -tx1; echo $Y; cat /proc/self/oom_score_adj'
        flux run grep -E '^Sig(Blk|Ign)' /proc/self/status | while read name mask; do echo $((0x$mask & 0x7fffffff)); done
        flux run -o pmi=off sh -c 'ls /proc/$$/fd' | xargs"#;
    assert_eq!(machine(script), "a dir\n0027\n123\n 63 61 66 e9\n1\n700\n0\n0\n0 1 2");
}

#[test]
fn a_task_is_bound_to_its_core() {
    let script = r#"
        allowed() { flux run "$@" grep Cpus_allowed_list /proc/self/status | cut -f2; }
        ours=$(grep Cpus_allowed_list /proc/self/status | cut -f2); first=${ours%%[-,]*}
        test "$(allowed -o cpu-affinity=off)" = "$ours"
        test "$(allowed -o cpu-affinity=map:$first)" = "$first"
        test "$(allowed -o cpu-affinity=dry-run,map:$first 2>/dev/null)" = "$ours"
        cores=$(flux resource list -s all -no {ncores})
        test $(allowed -n$cores -o cpu-affinity=per-task | sort -u | wc -l) = $cores
        test $(allowed -n$cores | sort -u | wc -l) = 1
        fails flux run -N1 --tasks-per-node=2 -o cpu-affinity=map:$first true"#;
    assert_mentions(&machine(script), &["the map has 1 entries"]);
}

#[test]
fn tasks_see_only_their_gpus() {
    let script = r#"
        visible() { run "$@" sh -c 'echo ${CUDA_VISIBLE_DEVICES-unset}' | sort | xargs; }
        visible; visible -n2 -g1; visible -n2 -g1 -o gpu-affinity=per-task; visible -g1 -o gpu-affinity=off"#;
    assert_eq!(cluster(1, script), "-1\n0,1 0,1\n0 1\nunset");
}

#[test]
fn ranks_follow_the_task_map() {
    let script = r#"
        placed() { run -N2 -n4 --taskmap="$1" echo {{task.id}}{{node.name}} | sort | xargs; }
        printf '\357\273\277n1\r\n\r\nn0' >hosts
        placed cyclic; placed 'manual:1-2;0,3'; placed hostfile:hosts"#;
    assert_eq!(cluster(2, script), "0n0 1n1 2n0 3n1\n0n1 1n0 2n0 3n1\n0n1 1n0 2n1 3n0");
}

#[test]
fn one_job_runs_several_programs() {
    let script = r#"
        cat >spec.yaml <<'END'
version: 999
resources:
- type: node
  count: 2
  with:
  - {type: slot, label: reader, count: 1, with: [{type: core, count: 1}]}
  - {type: slot, label: solver, count: 1, with: [{type: core, count: 2}, {type: gpu, count: 1}]}
tasks:
- {slot: reader, count: {total: 1}, command: [sh, -c, 'echo $FLUX_TASK_RANK {{node.name}} $WHO $CUDA_VISIBLE_DEVICES']}
- slot: solver
  count: {per_resource: {type: core, count: 1}}
  distribution: cyclic
  attributes: {environment: {WHO: solver}}
  command: [sh, -c, 'echo $FLUX_TASK_RANK {{node.name}} $WHO $CUDA_VISIBLE_DEVICES']
attributes: {system: {environment: {WHO: job}, shell: {options: {cpu-affinity: "off"}}}}
END
        flux job attach $(flux job submit spec.yaml) | sort"#;
    assert_eq!(
        cluster(2, script),
        "0 n0 job -1\n1 n0 solver 0\n2 n1 solver 0\n3 n0 solver 0\n4 n1 solver 0"
    );
}

#[test]
fn the_number_of_tasks_follows_the_slots_that_were_granted() {
    let script = r#"
        placed() {
            echo "{version: 999, resources: [$1], attributes: {system: {shell: {options: {cpu-affinity: 'off'}}}},
                tasks: [{slot: s, count: $2, command: [/bin/echo, '{{node.id}}']}]}" >spec.yaml
            flux job attach $(flux job submit spec.yaml) | sort | xargs
        }
        slot() { echo "{type: slot, label: s, count: $1, with: [$2]}"; }
        cores='{type: core, count: 2}'
        placed "$(slot '{min: 1}' "$cores")" '{per_slot: 1}'
        placed "{type: node, count: '1-8', with: [$(slot 1 "$cores")]}" '{per_slot: 3}'
        placed "$(slot 2 "{type: node, count: 1, with: [$cores]}")" '{total: 5}'
        placed "$(slot 1 "{type: node, count: 2, with: [$cores]}")" '{per_resource: {type: node, count: 2}}'"#;
    assert_eq!(cluster(2, script), "0 0 1 1\n0 0 0 1 1 1\n0 0 0 1 1\n0 0 1 1");
}

#[test]
fn a_job_has_a_directory_with_its_files_while_it_runs() {
    let script = r#"
        printf '#!/bin/sh\necho $FLUX_JOB_TMPDIR >where; cd $FLUX_JOB_TMPDIR; cat data; mkdir -p a/b; chmod 0 a' >prog
        chmod +x prog; echo payload >data
        flux run --add-file=data --add-file=prog {{tmpdir}}/prog
        test ! -e "$(cat where)""#;
    assert_eq!(machine(script), "payload");
}

#[test]
fn what_cannot_start_fails_with_the_cause() {
    let script = r#"
        touch plain
        code run /no/such; code run ./plain; code run --cwd=/no/such true
        run /no/such 2>&1 || true
        fails run --cwd=/no/where true
        fails run --output=plain/out true
        fails run --input=/no/in true
        fails run -N2 --taskmap=hostfile:/no/hosts true
        run --output=out /no/prog 2>/dev/null || cat out"#;
    let causes = [
        "127\n126\n1\n",
        "/no/such: No such file",
        "/no/where",
        "plain/out",
        "/no/in",
        "/no/hosts",
        "/no/prog",
    ];
    assert_mentions(&cluster(2, script), &causes);
}

#[test]
fn tasks_are_listed_while_they_run_and_afterwards() {
    let script = r#"
        id=$(submit -N2 -n2 sh -c 'test $FLUX_TASK_RANK = 0 && exit 3; echo $$ >pid; exec sleep 300')
        written pid; eventually "flux job tasks $id | grep exited"
        test $(flux job hostpids -r1 $id) = n1:$(cat pid)
        listed() { flux job tasks -n $id | awk '{print $1, $2, $4, $5}'; }
        listed; flux cancel $id; event $id clean; listed
        fails flux job hostpids $id; fails flux job tasks $(submit --urgency=hold true)"#;
    let listed = "0 n0 exited 3\n1 n1 running -\n0 n0 exited 3\n1 n1 killed 143\n";
    assert_mentions(&cluster(2, script), &[listed, "no running tasks", "has not started"]);
}

#[test]
fn another_job_shell_runs_once_on_each_node() {
    let script = r#"
        printf '#!/bin/sh\necho $1 $FLUX_KVS_NAMESPACE >%s/ran.$(flux getattr rank); echo hello >&2' $PWD >shell
        chmod +x shell
        id=$(submit -N2 -n4 -S exec.job_shell=$PWD/shell -o its-own-option false); flux job status $id
        n=$(flux job id $id); test "$(cat ran.0 ran.1 | xargs)" = "$n job-$n $n job-$n"
        flux job eventlog -p exec $id | cut -d' ' -f2 | sort | uniq -c | xargs"#;
    assert_eq!(
        cluster(2, script),
        "1 complete 1 done 1 init 2 log 1 shell-exit 1 starting"
    );
}

#[test]
fn a_mock_job_starts_nothing() {
    let script = r#"
        mock() { submit -S exec.test.run_duration="$@" touch ran; }
        code flux job status $(mock 1ms); code flux job status $(mock 1ms -S exec.test.wait_status=768)
        id=$(mock 1h -t 0.1s); event $id clean; field $id result
        id=$(mock 1h); event $id start; flux cancel $id; event $id clean; field $id result
        flux job eventlog -p exec $id | cut -d' ' -f2 | xargs
        test ! -e ran; fails mock 1ms -S exec.test.typo=1"#;
    assert_mentions(
        &cluster(1, script),
        &["0\n3\nTIMEOUT\nCANCELED\ninit starting complete done\n", "typo"],
    );
}

#[test]
fn a_task_map_may_have_an_empty_value_as_flux_core_sends_it() {
    let script = r#"
        for scheme in block cyclic; do
            id=$(flux submit -N2 -n4 -o "taskmap={\"scheme\": \"$scheme\", \"value\": \"\"}" true)
            event $id clean; flux job taskmap $id
        done"#;
    assert_eq!(cluster(2, script), "[[0,2,2,1]]\n[[0,2,1,2]]");
}

#[test]
fn a_listing_counts_the_tasks_of_a_count_range_or_shows_none() {
    let script = r#"
        ranged() { flux run --dry-run --resources-shape="$1" true | sed 's/"per_slot": *1/"per_slot": 3/' | flux job submit; }
        for shape in 'slot=1-2/core' '[slot{a}/core;slot=1-2{b}/core]'; do
            id=$(ranged "$shape"); event $id clean; echo "[$(field $id ntasks)]"
        done"#;
    assert_eq!(cluster(2, script), "[6]\n[]");
}
