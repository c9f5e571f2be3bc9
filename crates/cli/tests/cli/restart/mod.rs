// SPDX-License-Identifier: MPL-2.0
//! Jobs that outlive their brokers.

mod arrays;
mod commands;
mod instance;
mod kills;
mod nodes;
mod restore;
mod service;
mod state;

use crate::harness::outside;

/// Functions for the scripts of this area.
///
/// - `gone PID` waits until a process has ended, and `written FILE…` until files have something in them.
/// - `hold FILE` waits, in a task, until a file exists.
/// - `code COMMAND…` prints the exit code of a command.
/// - `ask LINE` sends a task's PMI request and prints the response.
const FUNCTIONS: &str = r#"
gone() { eventually "! grep -qs '^State:.[RSDT]' /proc/$1/task/*/status"; }
written() { for file; do eventually "test -s $file"; done; }
hold() { until test -e $1; do sleep 0.02; done; }
code() { "$@" >/dev/null 2>&1 && echo 0 || echo $?; }
submit() { flux submit -o cpu-affinity=off "$@"; }
ask() { echo "$1" >&$PMI_FD; read -r -u $PMI_FD response; echo "$response"; }
export -f gone written hold code submit ask
"#;

/// The hosts a, b, c and d, of which c is below b. Only a has a `statedir`.
///
/// `up HOST…` starts brokers, `down HOST…` kills them, `stop HOST…` ends them with SIGTERM, and `full` waits for all.
/// Commands go to a, or to another host with `on HOST COMMAND…`.
const CLUSTER: &str = r#"
export FLUX_URI=local://$PWD/a.sock
serve() {
    exec flux broker -c conf.toml -Shostname=$1 -Slocal-uri=local://$PWD/$1.sock -Sbroker.quorum=1 -Sbroker.rc2_none \
        $(test $1 = a && echo -Sstatedir=state) $OPTIONS >>$1.log 2>&1
}
up() { local host; for host; do serve $host & echo $! >$host.pid; disown; done; }
down() { pids=$(for host; do cat $host.pid; done); kill -9 $pids; for pid in $pids; do gone $pid; done; }
stop() { pids=$(for host; do cat $host.pid; done); kill -TERM $pids; for pid in $pids; do gone $pid; done; }
on() { FLUX_URI=local://$PWD/$1.sock "${@:2}"; }
full() { eventually 'flux overlay status --wait=full'; }
test -e cert || { flux keygen cert; cat >conf.toml <<END
[bootstrap]
curve_cert = "$PWD/cert"
default_bind = "ipc://$PWD/tbon-%h"
default_connect = "ipc://$PWD/tbon-%h"
hosts = [{ host = "a,b,c,d" }, { host = "c", parent = "b" }]
[resource]
noverify = true
config = [{ hosts = "a,b,c,d", cores = "0-1" }]
END
}
"#;

/// Runs a script in which `start OPTIONS SCRIPT` runs a script in an instance, always with the same `statedir`. That one
/// may end in `crash`, which kills every broker.
#[track_caller]
fn instances(script: &str) -> String {
    let start = r#"
        crash() { kill -9 $(flux exec -l flux getattr broker.pid | sort -n | cut -d' ' -f2); }; export -f crash
        start() {
            flux start -Sstatedir=state --conf=resource.noverify=true $1 bash -ec "$2" || test $? = 137 -o $? = 129
        }"#;
    outside(&format!("{FUNCTIONS}{start}\n{script}"))
}

/// Runs a script beside a [`CLUSTER`], of which it has to start the brokers.
#[track_caller]
fn cluster(script: &str) -> String {
    outside(&format!("{FUNCTIONS}{CLUSTER}{script}"))
}
