// SPDX-License-Identifier: MPL-2.0
//! A change to the modules or the configuration holds when its command returns, or is refused and changes nothing.

use crate::harness::{Sandbox, assert_mentions, configured, inside};

const FOUR_NODES: &str =
    "[resource]\nnoverify = true\n[[resource.config]]\nhosts = 'n[0-3]'\ncores = '0-1'\nmemory = '1G'\n";

/// `up` prints the nodes that the scheduler itself believes to be up.
const FUNCTIONS: &str = r#"
    edit() { flux config get | jq "$1" | flux config load; }
    mock() { flux submit -S exec.test.run_duration=1h "$@" true; }
    up() { FLUX_RESOURCE_LIST_RPC=sched.resource-status flux resource list -s up -no '{nodelist}'; }
"#;

#[track_caller]
fn on_four_nodes(script: &str) -> String {
    configured("-s4 --test-hosts=n[0-3]", FOUR_NODES, &format!("{FUNCTIONS}{script}"))
}

#[test]
fn the_scheduler_has_the_inventory_when_a_module_command_returns() {
    let script = r#"
        take() { flux R encode -r 0-1 -p $1:1 | flux kvs put -r resource.R=-; }
        for round in 1 2 3; do
            take loaded$round; flux module remove resource; flux module load resource
            flux submit --quiet --requires=loaded$round true
            take reloaded$round; flux module reload resource
            flux submit --quiet --requires=reloaded$round true
            flux module reload sched; flux module stats sched | jq .ready
            flux module reload job-manager; flux queue status | tail -1
            flux queue drain
        done | sort -u"#;
    assert_eq!(Sandbox::new().inside("-s2", script), "Scheduling is started\ntrue");
}

#[test]
fn the_resource_module_takes_the_arguments_of_flux_core() {
    let config = "[[resource.config]]\nhosts = 'far[0-2]'\ncores = '0-999'\n";
    let script = r#"
        flux resource undrain 0; flux module reload resource noverify; up
        flux module reload resource noverify monitor-force-up; up
        edit '.resource.config[0].hosts = "far[0-3]"'; up; fails flux module reload resource verify"#;
    let output = configured("", config, &format!("{FUNCTIONS}{script}"));
    assert_mentions(
        &output,
        &[
            "far0\nfar[0-2]\nfar[0-3]\n",
            "no argument \"verify\": it takes noverify",
        ],
    );
}

#[test]
fn an_exclusion_comes_and_goes_and_keeps_every_job() {
    let script = r#"
        running=$(mock -N1 --requires=host:n3 --wait-event=start); waiting=$(mock -N4)
        edit '.resource.exclude = "n[2-3]"'; up; fails mock -N3 >/dev/null
        flux module reload sched; flux module reload resource; field $running state; field $waiting state
        fails edit '.resource.exclude = "n9"'; up
        edit 'del(.resource.exclude)'; up; flux cancel $running; event $waiting start; flux cancel $waiting"#;
    let expected = [
        "n[0-1]\nRUN\nSCHED\n",
        "nothing was changed",
        "resource.exclude",
        "\nn[0-1]\nn[0-3]",
    ];
    assert_mentions(&on_four_nodes(script), &expected);
}

#[test]
fn a_new_inventory_applies_unless_it_alters_a_node_that_a_job_holds() {
    let script = r#"
        running=$(mock --resources-shape='slot/[core;memory=50{unit:MB}]' --requires=host:n2 --wait-event=start)
        edit '.resource.config += [{hosts: "n1", gpus: "0-1"}, {hosts: "n2", properties: ["fast"]}]'
        mock -g2 --requires=host:n1 --quiet --wait-event=start; mock --requires=fast --quiet --wait-event=start
        waiting=$(mock -N4)
        for change in '.[0].cores = "0"' '.[0].memory = "10M"' '.[0].hosts = "n[0-1]" | .[:2]'; do
            fails edit ".resource.config |= ($change)"
        done
        edit '.resource.config[0].hosts = "n[0-2]"'; up
        field $running state; field $waiting state; flux cancel --all 2>/dev/null"#;
    let refusal = "resource.config: this would alter n[1-2], where jobs run";
    assert_mentions(
        &on_four_nodes(script),
        &[refusal, refusal, "would alter n2", "\nn[0-2]\nRUN\nSCHED"],
    );
}

#[test]
fn a_reload_reads_the_inventory_file_again_and_verifies_when_asked() {
    let sandbox = Sandbox::new();
    sandbox.outside(r#"flux R encode -c 0 >R; printf '[resource]\nnoverify = true\npath = "%s/R"\n' $PWD >c.toml"#);
    let script = r#"
        flux R encode -c 0-999 >R; flux config reload; flux resource list -s up -no {ncores}
        cp R good; echo '{' >R; fails flux config reload; mv good R
        sed -i /noverify/d c.toml; flux config reload; flux resource drain -no {reason}"#;
    let expected = ["1000\n", "nothing was changed", "resource.path", "missing"];
    assert_mentions(&sandbox.inside("--config-path=c.toml", script), &expected);
}

#[test]
fn reloads_at_the_same_moment_all_succeed_and_each_returns_when_the_change_holds() {
    let sandbox = Sandbox::new();
    sandbox.write("c.toml", FOUR_NODES);
    let script = r#"
        for last in 2 3 4; do
            sed -i "s/^cores.*/cores = '0-$last'/" c.toml
            flux exec -r all sh -c 'flux config reload && flux resource list -s all -no {ncores}' | xargs
        done"#;
    let output = sandbox.inside("-s4 --test-hosts=n[0-3] --config-path=c.toml", script);
    assert_eq!(output, "12 12 12 12\n16 16 16 16\n20 20 20 20");
}

#[test]
fn a_key_that_is_read_only_at_the_start_is_refused_by_name() {
    let changes = [
        ("bootstrap.default_port", "8050"),
        ("tbon.topo", "'binomial'"),
        ("tbon.interface-hint", "'lo'"),
        ("tbon.tcp_user_timeout", "'1s'"),
        ("tbon.connect_timeout", "'1s'"),
        ("resource.norestrict", "true"),
    ];
    let load =
        |(key, value)| format!("printf \"heartbeat.period = '1s'\\n{key} = {value}\" | fails flux config load\n");
    let output = inside(&(changes.map(load).concat() + "flux config get"));
    let refusal = |(key, _)| {
        format!("flux-config: nothing was changed: configuration: {key}: a change takes a restart of the brokers\n")
    };
    assert_eq!(output, changes.map(refusal).concat() + "{}");
}

#[test]
fn a_reload_works_on_every_rank_and_names_a_key_that_only_that_rank_has_changed() {
    let script = r#"
        flux keygen cert
        conf() { cat >$1.toml <<END
heartbeat.period = "$2"
[bootstrap]
curve_cert = "$PWD/cert"
default_bind = "ipc://$PWD/s-%h"
default_connect = "ipc://$PWD/s-%h"
hosts = [{ host = "head,node" }]
END
        }
        for host in head node; do
            conf $host 2s; mkdir $host
            flux broker --config-path=$host.toml -Shostname=$host -Sbroker.rc2_none -Srundir=$PWD/$host \
                -Slocal-uri=local://$PWD/$host/local &
        done
        export FLUX_URI=local://$PWD/node/local; eventually 'flux resource list'
        conf head 3s; conf node 3s; flux config reload; flux exec -r all flux config get heartbeat.period | xargs
        conf node 4s; fails flux config reload
        conf head 4s; flux config reload; flux config get heartbeat.period
        sed -i s/,node/,node,more/ *.toml; fails flux config reload
        FLUX_URI=local://$PWD/head/local flux shutdown 2>/dev/null; wait"#;
    let expected = [
        "3s 3s\n",
        "heartbeat.period: this node's change has no effect",
        "head",
        "\n4s\n",
        "bootstrap.hosts",
    ];
    assert_mentions(&Sandbox::new().outside(script), &expected);
}

#[test]
#[ignore = "needs Python"]
fn a_change_that_a_program_refuses_is_taken_back_on_every_rank() {
    let sandbox = Sandbox::new();
    let (_, codec) = crate::security::RAW_CLIENT.split_once("\ndef send").unwrap();
    let program = r#"
receive()
send(1, "module.status", {"status": 1})
while True:
    body, frames = stream.read(struct.unpack(">4xI", stream.read(8))[0]), []
    while body:
        start, size = (5, struct.unpack(">I", body[1:5])[0]) if body[0] == 255 else (1, body[0])
        frames, body = frames + [body[start:start + size]], body[start + size:]
    if any(frame.startswith(b"picky.shutdown") for frame in frames):
        break
    if frames[-3].startswith(b"picky.config-reload"):
        refuses = b"7s" in frames[-2]
        frames[-2] = b"heartbeat.period: too long\0" if refuses else b"{}\0"
        frames[-1] = frames[-1][:2] + b"\2" + frames[-1][3:12] + struct.pack(">I", 22 * refuses) + frames[-1][16:]
        body = b"".join(b"\xff" + struct.pack(">I", len(frame)) + frame for frame in frames)
        peer.sendall(struct.pack("=I", 0xFFEE0012) + struct.pack(">I", len(body)) + body)
"#;
    let start =
        "#!/usr/bin/python3\nimport json, socket, struct\npeer = socket.socket(fileno=3)\nstream = peer.makefile('rb')";
    sandbox.write("picky", format!("{start}\ndef send{codec}{program}"));
    let script = r#"
        chmod +x picky; flux exec -r 2 flux module load $PWD/picky
        flux config set -t fsd heartbeat.period 3s; fails flux config set -t fsd heartbeat.period 7s
        flux exec -r all flux config get heartbeat.period | xargs"#;
    let expected = [
        "nothing was changed",
        "rank 2",
        "module picky: heartbeat.period: too long",
        "\n3s 3s 3s",
    ];
    assert_mentions(&sandbox.inside("-s3 -Stbon.topo=kary:1", script), &expected);
}

#[test]
fn a_new_heartbeat_period_does_not_wait_for_the_old_one() {
    let script = "flux config set -t fsd heartbeat.period 0.1s; flux event sub -c1 heartbeat | cut -f1";
    let output = Sandbox::new().inside("--conf=heartbeat.period=1h --conf=heartbeat.timeout=3h", script);
    assert_mentions(&output, &["heartbeat.pulse"]);
}
