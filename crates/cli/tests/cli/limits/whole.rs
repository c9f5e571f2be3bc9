// SPDX-License-Identifier: MPL-2.0
//! Nothing is cut by default, however many jobs there are and however large a value is.

use crate::harness::{Sandbox, assert_mentions, inside, outside};

#[test]
fn commands_take_all_of_more_than_a_thousand_jobs() {
    let output = inside(
        "flux submit --quiet --cc=1-1100 --urgency=hold --job-name=many true
         flux jobs -no {id} | wc -l; flux jobs -o {id} | wc -l; flux jobs --json | grep -o t_submit | wc -l
         flux pgrep many | wc -l; flux pstree -a -f pending --skip-root=yes
         flux jobs 2>&1 | tail -1; flux top --once | grep shown
         flux pkill many 2>&1; flux watch --all 2>&1 | tail -1",
    );
    assert_mentions(
        &output,
        &[
            "1100\n1101\n1100\n1100\n1100*[many",
            "truncated at 1000",
            "500 of 1100",
            "Canceled 1100",
            "1100 of 1100 jobs",
        ],
    );
}

#[test]
fn a_key_of_a_running_job_is_read_whole_at_any_size_and_with_any_bytes() {
    let output = inside(
        r#"id=$(flux submit --wait-event=start sleep inf); directory=$(flux job id --to=kvs $id)
        (head -c 67200000 /dev/zero; printf 'last\nline') >large; printf 'a\377b\n' >binary
        for key in large binary; do flux kvs put --raw -N job-$(flux job id $id) $key=- <$key; done
        flux job info $id guest.large | cmp - <(cat large; echo); flux job info $id guest.binary | cmp - binary
        flux cancel $id; echo same"#,
    );
    assert_eq!(output, "same");
}

#[test]
fn a_large_r_has_its_updates_and_counts_in_usage() {
    let output = inside(
        r#"id=$(flux submit -t 1h --wait-event=start sleep inf); directory=$(flux job id --to=kvs $id)
        flux update $id duration=2h; flux job info $id R >small
        (printf '{"scheduling":{"pad":"'; head -c 67200000 /dev/zero | tr '\0' x; printf '"},'
            flux job info --base $id R | cut -c2-) | flux kvs put --raw $directory.R=-
        expiration() { grep -o '"expiration":[0-9]*'; }
        flux job info $id R >large; cmp <(head -c 1000 large | expiration) <(expiration <small); tail -c 15 large
        flux job info --base $id R | tail -c 1000 | expiration | grep -cvFf <(expiration <small)
        flux usage -no {njobs}; flux cancel $id"#,
    );
    assert_eq!(output, "},\"version\":1}\n1\n1");
}

#[test]
fn an_r_with_other_children_is_read_and_they_are_named() {
    let output = outside(
        r#"echo '{"version":1,"execution":{"R_lite":[{"rank":"0","children":{"core":"0-3","nic":"0"}}]}}' |
            flux R decode --count=core 2>&1"#,
    );
    assert_mentions(&output, &["\"nic\" is left out", "\n4"]);
}

#[test]
fn times_in_iso_form_are_local_and_have_their_offset() {
    let output = Sandbox::new().inside(
        "",
        r#"flux kvs eventlog append --timestamp=62 log name
        for zone in UTC0 EAST-5:30; do TZ=$zone flux kvs eventlog get --time-format=iso log; done"#,
    );
    assert_eq!(
        output,
        "1970-01-01T00:01:02.000000Z name\n1970-01-01T05:31:02.000000+05:30 name"
    );
}
