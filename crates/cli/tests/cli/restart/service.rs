// SPDX-License-Identifier: MPL-2.0
//! Brokers that a service manager stops and starts.

use std::os::unix::net::UnixDatagram;

use super::{CLUSTER, FUNCTIONS, cluster, instances};
use crate::harness::{Sandbox, assert_mentions};

#[test]
fn sigterm_to_any_broker_keeps_the_jobs_and_the_other_brokers() {
    let script = r#"
        up a b c d; full; id=$(submit -N4 -n4 bash -c 'echo >up.$FLUX_TASK_RANK; hold go; echo done'); written up.{0..3}
        for host in a b c; do stop $host; up $host; full; done
        stop a b c d; up d c b a; full
        touch go; flux job attach $id | xargs; flux shutdown --quiet; for host in a b c d; do gone $(cat $host.pid); done"#;
    assert_eq!(cluster(script), "done done done done");
}

#[test]
fn a_shutdown_that_cuts_housekeeping_short_drains_no_node() {
    let script = r#"
        echo 'job-manager.housekeeping.command = ["bash", "-c", "echo >>began; hold go; echo >>cleaned"]' >hooks
        cat hooks conf.toml >both; mv both conf.toml
        up a b c d; full; flux run -N2 --requires=host:c,d true; eventually 'test $(wc -l <began) = 2'
        submit -N2 --quiet --wait-event=start sleep inf
        flux shutdown --quiet; for host in a b c d; do gone $(cat $host.pid); done
        touch go; up a b c d; full; flux resource drain -n; flux run -N4 true
        test $(wc -l <cleaned) -ge 4; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "");
}

#[test]
fn the_brokers_wait_for_a_head_that_has_failed() {
    let script = r#"
        up a b c d; full; id=$(submit --requires=host:c bash -c 'echo >up; hold go; echo done'); written up
        stop a; fails flux broker -c conf.toml -Shostname=a -Sstatedir=state -Sbroker.rc2_none -Scontent.hash=sha256 >/dev/null
        up a; full; touch go; flux job attach $id; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "done");
}

#[test]
fn a_look_at_the_state_leaves_the_waiting_brokers_and_their_jobs_alone() {
    let script = r#"
        up a b c d; full; id=$(submit --requires=host:d bash -c 'echo >up; hold go; echo done'); written up; stop a
        flux start --recovery=state -c conf.toml -Shostname=a bash -c 'flux run --dry-run true >/dev/null
            flux jobs -no {state}; flux overlay status --summary'
        up a; full; touch go; flux job attach $id; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "RUN\n0 a: partial\ndone");
}

#[test]
fn sigterm_keeps_the_jobs_of_a_single_broker_that_has_no_program() {
    let script = r#"
        export FLUX_URI=local://$PWD/sock
        flux broker -Sstatedir=state -Slocal-uri=$FLUX_URI -Sbroker.rc2_none & eventually 'flux uptime'
        submit bash -c 'echo >up; hold go; echo done' >id; written up; kill -TERM $!; wait $!
        touch go; start '' 'flux job attach $(cat id)'"#;
    assert_eq!(instances(script), "done");
}

#[test]
fn a_command_says_which_broker_it_waits_for_and_then_goes_on() {
    let script = r#"
        up d; eventually 'on d flux getattr rank'
        on d flux jobs -n 2>jobs.err & on d flux run -o cpu-affinity=off echo ran 2>run.err &
        written jobs.err run.err; up a; wait; cat jobs.err run.err | sort -u; flux shutdown --quiet"#;
    assert_mentions(&cluster(script), &["ran\n", "waiting for a (rank 0)"]);
}

#[test]
fn systemd_hears_of_the_stages_and_not_of_a_restart_as_a_stop() {
    let sandbox = Sandbox::new();
    let sockets = ["a", "d"].map(|host| UnixDatagram::bind(sandbox.path(&format!("{host}.notify"))).unwrap());
    let script = r#"
        OPTIONS=-Sbroker.sd-notify=1
        NOTIFY_SOCKET=$PWD/d.notify up d; NOTIFY_SOCKET=$PWD/a.notify up a; eventually 'on d flux uptime | grep run'
        stop a; eventually 'on d flux getattr broker.awaited-parent | grep rank'; stop d"#;
    sandbox.outside(&format!("{FUNCTIONS}{CLUSTER}{script}"));
    let [head, node] = sockets.map(|socket| {
        socket.set_nonblocking(true).unwrap();
        let (mut heard, mut buffer) = (String::new(), [0; 256]);
        while let Ok(size) = socket.recv(&mut buffer) {
            heard += &format!("{}\n", String::from_utf8_lossy(&buffer[..size]));
        }
        heard
    });
    assert_mentions(
        &head,
        &["Reading the state", "READY=1", "Running as rank 0 of 4", "STOPPING=1"],
    );
    assert_mentions(
        &node,
        &[
            "READY=1\nSTATUS=Waiting for a (rank 0)",
            "Running",
            "Restarting",
            "READY=1",
            "STOPPING=1",
        ],
    );
    assert_eq!(node.matches("STOPPING=1").count(), 1);
}

#[test]
fn only_a_shutdown_and_a_refused_start_exit_with_the_code_that_prevents_a_restart() {
    let script = r#"
        OPTIONS=-Sbroker.exit-norestart=42
        status() { wait $1 && echo 0 || echo $?; }
        serve d & node=$!; serve a & eventually 'on d flux uptime | grep run'; kill -TERM $!; status $!
        serve a & eventually 'flux ping -c1 d'; flux shutdown --quiet; status $!; status $node
        code flux start $OPTIONS -Scontent.hash=none true; code flux start $OPTIONS true
        fails flux start -Sbroker.exit-norestart=300 true"#;
    assert_mentions(&cluster(script), &["0\n42\n0\n42\n0\n", "exit code"]);
}
