// SPDX-License-Identifier: MPL-2.0
//! A state directory that is opened by another instance than the one that wrote it, or in another place.

use super::instances;
use crate::harness::outside;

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
