// SPDX-License-Identifier: MPL-2.0
//! Which facts about other users' jobs a guest can see, by default and in private mode.

use ferroflux_format::{JobId, Rank};
use ferroflux_wire::proto::module::ListTopics;
use ferroflux_wire::{Errno, Json, Payload};
use serde_json::json;

use super::topics::ask_about;
use super::{GUEST, ask, request};
use crate::harness::{Instance, Sandbox, inside};

#[test]
fn a_guest_sees_only_the_public_fields_of_another_users_job() {
    let script = r#"
        guest() { FLUX_HANDLE_USERID=4242 FLUX_HANDLE_ROLEMASK=${roles-0x2} "$@"; }
        mkdir secret-directory; cd secret-directory; flux resource property add secret-property 0
        options='-n1 --quiet -S bank=secret-bank -S project=secret-project --requires=secret-property'
        flux submit $options --dependency='string:secret-name?type=out' --wait-event=start sleep inf
        id=$(flux job last); flux job memo $id note=secret-memo; flux job raise -s7 --type=secret-type -m secret-note $id
        flux submit $options --dependency='string:secret-name?type=in' true
        flux submit $options --wait sh -c 'exit 77' 2>/dev/null || true
        flux submit --quiet -N1 --exclusive --requires='secret-property and rank:0' true; waiting=$(flux job last)
        eventually "flux job explain $waiting | grep -i ahead"
        views() {
            "$@" flux jobs -Aa --json; "$@" flux jobs --json $id; "$@" flux job list -a -u all
            "$@" flux job explain $waiting
        }
        views | grep -o 'secret-[a-z]*' | sort -u | xargs
        roles=0xa views guest | grep -o 'secret-[a-z]*' | sort -u | xargs
        views guest | grep -E 'secret|waitstatus' || true
        guest flux jobs -Aano '{name} {status} {returncode} {ncores}' | sort | xargs; flux cancel --all 2>/dev/null"#;
    let secrets = [
        "bank",
        "directory",
        "memo",
        "name",
        "note",
        "project",
        "property",
        "type",
    ];
    let secrets = secrets.map(|it| format!("secret-{it}")).join(" ");
    let output = Sandbox::new().inside("-s2", script);
    assert_eq!(
        output,
        format!("{secrets}\n{secrets}\nsh FAILED 1 sleep RUN 1 true DEPEND 1 true SCHED")
    );
}

#[test]
fn the_name_of_a_batch_job_holds_no_directory_or_argument() {
    let script = r#"
        mkdir secret; printf '#!/bin/sh\n' >secret/job.sh
        name() { flux batch -n1 --dry-run "$@" </dev/null | jq -r .attributes.system.job.name; }
        name $PWD/secret/job.sh; name --wrap 'secret/upload --token=secret'; name --wrap sleep 1
        name --wrap 'TOKEN=a/secret upload'; name --wrap 'a;secret'; name --wrap"#;
    assert_eq!(inside(script), "job.sh\nupload\nsleep\nbatch\nbatch\nbatch");
}

#[test]
fn in_private_mode_the_job_of_another_is_like_one_that_does_not_exist() {
    let instance = Instance::start("--conf=access.private-mode=true");
    let answers = |id: JobId| {
        let outcomes: Vec<_> = ask_about(&instance, id)
            .into_iter()
            .map(|(_, outcome)| outcome.unwrap_err())
            .collect();
        format!("{outcomes:#?}")
            .replace(&id.to_string(), "ID")
            .replace(&id.0.to_string(), "ID")
    };
    for options in ["--wait true", "--urgency=hold true", "--wait-event=start sleep inf"] {
        let id: JobId = instance.run(&format!("flux submit {options}")).parse().unwrap();
        assert_eq!(answers(id), answers(JobId(id.0 + 1)), "{options}");
    }
}

#[test]
fn in_private_mode_a_guest_counts_no_jobs() {
    let instance = Instance::start("");
    let mut watcher = instance.client();
    watcher
        .send_message(&request(
            GUEST,
            Rank::LEADER,
            "job-list.job-stats",
            Payload::of(json!({})),
            1,
        ))
        .unwrap();
    watcher.recv().unwrap().into_result::<Json>().unwrap();
    instance.run("flux config set -t boolean access.private-mode true");
    assert_eq!(
        watcher.recv().unwrap().into_result::<Json>().unwrap_err().errno,
        Errno::EPERM
    );

    let modules = instance
        .client()
        .call(&ListTopics)
        .unwrap()
        .modules
        .into_keys()
        .filter(|name| name != "broker");
    let counts = ["getinfo", "alloc-query", "idle", "drain"].map(|method| format!("job-manager.{method}"));
    for topic in modules.map(|name| format!("{name}.stats-get")).chain(counts) {
        let answer = ask(instance.client(), GUEST, &topic, Payload::of(json!({})));
        assert_eq!(answer.err().map(|error| error.errno), Some(Errno::EPERM), "{topic}");
    }
}

#[test]
fn in_private_mode_a_guest_still_sees_the_nodes_and_the_queues() {
    let script = r#"
        flux run true; export FLUX_HANDLE_USERID=4242 FLUX_HANDLE_ROLEMASK=0x2
        flux resource status -no '{state} {nnodes}'; flux resource list -s up -no {nnodes}
        flux queue list >/dev/null; flux queue status | tail -1; flux uptime >/dev/null; flux jobs -Aan"#;
    assert_eq!(
        Sandbox::new().inside("--conf=access.private-mode=true", script),
        "avail 1\n1\nScheduling is started"
    );
}
