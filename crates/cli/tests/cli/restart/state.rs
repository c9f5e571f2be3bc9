// SPDX-License-Identifier: MPL-2.0
//! A state directory that is opened by another instance than the one that wrote it, or in another place.

use super::{cluster, instances};
use crate::harness::{assert_mentions, outside};

#[test]
fn the_state_of_a_cluster_is_refused_untouched_without_its_configuration() {
    let script = r#"
        sum() { find state -type f | sort | xargs cksum; }
        up a b c d; full; running=$(submit -N1 --requires=host:c bash -c 'echo >up; hold go; echo done'); written up
        waiting=$(submit -N4 echo later); flux dump -q dump.tgz; stop a; before=$(sum)
        fails flux start -Sstatedir=state true; fails flux start -Scontent.restore=dump.tgz true
        test "$before" = "$(sum)"
        for source in state dump.tgz; do flux start --recovery=$source flux jobs -no {state} | sort | xargs; done
        up a; full; touch go; flux job attach $running; flux job attach $waiting | uniq
        flux queue drain; flux dump -q history.tgz; flux shutdown --quiet
        flux start -Scontent.restore=history.tgz flux jobs -ano {result} | uniq"#;
    let refusal = ["of the cluster a,b,c,d", "[bootstrap]", "--recovery"];
    let rest = ["RUN SCHED\nRUN SCHED\ndone\nlater\nCOMPLETED"];
    assert_mentions(&cluster(script), &[&refusal[..], &refusal, &rest].concat());
}

#[test]
fn a_list_of_hosts_may_change_unless_it_moves_a_running_job() {
    let script = r#"
        sed -i 's/, { host = "c", parent = "b" }//' conf.toml; cp conf.toml all.toml
        list() { sed "s/a,b,c,d/$1/" all.toml >conf.toml; }
        head() { flux broker -c conf.toml -Shostname=a -Sstatedir=state -Sbroker.quorum=1 "$@"; }
        up a b c d; full; id=$(submit --requires=host:c bash -c 'echo >up; hold go; echo done'); written up; stop a b c d
        list a,c,d; fails head true; list a,b; fails head true
        list a,b,c; up a b c; full; touch go; flux job attach $id; event $id clean; stop a b c
        list a,c; up a c; full; flux run -o cpu-affinity=off --requires=host:c flux getattr rank; flux shutdown --quiet"#;
    let expected = [
        "holds c as rank 2",
        "makes that rank 1",
        "(a,b,c,d)",
        "lacks that host",
        "done\n1",
    ];
    assert_mentions(&cluster(script), &expected);
}

#[test]
fn another_state_opens_on_other_nodes_and_keeps_the_jobs_that_are_too_large_for_them() {
    let script = r#"
        start '-s3 --test-hosts=n[1-3]' 'flux queue stop --quiet; submit -N3 true >wide; submit true >narrow'
        start '-s2 --test-hosts=m[1-2]' 'flux queue start --quiet; event $(cat narrow) clean; field $(cat wide) state'
        start '-s3 --test-hosts=o[1-3]' 'event $(cat wide) clean; field $(cat wide) result'"#;
    assert_eq!(instances(script), "SCHED\nCOMPLETED");
}

#[test]
fn a_look_without_the_configuration_keeps_the_switches_of_the_queues() {
    let script = r#"
        start --conf=queues.batch={} 'flux queue start --quiet batch'; flux start --recovery=state true
        start --conf=queues.batch={} 'flux queue status batch'"#;
    assert_mentions(&instances(script), &["started"]);
}

#[test]
fn running_jobs_follow_a_state_directory_that_is_moved_and_not_one_that_is_copied() {
    let script = r#"
        start -s2 'submit -N2 bash -c "echo >up.\$FLUX_TASK_RANK; hold go; echo done" >id; written up.{0,1}; crash'
        cp -r state copy; start '-s2 -Sstatedir=copy' 'event $(cat id) clean; field $(cat id) result'
        mv state moved; start '-s2 -Sstatedir=moved' 'flux job tasks $(cat id) >/dev/null; crash'
        mv moved again; touch go; start '-s2 -Sstatedir=again' 'flux job attach $(cat id)'"#;
    assert_eq!(instances(script), "FAILED\ndone\ndone");
}

#[test]
fn no_mode_of_a_state_directory_discards_it() {
    let script = r#"
        for first in 700 1700 1777; do
            mkdir -m $first $first; flux start -Sstatedir=$first flux kvs put k=$first
            for later in 1777 1700 700; do
                chmod $later $first; flux start -Sstatedir=$first flux kvs get k; flux fsck --statedir=$first >/dev/null
            done
        done | uniq -c | xargs; ls 1777 | tr -d 0-9"#;
    assert_eq!(outside(script), "3 700 3 1700 3 1777\nflux-state-");
}

#[test]
fn jobs_are_found_again_in_a_shared_run_directory() {
    let script = r#"
        mkdir -m 1777 tmp
        start -Srundir=tmp 'submit bash -c "echo >up; hold go; echo done" >id; written up; crash'
        touch go; start -Srundir=tmp 'flux job attach $(cat id)'; ls tmp"#;
    assert_eq!(instances(script), "done");
}

#[test]
fn whoever_finds_a_state_directory_in_use_is_told_how_to_reach_its_instance() {
    let script = r#"
        start -Slocal-uri=local://$PWD/mine 'fails flux start -Sstatedir=state true
            fails flux start -Sstatedir=state -Srundir=other true; fails flux dump --statedir=state all.tgz; crash' |
            grep -c "flux proxy local://$PWD/mine"
        start '' 'echo free'"#;
    assert_eq!(instances(script), "3\nfree");
}
