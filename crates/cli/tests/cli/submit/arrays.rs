// SPDX-License-Identifier: MPL-2.0
//! The arrays that the submission commands make: their copies, indices and bounds.

use super::on_two_nodes;
use crate::harness::{assert_mentions, inside};

#[test]
fn a_job_has_its_copy_number_or_its_position_as_its_index() {
    let output = inside(
        "flux queue stop --quiet; show() { flux jobs -no \"$1\" $(cat) | sort -n | paste -sd,; }
         flux submit --cc=9,1-5:2 true | xargs -n1 flux jobs -no {index}={cc} | xargs
         flux bulksubmit --shuffle --bcc=7-{} true ::: 8 7 9 | show '{index} {input} {cc}'
         flux submit true >/dev/null; flux jobs -no {array} | sort -u | grep -c .",
    );
    assert_eq!(output, "9=9 1=1 3=3 5=5\n0 8 7,1 8 8,2 7 7,3 9 7,4 9 8,5 9 9\n2");
}

#[test]
fn bounds_hold_jobs_back_and_cancel_the_rest() {
    let output = on_two_nodes(
        "for bound in --cc=1-6%2 '--cc=1-6%2 --max-running=3'; do
             flux submit --quiet $bound -S exec.test.run_duration=300s true
             flux run true; flux jobs -f running -no {cc} | sort | xargs
             flux cancel --all 2>/dev/null; flux queue drain
         done
         fails flux bulksubmit --wait --max-running=1 --max-fails=20% false {} ::: $(seq 10) | tail -1
         fails flux submit --max-running=1 true
         fails flux bulksubmit --cc=1-2%{} true ::: 1 2",
    );
    let lines = [
        "1 2\n1 2 3\n3 of 10 jobs failed, and 7 were canceled",
        "this is a single job",
        "cannot depend on the inputs",
    ];
    assert_mentions(&output, &lines);
}

/// Many copies are made from a stencil where that is possible, and a dry run never is.
#[test]
fn many_copies_have_the_jobspecs_that_a_dry_run_shows() {
    let output = inside(
        r#"flux queue stop --quiet
        same() {
            id=$(flux submit --cc=1-40 "$@" | tail -1); flux submit --dry-run --cc=1-40 "$@" | tail -1 | tr -d ' ' >dry
            flux job info --original $id jobspec | tr -d ' \n' >real
            for part in '"command":[^]]*' '"job":[^}]*' '"output":.*"path":"[^"]*' '"mode":"append"' '"x":[^,}]*' '"X":"[0-9]*' \
                        '"FLUX_JOB_CC":"[0-9]*'; do
                [ "$(grep -o "$part" dry)" = "$(grep -o "$part" real)" ] || echo "$part differs for $*"
            done
            flux jobs -no {name} $id
        }
        same --job-name=n{cc:03d} --output=o{cc} echo '"{cc}\' {cc}{cc:4}
        same --output=shared echo {cc}
        same -S x={cc} --env=X={cc} ./p{cc}"#,
    );
    assert_eq!(output, "n040\necho\np40");
}

#[test]
fn a_batch_script_has_copies_and_can_be_waited_for() {
    let output = inside(
        r#"printf '#!/bin/sh\n#flux: -n1 --output=out.{cc}\necho $FLUX_JOB_CC $1 {cc}; exit $FLUX_JOB_CC\n' >job.sh
        flux batch --quiet --cc=0,3 --wait job.sh a{cc} 2>err || echo exit $?; cat out.0 out.3; grep -c cc=3 err
        flux batch --quiet -n1 --cc=5 --watch --wrap echo {cc}; flux batch --quiet -n1 --watch --wrap echo {cc}
        flux batch --dry-run --cc=1-2 -n{cc} --dump=d{cc}.tgz job.sh | grep -o 'dump=d...' | xargs"#,
    );
    assert_eq!(output, "exit 3\n0 a0 {cc}\n3 a3 {cc}\n1\n5\n{cc}\ndump=d1.t dump=d2.t");
}

#[test]
fn output_directories_are_made_with_the_submitters_mask() {
    let output = inside(
        "umask 027; flux submit --quiet --wait --cc=1-8 --output=a/b/{cc} --error=e/{{id}}/log echo {cc}
         cat a/b/8; ls e/*/log | wc -l; stat -c %a a a/b | xargs
         fails flux run --cwd=typo --output=logs/out true >/dev/null; test ! -e typo",
    );
    assert_eq!(output, "8\n8\n750 750");
}

#[test]
fn a_sweep_is_submitted_whole_although_its_ids_have_no_reader() {
    let output = inside(
        "flux queue stop --quiet; mkfifo pipe; exec 4<>pipe 3>pipe 4<&-
         flux submit --cc=1-2000 true >&3
         flux jobs --arrays -no {njobs}; flux cancel --all 2>/dev/null; flux queue drain
         flux jobs --arrays -ano {status}",
    );
    assert_eq!(output, "2000\nCANCELED");
}
