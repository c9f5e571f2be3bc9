// SPDX-License-Identifier: MPL-2.0
//! `flux-imp` by itself. Its requests are signed here by MUNGE's own command, in flux-security's form.

use super::on_site;
use crate::harness::assert_mentions;

/// `sign SIGNER USERID [KEY VALUE]…` prints a J, `signed USER [KEY VALUE]…` one for the owner that names the probe,
/// and `imp CALLER J [R]` presents one for job 5.
pub const FUNCTIONS: &str = r#"
    header() { printf '%s\0' version i1 mechanism smunge userid i"$@" | base64 -w0; }
    sign() {
        local text=$(header "${@:2}").${payload-e30=}
        local hash=$(printf %s $text | sha256sum | cut -c-64 | sed 's/../\\x&/g')
        echo $text.$(printf "\\x01$hash" | as $1 munge -S $site/munge/socket)
    }
    terms() { echo uuid s$(</proc/sys/kernel/random/uuid) ttl i${ttl-600} recipient i$(id -u ${to-owner}) shell s${shell-$site/bin/probe}; }
    signed() { sign $1 $(id -u $1) $(terms) "${@:2}"; }
    imp() { as $1 flux-imp exec <<<"{\"J\": \"$2\", \"job\": 5, \"R\": ${3-"{}"}}"; }
"#;

/// Each command must be refused for its cause, start nothing, and leave a record with that cause.
#[track_caller]
fn assert_refused(cases: &[(&str, &str)]) {
    let refuse = |(command, _): &(&str, &str)| {
        format!(
            r#"before=$(wc -l <syslog); (if {command} 2>&1; then echo granted; fi)
            eventually "((\$(wc -l <syslog) > before))"; echo @ $(tail -1 syslog | grep -o '{{.*' | jq -r '.outcome, .cause') @@
            "#
        )
    };
    let output = on_site(&format!(
        "{FUNCTIONS}{}leftovers",
        cases.iter().map(refuse).collect::<String>()
    ));
    assert!(
        output.ends_with("@@") && !output.contains("guest-shell") && !output.contains("granted"),
        "{output}"
    );
    assert_eq!(output.matches("@@").count(), cases.len());
    for (text, (_, cause)) in output.split("@@").zip(cases) {
        assert_mentions(text, &["flux-imp: ", cause, "@ refused", cause]);
    }
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_bad_request_is_refused_and_audited() {
    assert_refused(&[
        ("imp owner $(signed alice | sed s/e30=/e31=/)", "the signature is wrong"),
        (
            "imp owner $(header 64103 $(terms)).$(signed alice | cut -d. -f2-)",
            "the signature is wrong",
        ),
        (
            "imp owner $(sign bob 64102 $(terms))",
            "from user 64102, but user 64103 signed it",
        ),
        (
            "imp owner $(signed alice | sed 's/MUNGE:\\(.\\{30\\}\\)..../MUNGE:\\1AAAA/')",
            "MUNGE: ",
        ),
        (
            "imp owner $(printf '%s\\0' version i1 mechanism snone userid i64102 | base64 -w0).e30=.none",
            "mechanism",
        ),
        (
            "imp owner $(to=bob signed alice)",
            "addressed to user 64103, not to user 64101",
        ),
        (
            "J=$(ttl=0 signed alice); t=$EPOCHSECONDS; eventually '((EPOCHSECONDS > t))'; imp owner $J",
            "has expired",
        ),
        ("imp owner $(sign alice 64102)", "names no recipient"),
        ("imp owner $(signed alice job s5)", "only to add tasks"),
        (
            "imp owner $(signed alice hosts selsewhere)",
            "allows only the nodes elsewhere",
        ),
        (
            "imp owner $(shell=/bin/sh signed alice)",
            "is not in exec.allowed-shells",
        ),
        (
            "imp owner $(sign owner 64101 $(terms) | cut -d. -f1,2)",
            "expected HEADER.PAYLOAD.SIGNATURE",
        ),
        (
            "as owner flux-imp exec <<<'{\"shell\": \"/bin/sh\"}'",
            "unknown field `shell`",
        ),
        ("imp bob $(to=bob signed alice)", "is not in exec.allowed-users"),
        ("imp alice $(to=alice signed bob)", "owns no resources outside a job"),
        (
            "imp owner $(signed alice) '{\"cpus\": \"4000\"}'",
            "does not own the processors 4000",
        ),
        (
            r#"for file in $(find $CGROUPS -maxdepth 1 -name memory.max -o -name memory.limit_in_bytes); do echo 4G >$file; done
            imp owner $(signed alice) '{"memory": 5368709120}'"#,
            "does not own 5G of memory, but 4G",
        ),
        (
            "imp owner $(signed alice) '{\"gpus\": [\"/dev/null\"]}'",
            "does not own the GPU",
        ),
        (
            "as() { \"${@:2}\"; }; J=$(signed root); setpriv --reuid=owner flux-imp exec <<<'{\"J\":\"'$J'\",\"job\":5,\"R\":{}}'",
            "as root",
        ),
        ("as owner flux-imp kill 9 5", "has started no job"),
        ("as owner flux-imp run prolog", "no table run.prolog"),
    ]);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn what_others_can_change_is_not_trusted() {
    let spoiled = |spoil: &str, mend: &str, path: &str, command: &str| {
        format!("{spoil} {path}; {command} 2>&1; code=$?; {mend} {path}; ((code == 0))")
    };
    let (exec, written, foreign) = (
        "imp owner $(signed alice)",
        "can be written by others",
        "does not belong to root",
    );
    let script =
        "echo \"run.x = {path = '$site/bin/probe', allowed-users = ['owner']}\" >/etc/flux/imp/conf.d/run.toml";
    assert_refused(&[
        (
            &spoiled("chmod o+w", "chmod o-w", "/etc/flux/imp/conf.d/imp.toml", exec),
            written,
        ),
        (&spoiled("chmod g+w", "chmod g-w", "/etc/flux/imp", exec), written),
        (
            &spoiled("chmod 1777", "chmod 755", "/etc/flux/imp/conf.d", exec),
            written,
        ),
        (
            &spoiled("chown owner", "chown root", "/etc/flux/security/conf.d/sign.toml", exec),
            foreign,
        ),
        (&spoiled("chown owner", "chown root", "bin/probe", exec), foreign),
        (
            &format!(
                "mv /etc/flux/security/conf.d .; {}",
                spoiled("chown owner", "chown root", "/etc/flux/security", exec)
            ),
            foreign,
        ),
        (
            &format!("{script}; as alice flux-imp run x"),
            "is not in run.x.allowed-users",
        ),
        (
            &spoiled("chown owner", "chown root", "bin/probe", "as owner flux-imp run x"),
            foreign,
        ),
        (
            "echo 'exec.pam-support = true' >/etc/flux/imp/conf.d/pam.toml; as owner flux-imp exec </dev/null",
            "pam-support",
        ),
    ]);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn the_shell_inherits_nothing_and_the_site_can_admit_flux_cores_requests() {
    let output = on_site(&format!(
        r#"{FUNCTIONS}
        echo "audit-log = '$site/audit'" >/etc/flux/imp/conf.d/audit.toml
        SECRET=1 FLUX_SECURITY_CONF_DIR=/none imp owner $(signed alice) 7</dev/null
        sed -i "s|\"$site/bin/flux\", ||" /etc/flux/imp/conf.d/imp.toml
        echo terms.required = false >/etc/flux/security/conf.d/terms.toml
        imp owner $(sign bob 64103)
        jq -r '[.outcome, .caller, .user, .job] | join(" ")' audit; stat -c '%U %a' audit
        mv audit audit.1; ln -s audit.1 audit; fails imp owner $(signed alice) | tail -1 | grep -o "can't write the audit""#
    ));
    let probe = |user| format!("probe: {user} guest-shell clean 0 1 2 3");
    let records = "granted 64101 64102 5\ngranted 64101 64103 5\nroot 600\ncan't write the audit";
    assert_eq!(output, format!("{}\n{}\n{records}", probe("alice"), probe("bob")));
}

#[test]
#[ignore = "needs root and MUNGE"]
fn kill_reaches_only_the_callers_jobs() {
    let output = on_site(&format!(
        r#"{FUNCTIONS}
        sed -i 's/\["owner"\]/["owner", "bob"]/' /etc/flux/imp/conf.d/imp.toml; echo infinity >probe-time
        for signal in 15 9; do
            imp owner $(signed alice) >out & eventually '[[ -s out ]]'
            fails as bob flux-imp kill $signal 5 >/dev/null; fails as owner flux-imp kill $signal 6 >/dev/null
            as owner flux-imp kill $signal 5; wait $! || echo $?; rm out; leftovers
        done"#
    ));
    assert_eq!(output, "143\n137");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn the_callers_limits_hold_its_jobs_but_no_script_or_record() {
    let output = on_site(&format!(
        r#"{FUNCTIONS}
        echo "audit-log = '$site/audit'
            run.x = {{path = '$site/bin/probe', allowed-users = ['owner']}}" >/etc/flux/imp/conf.d/run.toml
        printf '#!/bin/bash\necho $(ulimit -f) $(ulimit -t) $(ulimit -n)' >bin/probe
        request="{{\"J\": \"$(signed alice)\", \"job\": 5, \"R\": {{}}}}"
        for command in 'run x' exec; do
            echo "$request" | as owner prlimit --fsize=0: --cpu=50: --nofile=40: flux-imp $command | cat
        done
        jq -r .outcome audit"#
    ));
    assert_eq!(output, "unlimited unlimited 1024\n0 50 40\ngranted\ngranted");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_shell_that_never_starts_or_is_traced_holds_up_nothing() {
    let output = on_site(&format!(
        r#"{FUNCTIONS}
        J=$(signed alice)
        chmod 700 bin/probe; fails imp owner $J; eventually 'grep "outcome.:.failed" syslog'; chmod 755 bin/probe

        # A debugger that has attached to the shell, and does not collect its status.
        cat >bin/probe <<'END'
#!/usr/bin/python3
import ctypes, os, signal
PR_SET_PTRACER, PTRACE_SEIZE = 0x59616D61, 0x4206
libc, (reader, writer) = ctypes.CDLL(None), os.pipe()
libc.prctl(PR_SET_PTRACER, os.getpid(), 0, 0, 0)
if os.fork() == 0:
    os.write(writer, b"traced" if libc.ptrace(PTRACE_SEIZE, os.getppid(), 0, 0) == 0 else b"free")
    signal.pause()
print(os.read(reader, 9).decode())
END
        imp owner $J || true; leftovers

        # A group database that does not answer.
        echo 'group: files' >/etc/nsswitch.conf; rm /etc/group; mkfifo /etc/group
        setpriv --reuid=64101 flux-imp exec <<<"{{\"J\": \"$J\", \"job\": 5, \"R\": {{}}}}" &
        exec 8>/etc/group; kill -USR1 $!; wait $! || echo $?; leftovers"#
    ));
    assert_eq!(
        output,
        "flux-imp: can't start /tmp/site/bin/probe: Permission denied (os error 13)\ntraced\n137"
    );
}
