// SPDX-License-Identifier: MPL-2.0
//! `flux job rerun`.

use super::on_two_nodes;
use crate::harness::{assert_mentions, inside};

#[test]
fn only_what_failed_runs_again_and_only_once() {
    let output = inside(
        "id=$(flux submit --cc=1-4 --wait sh -c 'echo $FLUX_JOB_CC >>log; [ {cc} -lt 3 -o -e mended ]' | tail -1) || true
         flux job rerun --wait --index=3 @$id >/dev/null 2>err || echo $?; grep -c 'exit code 1' err
         touch mended
         for _ in 1 2 3; do flux job rerun @$id >>ids 2>/dev/null & done; wait; flux queue drain
         wc -l <ids; sort log | xargs
         flux jobs --arrays -a -no '{njobs} {ncompleted}'
         flux job rerun $id 2>&1",
    );
    assert_mentions(&output, &["1\n1\n2\n1 2 3 3 3 4 4\n4 4\n", "nothing to run again"]);
}

#[test]
fn dependents_come_along_once_all_that_they_lack_is_rerun() {
    let output = inside(
        r#"flux queue stop --quiet
         job() { name=$1; shift; flux submit "$@" sh -c "test -e ready && echo $name >>log"; }
         a=$(job a); sweep=$(job s --cc=1-2 | tail -1)
         b=$(job b --dependency=afterok:$a)
         c=$(job c --dependency=afterok:$b:@$sweep)
         flux queue start --quiet; flux queue drain; touch ready
         flux job rerun --wait $a | wc -l
         flux job rerun --wait --index=1 @$sweep | wc -l
         flux job rerun --wait @$sweep | wc -l
         xargs <log"#,
    );
    assert_eq!(output, "2\n1\n2\na b s s c");
}

#[test]
fn each_counterpart_follows_its_own_rerun() {
    let output = inside(
        "first=$(flux submit --cc=1-3 sh -c '[ {cc} != 2 -o -e ready ]' | tail -1)
         flux submit --quiet --cc=1-3 --dependency=aftercorr:@$first echo copy {cc}
         flux queue drain; touch ready
         flux job rerun --quiet --watch @$first",
    );
    assert_eq!(output, "copy 2");
}

#[test]
fn options_change_only_what_they_name() {
    let output = on_two_nodes(
        r#"id=$(A=1 flux submit --urgency=hold -n2 -t 5m --mem=1G --job-name=sim sh -c 'echo $A$B ${PWD##*/}')
         flux update $id duration=7m; flux cancel $id; flux queue drain
         fails flux job rerun -t soon $id >/dev/null
         here=${PWD##*/}; mkdir other; cd other
         new=$(flux job rerun -c2 --env=B=2 --urgency=16 $id); flux job attach $new | sed "s/$here/here/"
         flux jobs -no '{name} {ntasks} {ncores} {duration:.0f}' $new
         flux job info $new jobspec | grep -c memory"#,
    );
    assert_eq!(output, "12 here\n12 here\nsim 2 4 420\n1");
}

#[test]
fn a_batch_job_keeps_its_script_and_a_purged_job_is_named() {
    let output = inside(
        "id=$(flux batch -n1 --output=out --wrap 'test -e ready && echo done'); flux queue drain; touch ready
         flux job rerun --quiet --wait -t 10m $id; cat out
         id=$(flux submit --cc=1 false); flux queue drain; flux job purge --force --num-limit=0 >/dev/null 2>&1
         fails flux job rerun @$id",
    );
    assert_mentions(&output, &["done\n", "with --resume"]);
}
