// SPDX-License-Identifier: MPL-2.0
//! `flux exec`, `sproc`, `uri`, `proxy` and `relay`.

use ferroflux_format::Rank;
use ferroflux_wire::Errno;
use ferroflux_wire::proto::rexec::{Io, RexecCommand, RexecProgress, RexecStart, Write};

use crate::harness::{Instance, Sandbox, assert_mentions, inside, outside};

/// Defines `./ssh`, which logs its arguments and runs the command here, through a shell as sshd would.
const SSH: &str = r#"
cat >ssh <<'END'
#!/bin/sh
echo "$*" >>"$SANDBOX/ssh.log"
test "$1" = -p && shift 2
shift
exec sh -c "$*"
END
chmod +x ssh
export FLUX_SSH=$PWD/ssh
"#;

fn tree(script: &str) -> String {
    Sandbox::new().inside("-s3 -Stbon.topo=kary:1", script)
}

#[test]
fn exec_runs_on_the_chosen_ranks_with_the_callers_surroundings() {
    let out = tree(
        r#"flux exec flux getattr rank | sort | xargs
        mkdir sub; cd sub
        X='a b' flux exec -l -x 1 sh -c 'printf "$X ${PWD##*/}"' | sort
        flux exec -r 2 -d .. ls -d sub
        flux exec -r 1 flux exec -r 0 flux getattr rank"#,
    );
    assert_eq!(out, "0 1 2\n0: a b sub\n2: a b sub\nsub\n0");
}

#[test]
fn exec_carries_any_bytes_both_ways() {
    let out = tree(
        r#"head -c 6000000 /dev/urandom >data
        flux exec -r 2 cat <data | cmp - data
        flux exec cmp - data <data
        yes | flux exec head -1 | xargs
        echo unread | flux exec -n cat
        flux exec -r 1 sh -c 'echo out; echo err >&2' 2>&1 >/dev/null"#,
    );
    assert_eq!(out, "y y y\nerr");
}

#[test]
fn exec_exits_as_the_worst_command_did() {
    let out = tree(
        r#"try() { flux exec "$@" 2>&1 || echo $?; }
        try sh -c 'exit $(($(flux getattr rank) / 2 * 3))'
        try -q -r 1 sh -c 'kill $$'
        try -r 1 no-such-program
        try -r 1 /
        try -r 1 -d /no/such/place true
        try -r 2-4 true
        try -x 0-2 true"#,
    );
    let parts = [
        "rank 2: sh exited with exit code 3\n3\n143\n",
        "no-such-program",
        "\n127\n",
        "\n126\n",
    ];
    assert_mentions(&out, &parts);
    assert_mentions(
        &out,
        &["\"/no/such/place\"", "\n1\n", "there is no 3-4", "no rank is left"],
    );
}

#[test]
fn signals_reach_the_commands_and_a_dead_client_ends_them() {
    let out = tree(
        r#"flux exec -q -r 2 sh -c 'trap "echo caught; exit 5" TERM; touch ready; while :; do sleep 0.05; done' &
        eventually 'test -e ready'; kill $!; wait $! || echo $?
        flux exec -r 2 sh -c 'sleep 600 & echo $! >pid; wait' &
        eventually 'test -s pid'; kill -9 $!
        eventually '! grep -q "^State:.[RS]" /proc/$(cat pid)/status'
        flux sproc ps -n -r 2"#,
    );
    assert_eq!(out, "caught\n5");
}

#[test]
fn a_slow_reader_holds_the_command_back() {
    let out = inside(
        r#"mkfifo pipe; exec 3<>pipe
        flux exec sh -c 'echo $$ >pid; exec yes' >pipe &
        written() { sed -n 's/^wchar: //p' /proc/$(cat pid)/io; }
        eventually 'test "$(written)" -gt 200000'
        until before=$(written); flux getattr rank >/dev/null; sleep 0.1; test $(written) = $before; do :; done
        test $before -lt 10000000 && echo bounded
        head -c 20000000 <&3 | wc -c
        kill -9 $!"#,
    );
    assert_eq!(out, "bounded\n20000000");
}

#[test]
fn background_processes_are_listed_signalled_and_collected() {
    let out = inside(
        r#"flux exec --bg --waitable --label=nap sleep 600 | sed 's/[0-9]*$/PID/'
        fails flux exec --bg --label=nap true
        flux sproc ps -no '{state} {label} {cmd}'
        flux sproc kill --wait 15 nap || echo $?
        fails flux sproc wait nap
        pid=$(flux exec --bg --waitable sh -c 'cat; echo kept; exit 4' | cut -d' ' -f2)
        flux sproc wait --output $pid || echo $?
        flux exec --bg --label=chat sh -c 'until test -e stop; do echo hello; sleep 0.02; done; exit 6' >/dev/null
        fails flux sproc wait chat
        flux exec -q --attach chat >heard &
        eventually 'grep hello heard'; touch stop; wait $! || echo $?"#,
    );
    assert_mentions(
        &out,
        &[
            "0: PID\n",
            "has the label \"nap\"",
            "\nR nap sleep\n143\n",
            "no process has the label",
        ],
    );
    assert_mentions(&out, &["\nkept\n4\n", "not started as waitable\n6"]);
}

#[test]
fn background_processes_end_with_their_instance() {
    let out = outside(
        r#"pid=$(flux start flux exec --bg sleep 600 | cut -d' ' -f2)
        test -n "$pid" && ! test -e /proc/$pid && echo gone"#,
    );
    assert_eq!(out, "gone");
}

#[test]
fn the_death_of_the_helper_fails_its_commands_and_no_later_ones() {
    let out = inside(r#"fails flux exec sh -c 'flux getattr rank; kill -9 $PPID; sleep 600'; flux exec echo again"#);
    assert_mentions(&out, &["rexec-host", "ended with code 137", "again"]);
}

fn shell_request(script: &str, flags: u32, adjust: impl FnOnce(&mut RexecCommand)) -> RexecStart {
    let mut cmd = RexecCommand {
        cmdline: ["bash", "-c", script].map(String::from).into(),
        ..RexecCommand::default()
    };
    adjust(&mut cmd);
    RexecStart {
        cmd,
        flags,
        local_flags: 0,
        signature: None,
    }
}

#[test]
fn a_channel_goes_both_ways_and_output_comes_by_the_line() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    let script = "cat <&$SIDE >&$SIDE; echo unwanted";
    let request = shell_request(script, RexecStart::CHANNELS, |command| {
        command.channels = vec!["SIDE".into()]
    });
    let exec = flux.send_streaming(&request).unwrap();
    for bytes in [&b"one\ntwo\nthr"[..], b"ee", b""] {
        flux.send(&Write {
            matchtag: exec.tag(),
            io: Io::new("SIDE", Rank(0), bytes),
        })
        .unwrap();
    }
    let mut pieces = Vec::new();
    while let Some(progress) = flux.next(&exec).unwrap() {
        if let RexecProgress::Output { mut io, .. } = progress {
            pieces.push(String::from_utf8(io.take_bytes().unwrap()).unwrap());
        }
    }
    assert_eq!(pieces, ["one\n", "two\n", "three", ""]);
}

#[test]
fn input_beyond_the_credit_fails_the_process() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    let request = shell_request("sleep 600", 0, |command| {
        command.opts = [("stdin_BUFSIZE".into(), "4K".into())].into()
    });
    let exec = flux.send_streaming(&request).unwrap();
    flux.send(&Write {
        matchtag: exec.tag(),
        io: Io::new("stdin", Rank(0), &[b'x'; 4097]),
    })
    .unwrap();
    let error = std::iter::repeat_with(|| flux.wait(&exec))
        .find_map(Result::err)
        .unwrap();
    assert_eq!(error.errno, Errno::ENOSPC);
}

#[test]
fn exec_takes_its_ranks_from_a_job() {
    let out = tree(
        r#"id=$(flux submit -N2 --requires=rank:1-2 sleep 600); event $id start
        eventually 'test $(field $id state) = RUN'
        flux exec -j $id flux getattr rank | sort | xargs
        flux exec -j $id -x 0 flux getattr rank
        flux cancel $id; flux job status $id >/dev/null 2>&1 || true
        eventually "fails flux exec -j $id true | grep 'is not running'""#,
    );
    assert_eq!(out, "1 2\n2");
}

#[test]
fn uri_follows_job_ids_down_and_up() {
    let out = inside(
        r#"outer=$(flux batch -N1 --output=/dev/null --wrap sleep 600)
        uri=$(flux uri --wait $outer)
        inner=$(flux proxy $outer flux alloc --bg -N1)
        flux proxy $outer/$inner flux getattr instance-level
        export FLUX_URI=$(flux uri $outer/$inner) top=$FLUX_URI
        test "$(flux uri ..) $(flux uri /) $(flux uri /$outer)" = "$uri $top $uri"
        plain=$(flux submit sleep 600); event $plain start
        fails flux uri $plain
        fails flux uri $(flux submit --urgency=hold true)
        flux cancel $plain
        fails flux uri --wait $plain"#,
    );
    assert_mentions(
        &out,
        &[
            "2\n",
            "it is not an instance",
            "is not running yet",
            "is not running any more",
        ],
    );
}

#[test]
fn uri_resolves_addresses_processes_and_paths() {
    let out = inside(
        r#"for target in . / .. pid:$$ pid:$(flux getattr broker.pid) "$(flux uri --remote .)?local"; do
            test "$(flux uri "$target")" = "$FLUX_URI" || echo "wrong for $target"
        done
        test "$(flux uri --remote .)" = "ssh://$(uname -n)${FLUX_URI#local://}"
        fails flux uri pid:999999999
        fails flux uri lsf:1"#,
    );
    assert_mentions(
        &out,
        &["flux-uri: process 999999999: No such process", "unknown scheme \"lsf\""],
    );
    assert!(!out.contains("wrong"), "{out}");
}

#[test]
fn an_ssh_address_runs_a_relay_on_the_other_host() {
    let out = inside(&format!(
        r#"{SSH}
        ln -s ${{FLUX_URI#local://}} 'a b;c'
        head -c 1000000 /dev/urandom >data
        FLUX_URI="ssh://me@far:2222$PWD/a b;c" flux exec cat <data | cmp - data
        cut -d' ' -f1-3,5 ssh.log
        FLUX_URI=ssh://far/no/socket fails flux getattr rank"#
    ));
    assert_mentions(
        &out,
        &[
            "-p 2222 me@far relay\n",
            "ssh://far/no/socket: No such file or directory",
        ],
    );
}

#[test]
fn a_proxy_shares_one_connection() {
    let out = inside(&format!(
        r#"{SSH}
        flux proxy ssh://far${{FLUX_URI#local://}} bash -ec '
            echo $FLUX_PROXY_REMOTE $FLUX_URI >seen
            seq 4 | xargs -P4 -I{{}} flux exec -n echo {{}} | sort | xargs
            flux exec sh -c "touch ready; exec sleep 600" & eventually "test -e ready"; kill -9 $!
            eventually "test -z \"\$(flux sproc ps -n)\""
            exit 3' || echo $?
        wc -l <ssh.log
        read remote uri <seen; echo $remote; test ! -e ${{uri#local://}}
        flux proxy . 'flux getattr size | tr 1 x'
        flux proxy . no-such-program -x 2>/dev/null || echo $?"#
    ));
    assert_eq!(out, "1 2 3 4\n3\n1\nfar\nx\n127");
}

#[test]
fn a_proxy_hangs_up_or_reconnects_when_its_instance_goes() {
    let out = outside(
        r#"up() { rm -f stop; flux start -Slocal-uri=local://$PWD/socket bash -c 'eventually "test -e stop"' & }
        up; eventually 'FLUX_URI=local://$PWD/socket flux getattr rank'
        flux proxy local://$PWD/socket sh -c 'touch stop; exec sleep 600' 2>&1 || echo $?
        wait; up; eventually 'FLUX_URI=local://$PWD/socket flux getattr rank'
        first=$!
        flux proxy --reconnect local://$PWD/socket bash -ec '
            touch stop; eventually "test -e again"; flux getattr size; touch stop' 2>/dev/null &
        wait $first; up; touch again; wait"#,
    );
    assert_eq!(out, "flux-proxy: the connection to the instance was lost\n129\n1");
}
