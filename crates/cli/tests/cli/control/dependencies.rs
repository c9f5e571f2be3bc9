// SPDX-License-Identifier: MPL-2.0
//! Dependencies (RFC 26), with the RFC's three examples.

use super::on_nodes;
use crate::harness::assert_mentions;

#[test]
fn each_scheme_is_met_by_its_own_endings() {
    let script = r#"
        hold() { flux submit --urgency=hold "$@"; }
        targets="$(hold true) $(hold false) $(hold -t 0.01s sleep 300)"; never=$(hold true)
        for target in $targets $never; do
            for scheme in afterstart afterany afterok afternotok afterexcept; do
                flux submit --dependency=$scheme:$target true
            done | xargs
        done >ids
        flux cancel $never; for id in $targets; do flux job urgency $id default; done
        flux queue drain
        while read -r ids; do for id in $ids; do field $id status_abbrev; done | xargs; done <ids"#;
    assert_eq!(
        on_nodes(1, "", script),
        "CD CD CD F F\nCD CD F CD F\nCD CD F CD CD\nF CD F F F"
    );
}

#[test]
fn what_can_never_be_met_is_refused_at_submission() {
    let script = r#"
        id=$(flux submit false); event $id clean
        for dependency in afterok:$id afterok:f1111zzz soon:1 singleton begin-time:noon 'string:a?type=both'; do
            fails flux submit --dependency=$dependency true
        done
        results $(flux submit --dependency=afternotok:$id --dependency=afternotok:$id true); flux job last 9 | wc -l"#;
    let causes = [
        "did not complete",
        "unknown job id",
        "use one of after,",
        "--job-name",
        "\"noon\"",
        "in, out or inout",
    ];
    assert_mentions(&on_nodes(1, "", script), &[&causes[..], &["COMPLETED\n2"]].concat());
}

#[test]
fn a_chain_of_inout_or_singleton_runs_one_after_another() {
    let script = r#"
        for dependency in 'string:foo?type=inout&scope=user' singleton; do
            flux submit --quiet --cc=1-6 --urgency={cc} --job-name=step --dependency=$dependency \
                sh -c 'echo "{cc}(" >>order; sleep 0.02; echo ")" >>order'
            flux queue drain; tr -d '\n' <order; echo; rm order
        done"#;
    assert_eq!(on_nodes(3, "", script), "1()2()3()4()5()6()\n1()2()3()4()5()6()");
}

#[test]
fn a_job_waits_for_another_by_its_id() {
    let script = r#"
        system=$(flux submit sh -c "$gate" open); event $system start
        id=$(flux submit --dependency="fluid:$(flux job id --to=words $system)?scope=global" true)
        started=$(flux submit --dependency=after:$system true)
        results $started; field $id state; touch open; results $id"#;
    assert_eq!(on_nodes(2, "", script), "COMPLETED\nDEPEND\nCOMPLETED");
}

#[test]
fn a_fan_out_joins_again() {
    let script = r#"
        step() { flux submit "${@:2}" sh -c "echo $1 >>order"; }
        first=$(step A --urgency=hold --dependency='string:A?type=out')
        step B --quiet --cc=1-3 --dependency=string:A --dependency='string:B?type=out'
        last=$(step C --urgency=expedite --dependency=string:B); field $last dependencies
        flux job urgency $first default; flux queue drain; xargs <order"#;
    assert_eq!(on_nodes(3, "", script), "string=B\nA B B B C");
}

#[test]
fn singleton_takes_no_value() {
    let refusal = on_nodes(1, "", "fails flux submit --job-name=a --dependency=singleton:b true");
    assert_mentions(&refusal, &["takes no value"]);
}
