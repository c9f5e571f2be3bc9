// SPDX-License-Identifier: MPL-2.0
//! Jobs of one command that name the same output file.

use crate::harness::{assert_mentions, inside};

#[test]
fn the_file_is_emptied_once_and_has_the_output_of_all() {
    let output = inside(
        "submit() { echo stale | tee all own1 same >err; flux \"$1\" --quiet --wait \"${@:2}\"; }
         submit submit --cc=1-6 --output=all echo {cc}; sort all | xargs
         submit submit --cc=1-3 --output=all sh -c 'echo $FLUX_JOB_CC'; sort all | xargs
         submit submit --cc=1-2 --output=own{cc} --error=err sh -c 'echo {cc}; echo e >&2'; cat own1 err | xargs
         submit bulksubmit --output={{name}} --job-name=same echo {} ::: a b; sort same | xargs
         submit submit --cc=1-2 --output=all -o output.mode=append echo x; xargs <all",
    );
    assert_eq!(output, "1 2 3 4 5 6\n1 2 3\n1 e e\na b\nstale x x");
}

#[test]
fn nothing_is_emptied_by_a_command_that_submits_nothing_or_shares_no_file() {
    let output = inside(
        "echo kept | tee all >own1
         flux submit --dry-run --cc=1-2 --output=all true | grep -c append
         fails flux bulksubmit -t {} --output=all true ::: 1 never
         fails flux submit --cc=1-2 --output=all --error=err.{{task.id}} true
         flux submit --quiet --urgency=hold --cc=1-2 --output=own{cc} --error=err.{{id}}.{{task.id}} true
         flux submit --quiet --urgency=hold --cc=1-2 --output=/dev/stdout true >>all
         cat all own1",
    );
    assert_mentions(
        &output,
        &["2\n", "for the input never", "write over each other", "kept\nkept"],
    );
}

#[test]
fn old_output_is_kept_until_the_instance_accepts_a_job() {
    let output = inside(
        "echo kept >all; ! flux submit --cc=1-3 -N99 --output=all true 2>/dev/null; cat all
         ! flux bulksubmit --quiet --wait -N{0} --output=all echo {1} ::: 99 1 1 :::+ a b c 2>/dev/null; sort all | xargs
         for id in $(flux submit --cc=1-2 --urgency=7 --output=all true); do field $id urgency; done",
    );
    assert_eq!(output, "kept\nb c\n7\n7");
}

#[test]
fn dev_null_is_no_shared_file() {
    let script =
        "flux submit --quiet --wait --cc=1-2 --error=/dev/null --output={cc}.{{task.id}} echo {cc}; cat 1.0 2.0";
    assert_eq!(inside(script), "1\n2");
}
