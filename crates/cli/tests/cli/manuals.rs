// SPDX-License-Identifier: MPL-2.0
//! Options and small commands that scripts written for flux-core count on.

use crate::harness::{Sandbox, assert_mentions, inside, outside};

#[test]
fn fanout_is_an_older_name_for_a_kary_tree() {
    let output = outside(
        "flux start -s4 -Stbon.fanout=2 flux overlay parentof 3
        flux start -Stbon.fanout=2 -Stbon.topo=binomial flux getattr tbon.topo; fails flux start -Stbon.fanout=x true",
    );
    assert_mentions(&output, &["1\nbinomial\n", "tbon.fanout"]);
}

#[test]
fn a_saved_view_of_the_resources_is_listed_without_an_instance() {
    let output = outside(
        r#"
        all=$(flux R encode -H 'n[0-3]' -c 0-1 -p big:2-3)
        echo "{\"all\": $all, \"down\": $(flux R decode -i 3 <<<"$all"), \"allocated\": null}" >view
        echo '{"queues": {"large": {"requires": ["big"]}}}' >config
        flux resource list --from-stdin --skip-empty -no '{state} {nodelist}' <view
        flux resource list --from-stdin --config-file=config -q large -s free -no '{queue} {nodelist}' <view
        flux resource info --from-stdin -s up <view; flux resource info --from-stdin -s allocated --skip-empty <view
        iconv -t UTF-16 view | flux resource R --from-stdin -i n1 | flux R decode --short
        fails flux resource list --from-stdin -q large <view; fails flux resource R --from-stdin <config"#,
    );
    let listed = "free n[0-2]\ndown n3\nlarge n2\n3 Nodes, 6 Cores, 0 GPUs\nrank1/core[0-1]\n";
    assert_mentions(&output, &[listed, "there is no queue large", "standard input", "all"]);
}

#[test]
fn the_scheduler_gives_the_same_view_and_answers_to_sched_simple() {
    let output = inside(
        r#"
        flux resource list >usual
        for topic in sched.resource-status no.such-topic; do
            FLUX_RESOURCE_LIST_RPC=$topic FLUX_HANDLE_TRACE=1 flux resource list 2>trace | cmp - usual
            grep -c '^> request [0-9]* sched.resource-status' trace
        done
        flux module unload sched-simple; flux module list | grep -c ^sched || true
        flux module load sched-simple; fails flux module load sched-simple; flux module reload sched-simple
        flux run echo runs; flux module debug --set=010 sched"#,
    );
    assert_mentions(&output, &["1\n1\n0\n", "loaded already", "runs\n0x8"]);
}

#[test]
fn an_inventory_put_in_the_kvs_is_taken_at_the_next_load() {
    let script = r#"
        take() { flux kvs put -r resource.R=-; flux module reload resource; flux resource list -s all -no '{ranks} {properties}'; }
        flux R encode -r 0-1 -p odd:1 | take; flux run --requires=odd flux getattr rank
        flux R encode -r 0-5 | take 2>/dev/null; flux dmesg | grep -c 'resource.R was passed over'"#;
    assert_eq!(Sandbox::new().inside("-s2", script), "0 \n1 odd\n1\n0-1 \n1");
}

#[test]
fn the_owner_can_act_as_a_guest() {
    let output = inside(
        r#"
        export FLUX_HANDLE_USERID=4242 FLUX_HANDLE_ROLEMASK=0x2
        flux ping -uc1 0 | grep -o 'userid=4242'; fails flux queue stop; FLUX_HANDLE_USERID=me fails flux jobs"#,
    );
    assert_mentions(
        &output,
        &["userid=4242\nflux-queue: ", "FLUX_HANDLE_USERID: expected a number"],
    );
}

#[test]
fn job_list_prints_a_line_of_json_for_each_job() {
    let output = inside(
        r#"
        flux run true; flux submit --cc=1-2 --urgency=hold --quiet false
        for options in '' -a -c1 '-s inactive' '-u 4242'; do flux job list $options | wc -l; done | xargs
        flux job list -s completed | grep -o '"name":"true"'; flux cancel --all 2>&1
        for words in update 'jobs --bad' 'job kill'; do flux $words 2>/dev/null || echo $?; done | xargs"#,
    );
    assert_eq!(
        output,
        "2 3 1 1 0\n\"name\":\"true\"\nflux-cancel: Canceled 2 jobs (0 errors)\n2 2 1"
    );
}

#[test]
fn job_list_escapes_what_could_steer_a_terminal() {
    let output = inside(r#"flux run --job-name="$(printf 'a\302\233b\342\200\256')" true; flux job list -a"#);
    assert_mentions(&output, &[r#""name":"a\u009bb\u202e""#]);
}

#[test]
fn multi_prog_gives_each_task_its_own_command() {
    let output = inside(
        r#"
        printf '# roles\n1,3 echo "odd one" %%t %%o # note\n\n* echo rest %%t %%o\n' >good
        flux run -N1 --tasks-per-node=4 flux multi-prog good | sort; flux multi-prog -n 3 good
        for lines in '0 a\n0-1 b' '* a\n* b' 0 '0 "a' 'x y' '1 a'; do printf "$lines" >bad; fails flux multi-prog -n0 bad; done
        fails flux multi-prog good; fails flux multi-prog -n0 /dev/zero"#,
    );
    let ran = "odd one 1 0\nodd one 3 1\nrest 0 0\nrest 2 1\n3: echo 'odd one' 3 1\n";
    let faults = [
        "line 2: task 0 has a line",
        "only one line",
        "expected a command",
        "quote",
        "line 1",
        "for task 0",
    ];
    assert_mentions(
        &output,
        &[&[ran][..], &faults, &["FLUX_TASK_RANK", "larger than 64 MiB"]].concat(),
    );
}

#[test]
fn recovery_shows_what_was_kept_and_runs_nothing() {
    let output = outside(
        r#"
        mkdir state; cat >first.sh <<'END'
        flux run true; flux submit --quiet -N2 --urgency=hold touch ran; flux dump -q all.tgz
END
        cat >look.sh <<'END'
        flux job urgency $(flux job last) default; flux jobs -ano '{name} {state}'; flux resource list -s up -no '{nnodes}'
END
        flux start -s2 -Sstatedir=state bash -e first.sh
        for source in state all.tgz; do flux start --recovery=$source bash -e look.sh; done
        test ! -e ran; fails flux start --recovery=missing true; fails flux start -s2 --recovery=state true
        flux start -s2 -Sstatedir=state flux queue drain; ls ran"#,
    );
    assert_mentions(
        &output,
        &[
            &"touch SCHED\ntrue INACTIVE\n0\n".repeat(2),
            "missing",
            "only one broker",
            "ran",
        ],
    );
}

#[test]
fn start_takes_a_run_directory_and_a_task_map() {
    let output = outside(
        r#"
        flux start -s2 --rundir=made test -S made/local-1; test ! -e made
        mkdir kept; flux start -s1 --rundir=kept test -S kept/local-0; test -d kept
        flux start -s3 --test-pmi-clique='0-1;2' -vv flux getattr broker.mapping 2>said; grep -c '1: C: cmd=init' said
        fails flux start -s2 --test-pmi-clique='0-1;2' true
        flux start -Xv --sysconfig 2>&1 | grep -o '/etc/flux/.*'"#,
    );
    assert_mentions(
        &output,
        &[
            "[[0,1,2,1],[1,1,1,1]]\n1\n",
            "maps 3 brokers, not 2",
            "/etc/flux/system/conf.d",
        ],
    );
}

#[test]
fn overlay_status_and_ping_name_their_brokers() {
    let script = r#"
        flux overlay status --no-pretty -H n3; flux overlay status -vv | grep -c ' ms)$'; fails flux overlay status -H 4
        flux ping -c2 -i1ms n2 | cut -d' ' -f1-4 | sed 's/ time.*//'; fails flux ping -c1 nothing
        fails flux ping -c1 upstream"#;
    let output = Sandbox::new().inside("-s4 --test-hosts='n[0-3]' -Stbon.topo=kary:2", script);
    let status = "<<0 n0>>: full\n<<1 n1>>: full\n<<3 n3>>: full\n2 n2: full\n4\n";
    let pings = "flux-ping n2!broker (rank 2)\n2!broker.ping pad=0 seq=0\n2!broker.ping pad=0 seq=1\n";
    assert_mentions(
        &output,
        &[
            status,
            "lacks one of 4",
            pings,
            "Function not implemented: ",
            "No route to host",
        ],
    );
}

#[test]
fn submission_reads_escaped_text_and_refuses_ranks_for_input() {
    let output = inside(
        r#"
        flux run --add-file='note=one\ntwo\n' cat {{tmpdir}}/note; flux run echo {{node.ngpus}} {{node.resources}}
        fails flux submit --input=0-1 cat; echo file >0; flux submit --quiet --watch --input=0 cat
        echo a b | flux bulksubmit --dry-run --sep=None --job-name={} -n{seq1} true"#,
    );
    let planned = "file\nbulksubmit: submit -n1 --job-name=a true\nbulksubmit: submit -n2 --job-name=b true";
    assert_mentions(&output, &["one\ntwo\n0 {\"ncores\":1,", "write ./0-1\n", planned]);
}

#[test]
fn each_job_of_a_sweep_may_have_its_own_resources_and_event() {
    let output = inside(
        r#"
        flux run --dry-run -n3 -c2 true >whole; echo '[{"type": "slot", "count": 5, "label": "a", "with": [{"type": "core", "count": 1}]}]' >list
        for file in whole list; do flux run --dry-run --resources-json=$file true | grep -o '"count":[2-9]' | sort | xargs; done
        echo '[{"type": "slot"}]' >bad; fails flux run --resources-json=bad true; fails flux run --resources-json=list -c2 true
        flux bulksubmit -v --wait-event={} --log-stderr={}.log --quiet true ::: start exec.shell.init clean
        tail -qn1 start.log exec.shell.init.log clean.log | cut -d' ' -f2"#,
    );
    let parts = [
        "count:2 count:3\ncount:5\n",
        "--resources-json: missing field",
        "cannot be used with",
    ];
    assert_mentions(&output, &[&parts[..], &["\nstart\nshell.init\nclean"]].concat());
}

#[test]
fn status_reports_the_most_severe_exception_though_the_job_went_on() {
    let output = inside(
        r#"
        id=$(flux submit --urgency=hold sh -c 'echo $FLUX_KVS_NAMESPACE')
        for raised in '-s3 -t mild' '-s1 -t grave' '-s1 -t later'; do flux job raise $raised $id; done
        flux job urgency $id default; flux job status -e9 --json $id
        test "$(flux job attach $id 2>/dev/null)" = "$(flux job namespace $id)"; flux config builtin rundir"#,
    );
    assert_mentions(
        &output,
        &[
            r#"type":"grave""#,
            r#"severity":1"#,
            r#"occurred":true"#,
            "}\n/run/flux",
        ],
    );
}

#[test]
fn traces_show_the_messages_of_modules_and_links() {
    let script = r#"
        flux module trace -f -T 'kvs.p*' kvs >module & first=$!
        flux overlay trace -H -r1 -t response '*.ping' >link & second=$!
        eventually 'flux ping -c1 -p3 kvs; flux ping -c1 1!nothing; grep "tx <" module && grep ping link'
        fails flux module trace -T '['; kill $first $second; cut -d' ' -f2- module; cat link"#;
    let output = Sandbox::new().inside("-s2", script);
    let module = [
        "kvs rx > kvs.ping [",
        r#""pad": "ppp""#,
        "kvs tx < kvs.ping [",
        "] success",
    ];
    assert_mentions(
        &output,
        &[
            &["the topic"][..],
            &module,
            &["] rx 1 < nothing.ping [", "not implemented"],
        ]
        .concat(),
    );
    assert!(!output.contains("tx 1 >"), "{output}");
}

#[test]
fn an_optional_value_may_touch_its_short_option() {
    let output = inside(
        r#"
        flux logger -s err oops 2>/dev/null
        for option in -Lalways -L=always -LH -Lnever; do flux dmesg $option | grep -c $'\e.*oops' || true; done
        flux start -X -v1 -s1 echo -v1 2>&1 | grep -o 'echo -v1'; fails flux dmesg -Lsometimes"#,
    );
    assert_mentions(&output, &["1\n1\n1\n0\necho -v1\n", "unexpected argument"]);
}

#[test]
fn times_are_local_and_may_be_the_epoch() {
    let output = inside(
        r#"
        flux logger hello; for zone in UTC0 EAST-5:30; do TZ=$zone flux dmesg | grep hello | cut -d' ' -f1 | cut -c27-; done
        flux run true; flux jobs --since=0 -no {name}; fails flux jobs --since=5"#,
    );
    assert_mentions(&output, &["Z\n+05:30\ntrue\n", "is not a time"]);
}

#[test]
fn options_that_stand_alone_in_flux_core_do_so_here() {
    let output = inside(
        r#"
        flux run --cores=1 --tasks-per-node=3 echo task | wc -l; fails flux run --tasks-per-node=3 true
        flux job purge --force; flux config builtin --installed confdir; fails flux uri '.?local&remote'
        flux alloc -n1 --dry-run -- -odd | grep -o '"broker","--","-odd"'; flux submit --quiet --progress true 2>&1"#,
    );
    let parts = [
        "3\n",
        "needs -N or --cores",
        "purged 0 inactive jobs",
        "/etc/flux",
        "only one of",
        "-odd",
        "no terminal",
    ];
    assert_mentions(&output, &parts);
}

#[test]
fn minus_takes_a_host_once_for_each_mention() {
    let output = outside("flux hostlist -m 'n[1,2,1,1,1]' n1 'n[1,9]'; flux hostlist -x n1 'n[1,2,1]'");
    assert_eq!(output, "n[2,1,1]\nn2");
}

#[test]
fn a_drain_without_a_reason_can_be_given_one() {
    let output = inside(
        "flux resource drain 0; fails flux resource drain 0; flux resource drain 0 first; fails flux resource drain 0 second
        flux resource drain -no '{reason}'",
    );
    assert_mentions(&output, &["already drained", "already drained", "\nfirst"]);
}

#[test]
fn exec_with_imp_is_refused_without_an_imp() {
    assert_mentions(&inside("fails flux exec --with-imp prolog"), &["no exec.imp"]);
}

#[test]
#[ignore = "needs script, of util-linux"]
fn the_bar_counts_jobs_by_state() {
    let output = inside(
        r#"
        export TERM=xterm; flux submit --quiet --urgency=hold true; flux submit --quiet --wait-event=start sleep 600
        flux run true; flux run false 2>/dev/null || true
        script -fqc 'stty cols 100; flux watch --all --progress' screen >/dev/null & watcher=$!
        eventually 'grep -a "PD:1 R:1 CD:1 F:1" screen'; flux cancel --all 2>/dev/null; wait $watcher || true
        grep -ao 'PD:0 R:0 CD:1 F:3.*100%' screen | wc -l"#,
    );
    assert_ne!(output, "0");
}
