// SPDX-License-Identifier: MPL-2.0
//! A pending job follows its queue's present nodes, and is not lost when the queue changes.

use super::on_nodes;
use crate::harness::{Sandbox, assert_mentions};

const SITE: &str = r#"
[policy.jobspec.defaults.system]
queue = "batch"
[queues.class]
hosts = "n3"
[queues.batch]
hosts = "n[0-1]"
"#;

/// `batch_on HOSTS` gives the queue `batch` other nodes.
const BATCH_ON: &str = r#"
batch_on() { sed "\$s/.*/hosts = '$1'/" instance.toml | flux config load; }
"#;

#[test]
fn a_pending_job_starts_on_the_nodes_that_its_queue_has_now() {
    let script = r#"
        plain=$(flux submit -N2 true); choosy=$(flux submit -N1 --requires=-host:n1 true)
        batch_on 'n[1-2]'; flux module reload job-manager; flux queue start batch --quiet
        results $plain $choosy; field $plain nodelist; field $choosy nodelist
        id=$(flux submit -N1 --requires=-host:n2 sleep 300); event $id start; batch_on 'n[0-1]'; flux job grow $id -N1"#;
    assert_eq!(
        on_nodes(4, SITE, &format!("{BATCH_ON}{script}")),
        "COMPLETED COMPLETED\nn[1-2]\nn2\nn0"
    );
}

#[test]
fn a_job_that_its_queue_no_longer_fits_waits_until_it_does() {
    let script = r#"
        flux queue start batch --quiet; flux resource drain n1; id=$(flux submit -N2 true)
        batch_on n0; eventually "flux job explain $id | grep 'allow only 1'"
        flux module reload sched; flux run true; field $id state
        batch_on 'n[0,2]'; results $id"#;
    assert_eq!(on_nodes(4, SITE, &format!("{BATCH_ON}{script}")), "SCHED\nCOMPLETED");
}

#[test]
fn a_job_moves_after_its_queue_has_changed_or_gone() {
    let script = r#"
        first=$(flux submit -N1 true); second=$(flux submit -N1 true); batch_on n0
        flux update $first queue=class
        sed '/queues.batch/,$d; s/"batch"/"class"/' instance.toml | flux config load; flux update $second queue=class
        flux queue start class --quiet; results $first $second; flux jobs -no {nodelist} $first $second"#;
    assert_eq!(
        on_nodes(4, SITE, &format!("{BATCH_ON}{script}")),
        "COMPLETED COMPLETED\nn3\nn3"
    );
}

#[test]
fn a_queue_that_changed_between_two_starts_is_followed() {
    let script = r#"
        start() {
            flux start -s2 --test-hosts='n[0-1]' -Sstatedir=state --conf=queues.batch.hosts=$1 bash -ec "$2"
        }
        start n0 'flux submit -q batch true >id'
        start n1 'flux queue start batch --quiet; event $(<id) clean; flux jobs -no "{result} {nodelist}" $(<id)'"#;
    assert_mentions(&Sandbox::new().outside(script), &["COMPLETED n1"]);
}
