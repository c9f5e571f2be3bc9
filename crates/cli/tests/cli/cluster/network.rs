// SPDX-License-Identifier: MPL-2.0
//! Brokers in separate network namespaces, which reach each other by TCP.

use super::isolated;
use crate::harness::assert_mentions;

/// Joins the namespaces `n0` to `n2` by a bridge. `on HOST COMMAND…` runs a command there, under that host name.
const HOSTS: &str = r#"
ip link add switch type bridge; ip link set switch up
for number in 0 1 2; do
    ip netns add n$number
    ip link add cable$number type veth peer name eth0 netns n$number
    ip link set cable$number master switch up
    ip -n n$number address add 10.0.0.1$number/24 dev eth0
    ip -n n$number link set eth0 up; ip -n n$number link set lo up
done
cat >on <<'END'
#!/bin/sh
exec ip netns exec "$1" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$@"
END
chmod +x on; PATH=$PATH:$PWD
"#;

/// `configure TIMEOUT` writes the configuration, and `boot HOST [OPTION…]` starts a broker from it.
const CONFIGURED: &str = r#"
configure() {
    flux keygen cert
    cat >cluster.toml <<END
[bootstrap]
curve_cert = "$PWD/cert"
default_bind = "tcp://eth0:8050"
default_connect = "tcp://10.0.0.10:8050"
hosts = [{ host = "n[0-2]" }]
[[resource.config]]
hosts = "n[0-2]"
cores = "0"
[tbon]
tcp_user_timeout = "$1"
connect_timeout = "1s"
[heartbeat]
period = "0.1s"
END
}
boot() {
    on $1 flux broker --config-path=cluster.toml -Slocal-uri=local://$PWD/$1.socket -Sbroker.quorum=1 \
        -Sbroker.rc2_none=1 "${@:2}"
}
export FLUX_URI=local://$PWD/n0.socket
up() { eventually "test \"\$(flux resource list -s up -no {nodelist})\" = '$1'"; }
"#;

fn configured(tcp_user_timeout: &str, script: &str) -> String {
    isolated(&format!("{HOSTS}{CONFIGURED}configure {tcp_user_timeout}\n{script}"))
}

#[test]
#[ignore = "needs root, iproute2 and MPICH"]
fn launched_brokers_find_each_other_by_tcp() {
    let out = isolated(&format!(
        r#"{HOSTS}
        echo 'flux getattr hostlist; flux exec -r 2 flux getattr tbon.parent-endpoint | cut -d: -f1,2
            flux run -N3 flux pmi exchange | cut -d" " -f2-7' >script
        mpiexec.hydra -launcher fork -n 3 sh -c \
            'exec on n$PMI_RANK flux start -Stbon.topo=kary:1 -Stbon.interface-hint=10.0.0.0/24 sh -e script' </dev/null"#
    ));
    assert_eq!(out, "n[0-2]\ntcp://10.0.0.11\ncompleted pmi exchange on 3 tasks");
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_short_cut_loses_nothing() {
    let out = configured(
        "10m",
        r#"for host in n0 n1 n2; do boot $host & done; up 'n[0-2]'
        id=$(flux submit --requires=host:n2 bash -c 'touch ready; eventually "test -e cut"; seq 10000; touch written')
        eventually 'test -e ready'
        ip link set cable2 down; touch cut; eventually 'test -e written'
        flux run --requires=host:n1 hostname
        ip link set cable2 up
        flux job attach $id | cmp - <(seq 10000)
        field $id result"#,
    );
    assert_eq!(out, "n1\nCOMPLETED");
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_node_that_is_cut_off_fails_its_jobs_and_comes_back() {
    let out = configured(
        "3s",
        r#"for host in n0 n1 n2; do boot $host & done; up 'n[0-2]'
        safe=$(flux submit --requires=host:n1 sleep 600); lost=$(flux submit --requires=host:n2 sleep 600)
        event $safe start; event $lost start
        ip link set cable2 down
        event $lost clean; up 'n[0-1]'
        flux jobs -no '{exception.type}: {exception.note}' $lost
        flux exec -r 2 true 2>/dev/null || echo exit $?
        ip link set cable2 up; up 'n[0-2]'
        flux run --requires=host:n2 hostname
        field $safe state"#,
    );
    assert_mentions(&out, &["node-failure: ", "n2", "\nexit 68\nn2\nRUN"]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_broker_with_an_unlisted_key_is_refused() {
    let out = configured(
        "10m",
        r#"boot n0 & boot n1 & up 'n[0-1]'
        flux keygen other
        fails boot n2 --conf=bootstrap.curve_cert=$PWD/other
        eventually 'flux dmesg | grep "dropped a peer"'
        flux resource list -s up -no {nodelist}"#,
    );
    assert_mentions(&out, &["cannot join", "the same certificate?\nn[0-1]"]);
}
