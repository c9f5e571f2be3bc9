// SPDX-License-Identifier: MPL-2.0
//! A user database that is briefly away.

use super::with_faults;
use crate::harness::assert_mentions;

#[test]
fn a_queue_admits_a_user_as_soon_as_the_database_is_back() {
    let script = r#"
        echo "policy.access.allow-user = ['$(id -un)']" >c.toml
        flux start -c c.toml bash -ec '
            for fault in users-fail users-missing; do touch $fault; fails flux submit true; rm $fault; done
            flux run echo admitted'"#;
    assert_mentions(
        &with_faults(script),
        &["can't look up user", "Input/output error", "does not admit", "admitted"],
    );
}

#[test]
fn commands_do_not_say_that_the_user_does_not_exist() {
    let script = r#"
        flux start bash -ec '
            flux run true; touch users-fail
            fails flux jobs -u root; fails flux cancel --user=root
            test $(flux jobs -a -u $UID -no {username}) = $UID'"#;
    assert_mentions(&with_faults(script), &["can't look up 'root'"; 2]);
}
