// SPDX-License-Identifier: MPL-2.0
//! Instances whose brokers start one by one from a `[bootstrap]` table.

use crate::harness::{assert_mentions, outside};

/// A chain of the hosts a, b and c. `broker HOST` starts one in the background, and commands go to a.
const CHAIN: &str = r#"
    flux keygen cert
    cat >conf.toml <<END
[bootstrap]
curve_cert = "$PWD/cert"
default_bind = "ipc://$PWD/tbon-%h"
default_connect = "ipc://$PWD/tbon-%h"
hosts = [{ host = "a,b,c" }, { host = "c", parent = "b" }]
END
    options() { echo -c conf.toml -Shostname=$1 -Slocal-uri=local://$PWD/$1.sock -Sbroker.quorum=1 -Sbroker.rc2_none; }
    broker() { flux broker $(options $1) 2>>$1.log & }
    export FLUX_URI=local://$PWD/a.sock
"#;

#[test]
fn brokers_join_late_and_again() {
    let script = r#"
        broker c; c=$!; broker a; eventually 'flux uptime | grep "2 offline"'
        broker b; b=$!; flux overlay status --wait=full
        kill -KILL $b; flux overlay status --wait=degraded --summary
        broker b; flux overlay status --wait=full --summary
        flux ping -c1 c | grep -c seq; grep -c 'this broker restarts' c.log
        flux shutdown --quiet; wait $c"#;
    let expected = "0 a: full\n└─ 1 b: full\n   └─ 2 c: full\n0 a: degraded\n0 a: full\n1\n1";
    assert_eq!(outside(&format!("{CHAIN}{script}")), expected);
}

#[test]
fn flux_start_can_leave_the_other_brokers_to_its_program() {
    let script = r#"
        export -f options broker
        flux start -s3 --test-hosts=a,b,c --test-start-mode=leader -c conf.toml -Sbroker.quorum=1 bash -c '
            flux overlay status --summary; broker b; broker c; flux overlay status --wait=full --summary'"#;
    assert_eq!(outside(&format!("{CHAIN}{script}")), "0 a: partial\n0 a: full");
}

#[test]
fn all_rejoin_a_leader_that_was_killed() {
    let script = r#"
        broker a; a=$!; broker b; broker c; eventually 'flux overlay status --wait=full'
        kill -KILL $a; broker a; eventually 'flux overlay status --wait=full'
        flux ping -c1 c | grep -c seq; flux shutdown --quiet"#;
    assert_eq!(outside(&format!("{CHAIN}{script}")), "1");
}

#[test]
fn of_two_brokers_for_one_host_the_earlier_stops() {
    let script = r#"
        broker a; broker b; broker c; first=$!; eventually 'flux overlay status --wait=full'
        flux broker $(options c) -Slocal-uri=local://$PWD/second.sock &
        wait $first || echo $?; grep -c 'another broker has joined as this host; this broker stops' c.log
        flux overlay status --wait=full --summary; flux shutdown --quiet"#;
    assert_eq!(outside(&format!("{CHAIN}{script}")), "1\n1\n0 a: full");
}

#[test]
fn a_broker_that_cannot_join_says_why() {
    let script = r#"
        broker a; eventually 'flux getattr size'
        fails flux broker $(options d)
        flux keygen other; fails flux broker $(options b) --conf=bootstrap.curve_cert=other
        chmod 644 other; fails flux broker $(options b) --conf=bootstrap.curve_cert=other
        fails flux broker $(options b) --conf='bootstrap.hosts=[{"host": "a,b"}]'
        fails flux broker $(options b) --conf='bootstrap.hosts=[{"host": "a,c,b"}]'
        fails flux keygen cert
        flux overlay status --summary; flux shutdown --quiet"#;
    let causes = [
        "but not d",
        "the same certificate?",
        "curve_cert",
        "other",
        "it counts 2 brokers",
        "not a child",
    ];
    assert_mentions(
        &outside(&format!("{CHAIN}{script}")),
        &[&causes[..], &["cert", "0 a: partial"]].concat(),
    );
}

#[test]
fn a_taken_port_stops_the_broker() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let script = format!("{CHAIN}fails flux broker $(options a) --conf=bootstrap.default_bind=tcp://{address}");
    assert_mentions(
        &outside(&script),
        &[&format!("cannot listen at tcp://{address}"), "in use"],
    );
}

#[test]
fn jobs_are_taken_before_a_late_host_has_reported_its_resources() {
    let script = r#"
        broker a; eventually 'flux getattr size'
        fits=$(flux submit -N3 true); too_big=$(flux submit -N4 true)
        broker b; broker c; flux queue drain
        field $fits result; field $too_big result; flux shutdown --quiet"#;
    assert_eq!(outside(&format!("{CHAIN}{script}")), "COMPLETED\nFAILED");
}
