// SPDX-License-Identifier: MPL-2.0
//! Guests who really are other users: the socket, the roles that it gives, and signatures from a real MUNGE.

use crate::harness::{Sandbox, assert_mentions};

/// `as UID COMMAND…` runs a command as another user, with a `flux` that they can reach.
const USERS: &str = r#"
chmod 755 .; mkdir bin; cp "$(command -v flux)" bin; PATH=$PWD/bin:$PATH
as() { setpriv --reuid=$1 --regid=$1 --clear-groups "${@:2}"; }
export -f as
"#;

const MUNGE: &str = r#"
mkdir -m 700 munge; mkdir security; mungekey -c -k munge/key
munged -F --force --socket=$PWD/munge.socket --key-file=munge/key --pid-file=$PWD/munge/pid --seed-file=$PWD/munge/seed 2>munge/log &
eventually 'munge -n -S munge.socket'
echo "sign.munge.socket-path = '$PWD/munge.socket'" >security/sign.toml
export FLUX_SECURITY_CONF_DIR=$PWD/security
"#;

/// Speaks RFC 3 by itself, to send what no command would.
pub const RAW_CLIENT: &str = r#"
import json, os, socket, struct
peer = socket.socket(socket.AF_UNIX)
peer.connect(os.environ["FLUX_URI"].removeprefix("local://"))
stream = peer.makefile("rb")
assert stream.read(1) == b"\0"

def send(kind, topic, payload, route=(), flags=0, userid=0xFFFFFFFF, roles=0):
    header = struct.pack(">4B4I", 0x8E, 1, kind, 11 | flags, userid, roles, 0xFFFFFFFF if kind == 1 else 0, 1)
    frames = [*route, b"", topic.encode(), json.dumps(payload).encode() + b"\0", header]
    body = b"".join((bytes([len(f)]) if len(f) < 255 else b"\xff" + struct.pack(">I", len(f))) + f for f in frames)
    peer.sendall(struct.pack("=I", 0xFFEE0012) + struct.pack(">I", len(body)) + body)

def receive():
    body, frames = stream.read(struct.unpack(">4xI", stream.read(8))[0]), []
    while body:
        start, size = (5, struct.unpack(">I", body[1:5])[0]) if body[0] == 255 else (1, body[0])
        frames, body = frames + [body[start:start + size].rstrip(b"\0").decode(errors="replace")], body[start + size:]
    return [frame for frame in frames[:-1] if frame]

def call(topic, payload, **options):
    send(1, topic, payload, **options)
    return receive()[-1]
"#;

fn run(prelude: &str, options: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("raw.py", RAW_CLIENT);
    sandbox.write("script.sh", script);
    sandbox.outside(&format!("{USERS}{prelude}flux start {options} bash -e script.sh"))
}

const GUESTS: &str = "--conf=access.allow-guest-user=true";

#[test]
#[ignore = "needs root"]
fn the_configuration_decides_who_connects_on_every_rank() {
    let script = r#"
        far=$(flux exec -r1 flux getattr local-uri)
        both() { for uri in $FLUX_URI $far; do FLUX_URI=$uri as 60001 flux getattr rank 2>/dev/null || echo refused; done; }
        both
        echo 'access.allow-guest-user = true' | flux config load; both
        flux run true
        as 60001 find $(flux getattr rundir)/* ! -type s ! -type l -readable 2>/dev/null || true
        as 60001 flux event sub heartbeat >beats 2>/dev/null & eventually '[[ -s beats ]]'
        echo 'access.allow-guest-user = false' | flux config load; wait $! || echo dropped; both"#;
    let expected = "refused\nrefused\n0\n1\ndropped\nrefused\nrefused";
    assert_eq!(run("", "-s2 --conf=heartbeat.period=0.1s", script), expected);
}

#[test]
#[ignore = "needs root and Python"]
fn root_and_admins_have_their_roles_only_if_the_site_says_so() {
    let sandbox = Sandbox::new();
    sandbox.write("raw.py", RAW_CLIENT);
    let script = r#"
        mkdir -m 1777 tmp; mkfifo -m 666 uri
        TMPDIR=$PWD/tmp as 60000 flux start sh -c 'echo $FLUX_URI >uri; exec sleep inf' &
        read -r FLUX_URI <uri; export FLUX_URI
        roles() { as $1 python3 -c 'from raw import *; print(json.loads(call("broker.ping", {}, roles=1))["rolemask"])'; }
        access() { printf '[access]\n%b' "$1" | as 60000 flux config load; }
        fails flux getattr size
        access 'allow-guest-user = true'; roles 0; roles 65534
        access 'allow-guest-user = true\nroles.admin.users = ["nobody"]'; roles 0; roles 65534
        access 'allow-guest-user = true\nroles.admin.groups = ["root"]'; roles 0; roles 65534
        access 'allow-root-owner = true'; flux dmesg --clear; flux shutdown"#;
    let output = sandbox.outside(&format!("{USERS}{script}"));
    assert_mentions(&output, &["allows no guests", "\n6\n6\n6\n14\n14\n6"]);
}

#[test]
#[ignore = "needs root and Python"]
fn a_guest_can_forge_no_credentials_response_or_event_and_hears_no_private_event() {
    let script = r#"
        id=$(flux submit --wait-event=start sleep inf); export id
        as 60001 python3 -u - >heard <<'END' &
from raw import *
pong = json.loads(call("broker.ping", {}, userid=0, roles=1))
print(pong["userid"], pong["rolemask"])
call("event.subscribe", {"topic": "job-exception"})
call("event.subscribe", {"topic": "test"})
# Either would come back here if the broker took it.
send(2, "forged.response", {}, route=[pong["route"].encode()])
send(4, "test.forged", {})
print(call("attr.get", {"name": "none"}))
print(receive()[0])
END
        eventually 'grep none heard'
        flux cancel $id; event $id clean
        { flux event pub -s --private test.private; flux event pub -s test.public; } >/dev/null
        wait; cat heard"#;
    assert_eq!(
        run("", GUESTS, script),
        "60001 6\nno attribute is named \"none\"\ntest.public"
    );
}

const MOCKS: &str = "--conf=access.allow-guest-user=true --conf=exec.testexec.allow-guests=true";

#[test]
#[ignore = "needs root and MUNGE"]
fn guests_sign_their_jobs_and_touch_only_their_own() {
    let script = r#"
        mock=--setattr=exec.test.run_duration
        leader=$FLUX_URI; FLUX_URI=$(flux exec -r1 flux getattr local-uri)
        as 60001 flux submit --cc=1-100 --quiet --wait $mock=0.001s true
        as 60001 flux run --dry-run $mock=100s true >job.json; id=$(as 60001 flux job submit job.json)
        as 60001 flux job wait-event -q $id start; as 60001 flux job info $id J | cut -d. -f1 | base64 -d | tr '\0' ' '; echo
        fails as 60002 flux cancel $id; fails as 60002 flux job eventlog $id
        as 60002 flux jobs -Aano '{userid} {status}' | uniq -c | xargs
        as 60001 flux cancel $id
        fails as 60001 flux submit --urgency=17 true
        fails as 60001 flux submit --flags=novalidate true
        fails as 60001 flux submit --dependency='string:x?type=out&scope=global' true
        fails as 60001 env FLUX_SECURITY_CONF_DIR=/nowhere flux submit true
        as 60001 flux proxy $FLUX_URI flux run $mock=0.001s true
        echo 'access.allow-guest-user = true' | FLUX_URI=$leader flux config load; fails as 60001 flux submit true"#;
    let expected = [
        "smunge",
        "belongs to another user",
        "belongs to another user",
        "1 60001 RUN 100 60001 COMPLETED",
        "an urgency above 16",
        "the flag novalidate",
        "scope global",
        "cannot sign the job",
        "exec.imp is not configured",
    ];
    assert_mentions(
        &run(
            &format!("{MUNGE}mkdir -m 1777 tmp; export TMPDIR=$PWD/tmp\n"),
            &format!("-s2 {MOCKS}"),
            script,
        ),
        &expected,
    );
}

#[test]
#[ignore = "needs root, MUNGE and Python"]
fn ingest_refuses_each_bad_signature_with_its_cause() {
    let script = r#"
        flux queue stop >/dev/null; flux run --dry-run true >job.json
        submit() { as $1 python3 -c 'from raw import *; import sys
print(call("job-ingest.submit", {"J": sys.argv[1], "urgency": 16, "flags": 0}))' "$2"; }
        header() { printf 'version\0i1\0mechanism\0s%s\0userid\0i%s\0' $1 $2 | base64 -w0; }
        good=$(as 60001 flux job sign job.json); IFS=. read -r head payload signature <<<"$good"
        brief=$(as 60001 env FLUX_SIGN_TTL=1s flux job sign --lines <<<"$(tr -d '\n' <job.json)")
        submit 60001 $good
        submit 60002 $good
        submit 60001 $head.$(flux run --dry-run false | base64 -w0).$signature
        submit 60001 $(header none 60001).$payload.none
        mkdir -m 1777 tmp; mkfifo -m 666 uri
        TMPDIR=$PWD/tmp as 60002 flux start --conf=access.allow-guest-user=true sh -c 'echo $FLUX_URI >uri; exec sleep inf' &
        submit 60001 $(FLUX_URI=$(<uri) as 60001 flux job sign job.json)
        # As flux-security signs: no terms, and the credential holds a SHA-256 of the rest.
        classic() {
            local text=$(header munge $1).$payload
            python3 -c 'import hashlib, sys; sys.stdout.buffer.write(b"\1" + hashlib.sha256(sys.argv[1].encode()).digest())' $text |
                as $2 munge -S munge.socket | sed "s|^|$text.|"
        }
        submit 60001 $(classic 60001 60001)
        echo 'terms.required = false' >security/terms.toml
        submit 60001 $(classic 60001 60001)
        submit 60001 $(classic 60001 60002)
        until submit 60001 $brief | grep expired; do sleep 0.2; done
        flux dmesg | grep -o 'refused a job of user [0-9]*' | cut -d' ' -f6 | xargs"#;
    let expected = [
        "{\"id\":",
        "signed by user 60001, but was sent by user 60002",
        "the signature is wrong",
        "\"none\" is only for the instance owner",
        "addressed to user 60002",
        "terms.required = false",
        "{\"id\":",
        "but user 60002 signed it",
        "J has expired",
        "\n60002 60001 60001 60001 60001 60001 60001",
    ];
    assert_mentions(&run(MUNGE, MOCKS, script), &expected);
}

#[test]
#[ignore = "needs root, MUNGE and Python"]
fn a_guest_s_python_signs_its_jobs_and_follows_them_without_the_journal() {
    let script = r#"
        mkdir -m 1777 tmp
        cat >jobs.py <<'END'
import flux, flux.job
jobspec = flux.job.JobspecV1.from_command(["true"])
jobspec.setattr("exec.test.run_duration", "1ms")
with flux.job.FluxExecutor() as executor:
    futures = [executor.submit(jobspec) for _ in range(100)]
print({future.exception() or future.result() for future in futures})
print(flux.job.result(handle := flux.Flux(), flux.job.submit(handle, jobspec)).userid)
END
        TMPDIR=$PWD/tmp as 60001 flux python jobs.py
        mv munge.socket gone; TMPDIR=$PWD/tmp as 60001 flux python jobs.py 2>&1 | tail -1"#;
    assert_mentions(&run(MUNGE, MOCKS, script), &["{0}\n60001\n", "cannot sign the job"]);
}
