// SPDX-License-Identifier: MPL-2.0
//! Privacy tests that need a guest's real signature: dependencies in private mode, and settings that affect scheduling.

use super::on_site;
use crate::harness::assert_mentions;

#[test]
#[ignore = "needs root and MUNGE"]
fn in_private_mode_only_an_admin_can_depend_on_the_job_of_another() {
    let script = r#"
        printf 'access.private-mode = true\naccess.roles.admin.users = ["alice"]\n' >>instance.toml; start -s2
        ended=$(as owner flux submit --wait true); waiting=$(as owner flux submit --urgency=hold true)
        FLUX_URI=$(as owner flux exec -r1 flux getattr local-uri)
        for id in $ended $waiting f11; do
            for dependency in after{,any,ok,notok,except}:$id "fluid:$id?type=in&scope="{user,global}; do
                fails as bob flux submit --dependency=$dependency true | sed 's/id [^ ]*$/id ID/'
            done
        done | sort -u
        as bob flux run --dependency=afterok:$(as bob flux submit true) echo own
        as alice flux run --dependency=afterok:$ended echo admin"#;
    assert_eq!(
        on_site(script),
        "flux-submit: dependency: unknown job id ID\nown\nadmin"
    );
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_job_that_would_begin_after_its_signature_expires_is_refused() {
    let script = r#"
        start
        id=$(as alice flux submit --begin-time=+13d true); as owner flux submit --quiet --begin-time=+20d true
        fails as alice flux submit --begin-time=+15d true
        FLUX_SIGN_TTL=1h fails as alice flux batch -n1 --begin-time=+2h --wrap true
        fails as alice flux update $id 'dependencies=[{"scheme": "begin-time", "value": "9e9"}]'
        as owner flux jobs -Ano {username} | sort | xargs"#;
    let expired = "after its signature expires";
    assert_mentions(
        &on_site(script),
        &[expired, "sign.max-ttl", expired, "cannot be updated", "\nalice owner"],
    );
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_job_is_scheduled_on_the_hosts_that_its_signature_allows() {
    let script = r#"
        start -s2 --test-hosts=first,$(hostname)
        FLUX_SIGN_HOSTS=$(hostname) as alice flux run true; as alice flux jobs -ano {ranks}"#;
    assert_eq!(on_site(script), "1");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guests_array_keeps_its_bounds_and_is_hidden_in_private_mode() {
    let script = r#"
        echo 'access.private-mode = true' >>instance.toml; start -s2
        FLUX_URI=$(as owner flux exec -r1 flux getattr local-uri)
        id=$(as alice flux submit --cc=1-20%1 --max-fails=1 sh -c 'echo {cc} $FLUX_JOB_CC $(id -un) >>log; [ {cc} = 1 ]' | tail -1)
        fails as alice flux job status @$id >/dev/null; cat home/alice/log
        as alice flux jobs --arrays -ano '{njobs} {ncompleted} {nfailed} {ncanceled}'
        as bob flux jobs --arrays -Aano {id}
        for target in $id f11; do
            for words in jobs 'jobs --arrays' cancel 'job status' 'job usage' 'job id' watch; do
                fails as bob flux $words @$target
            done >messages
            fails as bob flux update @$target max-running=9 >>messages
            for scheme in afterany aftercorr; do
                fails as bob flux submit --cc=1 --dependency=$scheme:@$target true
            done >>messages
            sed -E 's/(ƒ|f)[1-9A-Za-z]+$/ID/' messages >said.$target
        done
        diff said.$id said.f11"#;
    assert_eq!(on_site(script), "1 1 alice\n2 2 alice\n3 3 alice\n20 1 2 17");
}
