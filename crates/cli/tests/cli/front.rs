// SPDX-License-Identifier: MPL-2.0
//! The `flux` command as a whole: its options, outside commands, suggestions, pipes, colour and generated files.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use crate::harness::{assert_mentions, inside, outside};

#[test]
fn a_program_on_the_path_runs_as_a_command_but_replaces_none() {
    let output = outside(
        r#"
        mkdir a b; printf '#!/bin/sh\necho "$0 [$1] [$2]"; exit 7\n' >a/flux-hello; chmod +x a/flux-hello
        for name in hello hostlist job; do cp a/flux-hello b/flux-$name; done; touch a/flux-plain
        export PATH=$PWD/a:$PWD/b:$PATH
        flux hello 'one word' --two || echo $?
        FLUX_EXEC_PATH=b flux help hello || true
        flux ./b/flux-job x || true
        flux hostlist -c 'n[1-3]'; fails flux job nothing; fails flux plain; fails flux ./missing
        flux -v hello 2>&1 | grep -c trying"#,
    );
    assert_mentions(
        &output,
        &[
            "a/flux-hello [one word] [--two]\n7\nb/flux-hello [--help] []\n./b/flux-job [x] []\n3\n",
            "`flux job nothing` is not a command",
            "`flux plain` is not a command",
            "cannot run ./missing",
            "\n1",
        ],
    );
}

#[test]
fn a_wrong_word_gets_a_suggestion() {
    let output = outside(
        "for line in rnu sumbit 'job atach' attach 'job jobs' 'kvs eventlog apend' relai '--parnet jobs'; do
            fails flux $line
        done",
    );
    let meant = [
        "run",
        "submit",
        "job attach",
        "job attach",
        "jobs",
        "kvs eventlog append",
    ];
    let mut parts: Vec<_> = meant
        .iter()
        .map(|name| format!("did you mean `flux {name}`?"))
        .collect();
    parts.extend(["`flux relai` is not a command".into(), "'--parent'".into()]);
    assert_mentions(&output, &parts.iter().map(String::as_str).collect::<Vec<_>>());
    assert!(!output.contains("flux relay"), "{output}");
}

/// The brokers of an instance share a standard error, and tend to fail at the same moment. Here each write is a datagram.
#[test]
fn a_failure_is_told_in_one_write() {
    for (words, cause) in [
        ("rnu", "did you mean"),
        ("hostlist a[", "brackets"),
        ("broker --nothing", "--nothing"),
    ] {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let mut flux = Command::new(env!("CARGO_BIN_EXE_flux"));
        assert!(
            !flux
                .args(words.split(' '))
                .env_clear()
                .stderr(OwnedFd::from(theirs))
                .status()
                .unwrap()
                .success()
        );
        let mut buffer = [0; 4096];
        ours.set_nonblocking(true).unwrap();
        let length = ours.recv(&mut buffer).unwrap();
        let said = String::from_utf8_lossy(&buffer[..length]).into_owned();
        assert!(
            said.contains(cause) && said.ends_with('\n') && ours.recv(&mut buffer).is_err(),
            "{said}"
        );
    }
}

#[test]
fn parent_and_root_reach_outwards_with_the_namespace_of_the_job() {
    let output = inside(
        r#"
        cat >inner.sh <<'END'
        for option in -v -p -pp '-p --parent -p' -r; do flux $option getattr instance-level 2>/dev/null; done
        flux -p kvs put note=middle; flux -r kvs put note=outer
        eval "$(flux -r env)"; flux getattr instance-level
END
        flux alloc -n1 flux alloc -n1 bash -e inner.sh
        flux job info $(flux job last) guest.note; flux -p getattr instance-level"#,
    );
    assert_eq!(output, "2\n1\n0\n0\n0\n0\nouter\n0");
}

#[test]
fn env_puts_this_flux_first() {
    let output = outside(
        r#"
        own=$(command -v flux); test "$(flux env printenv PATH)" = "$PATH"
        PATH=/usr/bin:/bin; test "$($own env sh -c 'command -v flux')" = "$own"; $own env A=1 printenv A
        lines=$(FLUX_URI='local:///a b$c' $own env); eval "$lines"; echo "$FLUX_URI"; test "$(command -v flux)" = "$own""#,
    );
    assert_eq!(output, "1\nlocal:///a b$c");
}

/// Descriptor 3 is a pipe whose reader has gone.
#[test]
fn a_closed_pipe_ends_commands_quietly() {
    let output = inside(
        r#"
        id=$(flux submit echo hello); event $id clean; flux kvs put a.b=1; flux resource R >R; flux logger hello
        mkfifo pipe; exec 4<>pipe 3>pipe 4<&-
        while read -r line; do
            code=0; eval "flux $line" >&3 2>said <R || code=$?
            [[ $code =~ ^(0|141)$ && ! -s said ]] || echo "$line: $code $(cat said)"
            code=0; eval "flux $line" >&3 2>&3 <R || code=$?
            [[ $code =~ ^(0|141)$ ]] || echo "$line: $code with no standard error"
        done <<END
--help
job --help
run --help
version
env
completions bash
jobs -a
jobs -a --json
jobs -o help
pgrep -a echo
pstree -a
job list -a
job attach $id
job eventlog $id
job wait-event $id clean
job info $id R
job status --json $id
job tasks $id
job taskmap $id
job id $id
job last
job stats
watch --all
run echo hello
run --dry-run true
submit true
bulksubmit --dry-run echo {} ::: a
exec -n echo hello
hostlist a
queue list
queue status
resource list
resource status
resource info
resource R
resource graph
resource eventlog
R encode
R decode
kvs get a.b
kvs ls
kvs dir -R
kvs getroot
kvs namespace list
kvs eventlog get resource.eventlog
content store
dump -q -
config get
lsattr
getattr size
module list
module stats kvs
overlay status
ping -c1 0
dmesg
uptime
uri .
sproc ps
metrics
usage
END
        flux jobs -a --filter=failed 2>&3 >/dev/null && flux job status -v $id 2>&3 && echo warned"#,
    );
    assert_eq!(output, "warned");
}

#[test]
#[ignore = "needs script, of util-linux"]
fn no_color_holds_on_a_terminal() {
    let output = inside(
        r#"
        flux run false 2>/dev/null || true; flux logger -s err 2>/dev/null oops; export TERM=xterm
        for line in 'jobs -a' "job eventlog $(flux job last)" dmesg 'overlay status' 'run --help' 'run --nothing'; do
            for value in '' 1; do NO_COLOR=$value script -qc "flux $line" /dev/null | grep -cm1 $'\e\\[' || true; done
        done | xargs"#,
    );
    assert_eq!(output, "1 0 1 0 1 0 1 0 1 0 1 0");
}

#[test]
fn pages_and_completions_come_from_the_definitions() {
    let output = outside(
        r#"
        flux generate share; cd share
        ls man/man1/flux{,-run,-job,-job-wait-event,-kvs-eventlog-get,-pmi-barrier}.1 zsh/*/_flux fish/*/flux.fish >/dev/null
        test ! -e man/man1/flux-relay.1
        for option in $(flux run --help | grep -oE '^ +(-., )?--[a-z-]+' | grep -oE -- '--.*'); do
            grep -qF -- "${option//-/\\-}" man/man1/flux-run.1
        done
        grep -A2 -x '.SH EXAMPLES' man/man1/flux-getattr.1
        flux completions bash | cmp - bash-completion/completions/flux; . bash-completion/completions/flux
        offer() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _flux flux "${*: -1}" "${*: -2:1}"; echo "${COMPREPLY[*]}"; }
        offer flux bulks; offer flux job wait-; offer flux job wait-event --match; offer flux kvs eventlog get --unf
        touch file; fails flux generate file"#,
    );
    let offers = "bulksubmit\nwait-event\n--match-context\n--unformatted\n";
    assert_mentions(&output, &[".nf\nflux getattr size\n", offers, "cannot write file/"]);
}

#[test]
#[ignore = "needs zsh, fish and man"]
fn zsh_fish_and_man_read_what_is_generated() {
    let output = outside(
        r#"
        flux generate share; zsh -n share/zsh/vendor-completions/_flux
        fish -c 'flux completions fish | source; complete -C "flux bulks"; complete -C "flux job attach --label"' | cut -f1
        for page in flux flux-job flux-bulksubmit; do MANWIDTH=200 man --warnings -M share/man $page 2>&1 >$page.txt; done
        grep -ho -e 'flux-job-attach(1)' -e '{lbrace} {rbrace}  a brace' flux-*.txt"#,
    );
    assert_eq!(
        output,
        "bulksubmit\n--label-io\n{lbrace} {rbrace}  a brace\nflux-job-attach(1)"
    );
}
