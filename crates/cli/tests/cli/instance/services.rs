// SPDX-License-Identifier: MPL-2.0
//! Attributes, the configuration, the log and events.

use crate::harness::{Sandbox, assert_mentions, inside, outside};

#[test]
fn attributes_change_only_where_that_has_an_effect() {
    let script = r#"
        flux setattr log-level 6; flux getattr log-level
        flux setattr --force colour red; flux setattr colour blue; flux lsattr -v | grep ^colour | xargs
        fails flux setattr size 2; fails flux setattr rundir /x; fails flux setattr shape round; fails flux getattr shape"#;
    let expected = [
        "6\ncolour blue\n",
        "read-only",
        "when the broker starts",
        "\"shape\" can be set",
        "no attribute",
    ];
    assert_mentions(&inside(script), &expected);
}

#[test]
fn the_configuration_comes_from_a_directory_and_options() {
    let script = r#"
        mkdir conf; printf '\xef\xbb\xbf[tbon]\r\ntorpid_min = "1s"\r\ntorpid_max = "2m"' >conf/a.toml
        flux start -c conf --conf=tbon.torpid_min=3s sh -c '
            flux config get tbon.torpid_min; flux config get -t fsd-integer tbon.torpid_max
            flux config get -d none tbon.topo; flux config get -q tbon.topo || echo unset'"#;
    assert_eq!(outside(script), "3s\n120\nnone\nunset");
}

#[test]
fn a_bad_configuration_stops_the_start_and_names_the_key() {
    let script = r#"
        fails flux start --conf=tbin.topo=binomial true
        fails flux start --conf=tbon.zmq_debug=1 true
        fails flux start --conf=tbon.torpid_max=soon true
        printf '[tbon]\ntopo = \n' >bad.toml; fails flux start -c bad.toml true
        fails flux start -c missing.toml true"#;
    let causes = [
        "did you mean [tbon]?",
        "zmq_debug",
        "tbon.torpid_max",
        "bad.toml",
        "line 2",
        "missing.toml",
    ];
    assert_mentions(&outside(script), &causes);
}

#[test]
fn an_invalid_reload_changes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("conf.toml", "heartbeat.period = '3s'");
    let script = r#"
        echo 'heartbeat.period = "4s"' >conf.toml; flux config reload; flux config get
        echo 'heartbeat = {period = "5s", colour = 1}' >conf.toml; fails flux config reload
        fails flux config set heartbeat.period never; flux config get heartbeat.period
        flux config set -t fsd tbon.torpid_max 1m; flux config unset heartbeat; flux config get
        echo '{}' | flux config load; flux config get"#;
    let expected = [
        "{\"heartbeat\":{\"period\":\"4s\"}}",
        "nothing was changed",
        "colour",
        "never",
        "\n4s\n",
    ];
    let output = sandbox.inside("-c conf.toml", script);
    assert_mentions(&output, &expected);
    assert!(output.ends_with("{\"tbon\":{\"torpid_max\":\"1m\"}}\n{}"), "{output}");
}

#[test]
fn the_log_keeps_the_newest_records_as_plain_text() {
    let script = r#"
        flux setattr log-ring-size 2; flux logger one; flux logger -s warning -n app two
        flux logger $'\e[31mthree'; flux dmesg -c | cut -d' ' -f2-; flux dmesg | wc -l"#;
    let output = inside(script);
    assert!(
        output.starts_with("app.warning[0]: two\nlogger.info[0]: \\") && output.ends_with("three\n0"),
        "{output}"
    );
}

#[test]
fn errors_of_any_rank_reach_the_terminal_once() {
    let script = r#"
        flux start -s2 bash -c '
            flux logger -s info quiet; flux exec -r1 flux logger -s err loud; eventually "flux dmesg | grep loud"' 2>err
        cut -d' ' -f2- err"#;
    assert_eq!(outside(script), "logger.err[1]: loud");
}

#[test]
fn subscribers_get_the_events_that_they_asked_for() {
    let script = r#"
        flux event sub --count=1 demo. >got &
        eventually 'flux event pub other.x; flux event pub -l demo.x {\"a\":1}; test -s got'; wait; cat got
        fails flux event pub demo.x '[1'"#;
    assert_mentions(&inside(script), &["demo.x\t{\"a\":1}\n", "must be a JSON object"]);
}

#[test]
fn ping_names_who_answered() {
    let output = inside("flux ping -c2 -b -u -p1K kvs; fails flux ping -c1 nobody; fails flux ping -c1 5");
    let expected = [
        "0!kvs.ping pad=1024",
        "rolemask=0x5 seq=0",
        "seq=1",
        "No service matching nobody",
        "no rank 5",
    ];
    assert_mentions(&output, &expected);
}
