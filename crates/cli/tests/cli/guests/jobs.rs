// SPDX-License-Identifier: MPL-2.0
//! Two guests on an instance of two brokers that a third account owns.

use super::imp::FUNCTIONS;
use super::on_site;
use crate::harness::assert_mentions;
use crate::security::RAW_CLIENT;

#[test]
#[ignore = "needs root and MUNGE"]
fn jobs_run_as_their_users() {
    let output = on_site(
        r#"
        start -s2
        as alice flux run -N2 sh -c 'echo $(id -un) $(id -Gn) $(grep "^[UG]id" /proc/self/status)'
        as bob flux run id -Gn
        as owner flux run id -un
        echo typed | as bob flux run cat
        as bob flux run head -c 100M /dev/zero | wc -c
        as alice flux run -N2 flux pmi barrier >/dev/null
        as alice flux run -N2 --output=out echo shared; stat -c %U home/alice/out; cat home/alice/out
        as bob flux run sh -c 'exit 7' 2>/dev/null || echo $?
        leftovers
        grep -o '{.*' syslog | jq -r 'select(.outcome == "granted" and .caller == "64101" and .uuid) | .user' | uniq | xargs"#,
    );
    let alice = "alice alice physics Uid: 64102 64102 64102 64102 Gid: 64102 64102 64102 64102";
    let rest = "bob\nowner\ntyped\n104857600\nalice\nshared\nshared\n7\n64102 64103 64102 64103";
    assert_eq!(output, format!("{alice}\n{alice}\n{rest}"));
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_batch_job_has_a_guest_of_its_own() {
    let output = on_site(
        r#"
        start -s2
        batch() { as $1 flux batch -n1 --conf=$site/instance.toml --wrap 'echo $FLUX_URI >inner; sleep infinity'; }
        outer=$(batch alice); eventually '[[ -s home/alice/inner ]]'
        export inner=$(<home/alice/inner)
        FLUX_URI=$inner as bob flux run sh -c 'id -un; grep -o "flux-imp\.[0-9]*\.[0-9]*" /proc/self/cgroup | head -2'
        FLUX_URI=$inner as bob flux submit sh -c 'echo $$ >pid; exec sleep infinity' >/dev/null
        eventually '[[ -s home/bob/pid ]]'
        as alice flux job kill -s KILL $outer; as alice flux cancel $outer 2>/dev/null || true
        as alice flux job wait-event -q $outer clean
        fails kill -0 $(<home/bob/pid) >/dev/null; leftovers; echo nothing left

        batch bob >/dev/null; eventually '[[ -s home/bob/inner ]]'
        FLUX_URI=$(<home/bob/inner) fails as alice flux run true"#,
    );
    assert!(
        output.starts_with("bob\nflux-imp.64101.64102\nflux-imp.64102.64103\nnothing left\n"),
        "{output}"
    );
    assert_mentions(&output, &[r#""bob" is not in exec.allowed-users or exec.nested-users"#]);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn only_what_the_guest_signed_is_run() {
    let output = on_site(
        r#"
        start -s2
        id=$(as alice flux submit -N2 sleep infinity)
        as alice flux job exec $id id -un
        fails as bob flux job exec $id true
        fails as owner flux job exec $id true

        as alice flux cancel $id

        # The owner changes the stored jobspec of a waiting job, and configures a job shell.
        id=$(as alice flux submit --urgency=0 echo signed)
        key=$(flux job id --to=kvs $id).jobspec
        as owner flux kvs get $key | sed s/signed/forged/ >forged; as owner flux kvs put --raw $key=- <forged
        { cat instance.toml; echo 'exec.job-shell = "/bin/false"'; } | as owner flux config load
        as alice flux job urgency $id default 2>/dev/null; as alice flux job attach $id"#,
    );
    assert_mentions(
        &output,
        &[
            "alice\nalice\n",
            "flux-job",
            "only a job's user may add tasks",
            "\nsigned",
        ],
    );
}

/// These requests pass the broker, and no IMP sees them.
#[test]
#[ignore = "needs root and MUNGE"]
fn the_shell_takes_added_tasks_only_from_its_user_and_only_once() {
    let output = on_site(&format!(
        r#"{FUNCTIONS}
        cat >add.py <<'END'
{RAW_CLIENT}
import sys
print(call("job-exec.run", {{"id": int(sys.argv[1]), "J": sys.argv[2]}}, flags=0x40))
END
        start
        id=$(as alice flux submit sleep infinity | flux job id); as alice flux job wait-event -q -p exec $id shell.start
        payload=$(as alice flux run --dry-run id -un | base64 -w0)
        good=$(signed alice job s$id)
        for J in $good $good $(sign owner 64102 $(terms) job s$id) $(signed alice) $(signed alice job s5); do
            as owner python3 $site/add.py $id $J
        done"#
    ));
    let causes = [
        "has been used before",
        "user 64101 signed it",
        "a job of its own",
        "only to add tasks to the job",
    ];
    assert_mentions(&output, &[&["alice"], &causes[..]].concat());
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_refusal_fails_the_job_with_its_cause_and_drains_no_node() {
    let output = on_site(
        r#"
        start -s2
        id=$(FLUX_SIGN_TTL=4s as alice flux submit --urgency=0 -N2 touch ran)
        over=$((EPOCHSECONDS + 5)); eventually '((EPOCHSECONDS >= over))'
        as alice flux job urgency $id default 2>/dev/null; fails as alice flux job attach $id
        FLUX_SIGN_SHELL=/bin/sh fails as alice flux run touch ran
        FLUX_SIGN_HOSTS=elsewhere fails as alice flux run touch ran
        printf '#!/bin/sh\nexit 78' >bin/probe; FLUX_SIGN_SHELL=$site/bin/probe fails as alice flux run touch ran
        [[ ! -e home/alice/ran && -z $(as owner flux resource drain -n) ]]
        as alice flux run -N2 true
        fails flux start --config-path=instance.toml true"#,
    );
    assert_mentions(
        &output,
        &[
            "J has expired: its signature was good for 4s",
            r#""/bin/sh" is not in exec.allowed-shells"#,
            "elsewhere",
            "exit code 1",
            "must not run as root",
        ],
    );
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_node_that_can_run_no_guests_job_is_drained_and_fails_none() {
    let output = on_site(
        r#"
        start -s2; flux() { as owner flux "$@"; }; flux resource drain 0 spare
        spoiled() {
            flux queue stop --quiet; ids=($(as alice flux submit -N1 --cc=1-3 true)); $1
            flux queue start --quiet; flux job wait-event -q ${ids[0]} requeue
            eventually 'flux resource drain -i1 -n | grep .'; flux resource drain -i1 -no {reason}
            $2; flux resource undrain 1; flux queue drain; flux jobs -no {result} ${ids[@]} | sort | xargs
        }
        spoiled 'mv munge/socket munge/gone' 'mv munge/gone munge/socket'
        spoiled 'chmod o+w /etc/flux/imp/conf.d' 'chmod o-w /etc/flux/imp/conf.d'
        spoiled 'chmod u-s bin/flux-imp' 'chmod u+s bin/flux-imp'
        spoiled 'mv bin/flux-imp bin/gone' 'mv bin/gone bin/flux-imp'"#,
    );
    let causes = [
        "MUNGE",
        "can be written by others",
        "not installed setuid root",
        "can't run the IMP",
    ];
    let each = causes.map(|cause| {
        [
            "can't run the jobs of guests: ",
            cause,
            "\nCOMPLETED COMPLETED COMPLETED",
        ]
    });
    assert_mentions(&output, &each.concat());
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guest_who_stops_or_kills_their_shell_harms_only_that_job() {
    let output = on_site(
        r#"
        start --conf=exec.kill-timeout=0.1s --conf=exec.max-kill-count=30
        killed as bob flux run sh -c 'setsid sleep infinity & echo $! >pid
            mkdir -p $FLUX_JOB_TMPDIR/cache/entry; chmod 500 $FLUX_JOB_TMPDIR/cache; kill -KILL $PPID; wait'
        fails kill -0 $(<home/bob/pid) >/dev/null
        id=$(as bob flux submit sh -c 'kill -STOP $PPID; echo >stopped; sleep infinity')
        eventually '[[ -s home/bob/stopped ]]'
        as bob flux cancel $id; as bob flux job wait-event -q $id clean
        [[ -z $(leftovers) && -z $(as owner flux resource drain -n) ]]
        as alice flux run echo fine"#,
    );
    assert_mentions(&output, &["the guest's shell", "137", "fine"]);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn an_imp_that_is_killed_leaves_nothing_of_its_job() {
    let output = on_site(
        r#"
        start
        id=$(as bob flux submit sh -c 'cut -d" " -f4 /proc/$PPID/stat >keeper; echo $$ >pid; exec sleep infinity')
        eventually '[[ -s home/bob/pid ]]'
        kill -KILL $(<home/bob/keeper); fails as bob flux job attach $id
        as bob flux job wait-event -q $id clean
        [[ -z $(leftovers) ]] && ! grep -s '^State:.[^Z]' /proc/$(<home/bob/pid)/status"#,
    );
    assert_mentions(&output, &["the privileged process was killed"]);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn the_prolog_and_epilog_run_as_root() {
    let output = on_site(
        r#"
        for hook in prolog epilog; do
            printf '#!/bin/sh\necho %s $(id -un) $FLUX_JOB_USERID $FLUX_JOB_RANKS ${SECRET-clean} >>%s\n' \
                $hook $site/hooks >bin/$hook
            chmod +x bin/$hook
            echo "run.$hook = {path = '$site/bin/$hook', allowed-users = ['owner'], allowed-environment = ['FLUX_JOB_*']}" \
                >/etc/flux/imp/conf.d/$hook.toml
            echo "job-manager.$hook.per-rank = true" >>instance.toml
        done
        SECRET=1 start
        as bob flux submit --wait-event=clean true >/dev/null; cat hooks"#,
    );
    assert_eq!(output, "prolog root 64103 0 clean\nepilog root 64103 0 clean");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn the_files_of_a_system_install_run_a_guests_job() {
    let script = r#"
        cp -r shipped/flux /etc && chmod -R go-w /etc/flux && cp shipped/systemd/flux.service .
        sed -i "s|/usr/bin/flux|$site/bin/flux|; s|/usr/libexec/flux|$site/bin|; s|\"flux\"|\"owner\"|" \
            flux.service /etc/flux/*/conf.d/*.toml
        sed -i '/^#\[job-manager/,$s/^#//' /etc/flux/system/conf.d/system.toml
        echo "sign.munge.socket-path = '$site/munge/socket'" >/etc/flux/security/conf.d/socket.toml
        install -D <(printf '#!/bin/sh\nid -un >%s' $site/prolog) /etc/flux/system/prolog.d/check
        mount -t tmpfs -o mode=755 scratch /var/lib; install -d -o owner /run/flux /var/lib/flux
        as owner $(sed -n 's/^ExecStart=//p' flux.service) &
        eventually 'flux uptime'
        as bob flux run id -un; cat prolog
        flux shutdown 2>/dev/null; wait $! || grep -x SuccessExitStatus=$? flux.service >/dev/null"#;
    assert_eq!(on_site(script), "bob\nroot");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guests_job_outlives_its_broker() {
    let output = on_site(
        r#"
        start -Sstatedir=state
        id=$(as alice flux submit sh -c 'echo before; touch began; until [ -e go ]; do sleep 0.02; done; id -un; exit 3')
        eventually '[[ -e home/alice/began ]]'
        kill -KILL $(as owner flux getattr broker.pid); wait $! || true
        touch home/alice/go; rm home/owner/uri; start -Sstatedir=state
        as alice flux job attach $id 2>/dev/null || echo $?
        leftovers"#,
    );
    assert_eq!(output, "before\nalice\n3");
}

#[test]
#[ignore = "needs root, MUNGE and Open MPI 5"]
fn a_guest_has_a_pmix_server_of_its_own() {
    let output = on_site(&format!(
        r#"cat >sum.c <<'END'
{}END
        {}export OMPI_MCA_btl=self,sm
        start
        id=$(as alice flux submit -N1 --tasks-per-node=2 $site/sum hold)
        eventually 'ls home/alice/up'
        server=$(pgrep -f 'flux pmix-server')
        ps -o user= -p $server
        diff /proc/$server/cgroup /proc/$(pgrep -nx sum)/cgroup
        touch home/alice/go; as alice flux job attach $id
        as alice flux run -N1 --tasks-per-node=2 $site/sum abort 2>errors || echo $?
        grep -c 'MPI_ABORT was invoked' errors
        pgrep -f 'flux pmix-server' || leftovers"#,
        include_str!("../cluster/sum.c"),
        crate::cluster::pmix::build_with_open_mpi_5()
    ));
    assert_eq!(output, "alice\n2 ranks, 2 on a node, sum to 1\n7\n1");
}
