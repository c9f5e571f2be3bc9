// SPDX-License-Identifier: MPL-2.0
//! Arrays through a reload, a crash, a purge, and a dump that is restored.

use super::instances;

#[test]
fn an_array_keeps_its_tallies_its_bound_and_its_dependents() {
    let script = r#"
        show() { flux jobs -no '{cc}:{command}' -f pending @$(cat id); flux jobs --arrays -no '{njobs} {ncompleted}'; }
        export -f show
        start -s1 'flux submit --cc=1-7:2 --max-running=1 --urgency=hold true {cc} >ids; tail -1 ids >id
            flux submit --quiet --dependency=afterok:@$(cat id):$(head -1 ids) touch gathered
            for id in $(head -2 ids); do flux job urgency $id default; flux job status $id; done >/dev/null
            flux job purge --force --num-limit=0 >/dev/null
            flux module reload job-manager; flux module reload job-list; show; crash' 2>log
        start -s1 'show; flux dump -q all.tgz' 2>log
        rm -r state
        start -Scontent.restore=all.tgz 'show; flux queue stop --quiet; flux job urgency @$(cat id) default >/dev/null
            flux queue start --quiet; flux queue drain; ls gathered
            flux jobs -ano "{t_run:.6f} {t_inactive:.6f}" @$(cat id) | sort -n | xargs | awk "{ print \$2 <= \$3 }"' 2>log"#;
    let shown = "5:true 5\n7:true 7\n4 2\n";
    assert_eq!(instances(script), format!("{}gathered\n1", shown.repeat(3)));
}

#[test]
fn a_job_that_dies_with_the_instance_does_not_count_towards_max_fails() {
    let script = r#"
        start -s1 'flux submit --quiet --cc=1-3%1 --max-fails=0 sh -c "[ {cc} != 1 ] || { echo \$PPID \$\$ >pids; exec sleep inf; }"
            eventually "[ -s pids ]"; crash' 2>log
        kill -9 $(cat pids) 2>/dev/null || true
        start -s1 'flux queue drain; flux jobs --arrays -ano "{ncompleted} {nfailed} {ncanceled}"' 2>log"#;
    assert_eq!(instances(script), "2 1 0");
}
