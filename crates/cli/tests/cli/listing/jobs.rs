// SPDX-License-Identifier: MPL-2.0
//! `flux jobs` and `flux job stats`.

use super::{inside, on_four_hosts};
use crate::harness::assert_mentions;

#[test]
fn each_result_is_listed_with_its_cause() {
    let listed = inside(
        r#"ended --job-name=ok true >/dev/null
        ended --job-name=exit sh -c 'exit 3' >/dev/null
        ended --job-name=signal sh -c 'kill -SEGV $$' >/dev/null
        ended --job-name=late -t 0.05s sleep 60 >/dev/null
        id=$(held --job-name=dropped true); flux cancel -m 'not needed' $id; event $id clean
        flux jobs -ano '{name} {status_abbrev} {success} {inactive_reason}|{contextual_info}' | sed "s/|$(hostname -s)/|HOST/"
        flux jobs -f completed,CA -no '{name}:{returncode}' | xargs
        flux jobs --stats-only || echo idle"#,
    );
    assert_eq!(
        listed,
        "dropped CA False Canceled: not needed|cancel: not needed
late TO False Timeout|HOST
signal F False Segmentation fault|HOST (Segmentation fault)
exit F False Exit 3|HOST (Exit 3)
ok CD True Exit 0|HOST
dropped:-128 ok:0
0 running, 1 completed, 4 failed, 0 pending, 0 inactive purged
idle"
    );
}

#[test]
fn waiting_jobs_come_in_the_order_of_the_queue_and_say_why_they_wait() {
    let listed = on_four_hosts(
        "",
        r#"event $(flux submit --job-name=runs -N4 -t 1h sleep 600) start
        first=$(held --job-name=held true)
        flux submit --quiet --job-name=after --dependency=afterok:$first true
        flux submit --quiet --job-name=low -t 1m --urgency=3 true
        high=$(flux submit --job-name=high -N2 -t 1m --urgency=20 true)
        eventually "flux jobs --json $high | grep t_estimate"
        flux jobs -no '{name} {state} {contextual_info}' | sed "s/$first/FIRST/"
        test -n "$(field $high sched.reason_pending)"
        flux queue stop -m repairs >/dev/null; eventually "field $high contextual_info | grep -x 'queue stopped: repairs'""#,
    );
    assert_mentions(
        &listed,
        &[
            "high SCHED eta:",
            "\nlow SCHED ",
            "\nheld SCHED held",
            "\nafter DEPEND depends:",
            "FIRST",
            "\nruns RUN n[0-3]",
        ],
    );
}

#[test]
fn options_choose_jobs_by_place_queue_name_user_and_time() {
    let listed = on_four_hosts(
        "[policy.jobspec.defaults.system]\nqueue = \"a\"\n[queues.a]\n[queues.b]\n[queues.c]\nparent = \"b\"\n",
        r#"flux queue start --all >/dev/null
        one=$(ended --job-name=one --requires=host:n1 true)
        ended --job-name=two -q b --requires=rank:2 true >/dev/null
        held --job-name=three -q c true >/dev/null
        names() { flux jobs -no {name} "$@" | xargs; }
        names; names -a; names -a -i n[0-1]; names -a -i 2-9; names -a -q b; names -a -q a,c; names -a --name=two
        names --since=$(field $one t_inactive); names -a -u 65534; names -aA -c2; names -a --sort=-name; names -a --sort=id
        flux jobs --stats-only -q b
        flux job stats"#,
    );
    let (lines, stats) = listed.rsplit_once('\n').unwrap();
    assert_eq!(
        lines,
        "three\nthree two one\none\ntwo\nthree two\nthree one\ntwo\nthree two\n\nthree two\ntwo three one\none two three
0 running, 1 completed, 0 failed, 1 pending, 0 inactive purged"
    );
    let stats: serde_json::Value = serde_json::from_str(stats).unwrap();
    assert_eq!(
        (
            &stats["job_states"]["total"],
            &stats["queues"][2]["job_states"]["sched"]
        ),
        (&3.into(), &1.into())
    );
}

#[test]
fn json_has_only_what_applies_to_the_job() {
    let listed = inside(
        r#"bad=$(ended false); waits=$(held -t 5m true); flux job memo $waits sample.size=7
        eventually "test \$(field $waits user.sample.size) = 7"
        flux jobs --json $bad; flux jobs --json"#,
    );
    let [bad, all] = [0, 1].map(|line| listed.lines().nth(line).unwrap().parse::<serde_json::Value>().unwrap());
    assert_eq!(
        (&bad["result"], &bad["returncode"], &bad["ncores"]),
        (&"FAILED".into(), &1.into(), &1.into())
    );
    let waits = &all["jobs"][0];
    assert_eq!(
        (&waits["duration"], &waits["annotations"]["user"]["sample"]["size"]),
        (&300.0.into(), &7.into())
    );
    assert!(
        waits.get("runtime").is_none() && waits.get("result").is_none(),
        "{waits}"
    );
}

#[test]
fn mistakes_are_named_and_a_cut_listing_says_so() {
    let said = inside(
        r#"held --cc=1-3 true >ids
        fails flux jobs -o '{nmae}'; fails flux jobs -f done; fails flux jobs -u no-such-user
        fails flux jobs --since=+1h; fails flux jobs -i 'n[1-'; fails flux jobs f99zz
        flux jobs -no {state} f99zz $(head -1 ids) 2>&1
        flux jobs -c2 2>&1 >/dev/null; flux jobs -c3 2>&1 | wc -l"#,
    );
    assert_mentions(
        &said,
        &[
            "did you mean 'name'",
            "'done' is no state or result",
            "no user is named",
            "in the future",
            "--include takes ranks or hosts",
            "99zz unknown",
            "99zz unknown\nSCHED",
            "truncated at 2 jobs",
            "\n4",
        ],
    );
}

#[test]
fn a_name_cannot_drive_the_terminal_and_colour_is_only_on_request() {
    let listed = inside(
        r#"ended --job-name=$'\e[2J{id}' true >/dev/null
        flux jobs -ano {name}; flux jobs --color -ano {result}"#,
    );
    assert_eq!(listed, "\\x1b[2J{id}\n\x1b[01;32mCOMPLETED\x1b[0m");
}

#[test]
fn a_named_format_comes_from_a_file_or_the_environment() {
    let listed = inside(
        r#"held --job-name=x true >/dev/null; mkdir -p .config/flux
        printf '[formats.mine]\nformat = "{name}!"\n' >.config/flux/flux-jobs.toml
        flux jobs -o mine; FLUX_JOBS_FORMAT_DEFAULT=mine flux jobs -n
        for name in default cute long deps endreason; do flux jobs -o $name; done | grep -c ' x '"#,
    );
    assert_eq!(listed, "NAME!\nx!\nx!\n5");
}
