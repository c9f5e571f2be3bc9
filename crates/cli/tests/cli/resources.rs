// SPDX-License-Identifier: MPL-2.0
//! The resource service of a real instance, through `flux resource`.

use serde_json::json;

use crate::harness::{Sandbox, assert_mentions, configured, inside, outside};

const FOUR: &str = "-s4 --test-hosts='n[0-3]'";

const SITE: &str = r#"
[resource]
noverify = true
exclude = "n0"
config = [
    { hosts = "n[0-3]", cores = "0-7" },
    { hosts = "n[1-2]", properties = ["batch"] },
    { hosts = "n3", gpus = "0-1", properties = ["debug", "ssd"] },
]
[queues]
batch.requires = ["batch"]
debug.requires = ["debug"]
"#;

#[test]
fn discovery_stays_within_the_given_cpus() {
    let script = "
        cpu=$(taskset -cp $$ | grep -o '[0-9]*$')
        taskset -c $cpu flux start -s3 flux resource list -s free -no '{rlist}'";
    assert!(outside(script).starts_with("rank[0-2]/core0"));
    assert_mentions(
        &inside("flux resource graph"),
        &["cluster0", "socket", "core", "memory"],
    );
}

#[test]
fn the_list_has_a_line_for_each_state_and_queue() {
    let expected = "     STATE QUEUE PROPERTIES NNODES NCORES NGPUS NODELIST
      free batch                 1      8     0 n1
      free debug ssd             1      8     2 n3
 allocated batch                 0      0     0 
 allocated debug                 0      0     0 
      down batch                 1      8     0 n2
3
2 Nodes, 16 Cores, 0 GPUs
rank3/core[0-7],gpu[0-1]
,n[1-2] debug,n3
flux-resource: there is no queue x: the queues are batch, debug";
    let script = r#"
        flux resource drain n2; flux resource list; flux resource list -no '{nnodes}'
        flux resource info -q batch
        flux resource R -s up -i 2-9 | flux R decode -s
        mkdir -p .config/flux; echo 'list.hidden-queues = ["batch"]' >.config/flux/flux-resource.toml
        flux resource list -s all -no '{queue},{nodelist}' | xargs
        fails flux resource list -q x"#;
    assert_eq!(configured(FOUR, SITE, script), expected);
}

#[test]
fn status_tells_offline_excluded_and_drained_nodes_apart() {
    let script = "
        flux resource drain 1-2 bad fan
        flux resource status -no '{state} {nodelist} {reason}'
        flux resource status -s offline --skip-empty -no '{ranks}'";
    let expected = "avail* n3 \nexclude n0 \ndrained n1 bad fan\ndrained* n2 bad fan\n2-3";
    assert_eq!(configured("-s2 --test-hosts='n[0-1]'", SITE, script), expected);
}

#[test]
fn a_refused_drain_changes_nothing() {
    let script = "
        flux resource drain 1 first
        fails flux resource drain 1-2 second
        fails flux resource drain 'n[2,9]'
        fails flux resource drain 2-7
        fails flux resource drain n0
        fails flux resource undrain 1-3
        flux resource drain -no '{ranks}={reason}'
        flux resource drain -u 1-2 second; flux resource undrain -f 2-3; flux resource drain -no '{ranks}={reason}'";
    let parts = [
        "n1 (rank 1): already drained",
        "there is no host n9",
        "there is no rank 4-7",
        "excluded",
        "n[2-3] (rank 2-3): not drained",
        "\n1=first\n1=first",
    ];
    assert_mentions(&configured(FOUR, SITE, script), &parts);
}

#[test]
fn drains_and_properties_outlast_a_restart_and_a_reload() {
    let script = r#"
        mkdir state; start() { flux start -s2 -Sstatedir=$PWD/state bash -ec "$1"; }
        show='flux resource drain -no "{ranks} {reason}"; flux resource list -s up -no "{ranks} {properties}"'
        start 'flux resource drain 0-1 broken; flux resource undrain 0; flux resource property add fast 0'
        start "$show; flux resource property remove fast 0; flux module reload resource; $show""#;
    assert_eq!(outside(script), "1 broken\n0 fast\n1 broken\n0 ");
}

#[test]
fn a_node_with_less_than_was_configured_is_drained() {
    let config = r#"resource.config = [
        { hosts = "n[0-2]", cores = "0" }, { hosts = "n1", cores = "9000" }, { hosts = "n2", memory = "1E" }]"#;
    let output = configured(
        "-s3 --test-hosts='n[0-2]'",
        config,
        "flux resource drain -no 'sort:ranks {ranks} {reason}'",
    );
    assert_mentions(
        &output,
        &["1 missing resources: core9000\n2 missing memory: ", " of 1E"],
    );
    assert!(output.starts_with('1'), "{output}");
}

#[test]
fn the_eventlog_is_printed_filtered_and_waited_for() {
    let script = "
        flux resource eventlog --wait=drain -m reason=late >waited &
        flux resource drain 1 early; flux resource drain 2 late; wait $!
        grep -c drain waited
        flux resource eventlog -i fake2 | cut -d' ' -f2- | grep -v restart
        fails flux resource eventlog --wait=undrain -t 10ms";
    let expected = "2\nresource-define method=\"kvs\"\ndrain idset=\"2\" nodelist=\"fake2\" overwrite=0 reason=\"late\"\n\
                    flux-resource: timed out waiting for the event undrain";
    assert_eq!(configured("", "fake-resources.nnodes = 3", script), expected);
}

#[test]
fn a_rack_is_drained_by_its_name_or_path() {
    let (mut vertices, mut edges) = (vec![json!({"id": "top", "metadata": {"type": "cluster"}})], Vec::new());
    let mut add = |key: String, container: String, metadata| {
        edges.push(json!({"source": container, "target": key}));
        vertices.push(json!({"id": key, "metadata": metadata}));
    };
    for id in 0..4 {
        if id < 2 {
            add(format!("r{id}"), "top".into(), json!({"type": "rack", "id": id}));
        }
        add(
            format!("n{id}"),
            format!("r{}", id / 2),
            json!({"type": "node", "basename": "fake", "id": id}),
        );
    }
    let sandbox = Sandbox::new();
    sandbox.write(
        "graph.json",
        json!({"graph": {"nodes": vertices, "edges": edges}}).to_string(),
    );
    let options =
        "--conf=fake-resources.nnodes=4 --conf=fake-resources.cores-per-node=2 --conf=resource.scheduling=graph.json";
    let script = "flux resource drain rack1 leak; flux resource property add cool /cluster/rack0; flux resource graph
        flux resource R | flux R decode -p cool -n";
    let expected = "cluster
├─ rack0
│  └─ fake[0-1]
│     └─ core[0-1]
└─ rack1
   └─ fake[2-3]  (drained: leak)
      └─ core[0-1]
fake[0-1]";
    assert_eq!(sandbox.inside(options, script), expected);
}

#[test]
fn an_r_file_is_ranked_as_the_brokers_are() {
    let sandbox = Sandbox::new();
    sandbox.outside("flux R encode -H b,a -c 0-1 -p first:0 >R.json");
    let options = "-s2 --test-hosts=a,b --conf=resource.path=R.json --conf=resource.noverify=true";
    assert_eq!(
        sandbox.inside(options, "flux resource R | flux R decode -p first -nr"),
        "b\n1"
    );
}

#[test]
fn a_bad_configuration_stops_the_start_with_its_cause() {
    let script = r#"
        try() { fails flux start "${@/#/--conf=}" true; }
        echo '{"version": 1}' >R.json
        try resource.nonsense=1
        try resource.exclude=ghost
        try resource.verify.core=maybe
        try resource.path=R.json
        try fake-resources.nnodes=0
        try fake-resources.nnodes=4000000000
        try fake-resources.nnodes=1 fake-resources.amend-r=x.py
        try fake-resources.nnodes=1 resource.path=R.json"#;
    let causes = [
        "unknown field `nonsense`",
        "resource.exclude: there is no host ghost",
        "resource.verify: core: unknown variant `maybe`",
        "resource.path: R.json: missing field `execution`",
        "fake-resources.nnodes",
        "at most 1048576 ranks",
        "amend-r is not supported",
        "can't be used with",
    ];
    assert_mentions(&outside(script), &causes);
}

#[test]
fn the_graph_shows_what_jobs_hold() {
    let config = r#"resource = { noverify = true, config = [{ hosts = "n0", cores = "0-3", memory = "8G" }] }"#;
    let script = "
        event $(flux submit -n2 --mem=1G -S exec.test.run_duration=1h true) start
        flux resource graph; flux resource drain 0; flux resource drain -no '{state}'; flux cancel --all 2>/dev/null";
    let expected = "cluster0  (1 of 1 nodes in use)\n└─ n0\n   ├─ core[0-3]  (in use: 0-1)\n   └─ memory0  (8G, 2G in use)\ndraining";
    assert_eq!(configured("-s1 --test-hosts=n0", config, script), expected);
}

#[test]
fn a_nested_instance_has_its_jobs_cores_properties_memory_and_time() {
    let config = r#"resource = { noverify = true, config = [
        { hosts = "n[0-1]", cores = "0-3", memory = "8G" }, { hosts = "n1", gpus = "2", properties = ["ssd"] }] }"#;
    let script = r#"
        nest() { flux run -o cpu-affinity=off --requires=ssd "${@:2}" flux start bash -c "$1"; }
        memory='flux resource graph -o jgf >graph.json; flux resource graph --from graph.json | grep -o "memory.*" | xargs'
        nest 'flux resource list -s all -no "{rlist} {nodelist} {properties}"' -n1 -c2 -g1
        echo "part: $(nest "$memory" -n1)"
        nest "$memory" -n1 --mem=2G
        nest "$memory" -xN1 | grep -c memory
        nest 'flux resource R' -n1 -t 1h | grep -c '"expiration":[1-9]'"#;
    let output = configured("-s2 --test-hosts='n[0-1]'", config, script);
    assert_eq!(output, "rank0/core[0-1],gpu2 n1 ssd\npart: \nmemory0 (2G)\n1\n1");
}

#[test]
fn a_nested_instance_discovers_the_detail_of_a_whole_coarse_node() {
    let vertices = [
        json!({"type": "rack"}),
        json!({"type": "node", "name": "n0"}),
        json!({"type": "core", "size": 2}),
    ];
    let vertices: Vec<_> = vertices
        .iter()
        .zip(0..)
        .map(|(metadata, id)| json!({"id": id, "metadata": metadata}))
        .collect();
    let graph = json!({"nodes": vertices, "edges": [{"source": 0, "target": 1}, {"source": 1, "target": 2}]});
    let sandbox = Sandbox::new();
    sandbox.write(
        "R.json",
        json!({"version": 1, "scheduling": {"graph": graph}}).to_string(),
    );
    let options = "-s1 --test-hosts=n0 --conf=resource.path=R.json --conf=resource.noverify=true";
    let output = sandbox.inside(
        options,
        "flux run -xN1 -o cpu-affinity=off flux start flux resource graph",
    );
    assert_mentions(&output, &["rack\n", "n0\n", "socket0\n", "core", "memory0"]);
}

#[test]
fn the_inventory_is_replaced_only_while_no_scheduler_holds_it() {
    let script = "
        flux R encode -c 0-99 >R.json; flux R encode -r 0-1 >wide.json
        fails flux resource reload R.json
        flux module remove sched; fails flux resource reload wide.json; flux resource reload R.json
        flux module load sched; flux run -n100 -S exec.test.run_duration=1ms true; flux resource info";
    assert_mentions(
        &inside(script),
        &["a scheduler holds", "rank 1 has no broker", "1 Node, 100 Cores, 0 GPUs"],
    );
}

#[test]
fn a_nested_instance_follows_its_jobs_time_limit_and_loss_of_nodes() {
    let script = r#"
        id=$(flux alloc --bg -N3 -t 1h); inner() { flux proxy $id "$@"; }
        inner flux resource list -s free -no '{ranks} {nodelist}'
        flux update $id duration=2h; inner flux resource eventlog --wait=resource-update >/dev/null
        inner flux resource R | grep -o '"starttime.*"expiration":[0-9]*' | tr -c '0-9.' ' ' | awk '{print int(($2 - $1 + 30) / 60)}'
        flux job shrink $id n3
        eventually "flux proxy $id flux resource info | grep '2 Nodes'"
        fails inner flux run -N3 true >/dev/null; inner flux run -N2 echo ran
        flux shutdown --quiet $id"#;
    let output = configured(FOUR, "resource.exclude = 'n0'", script);
    assert_eq!(output, "0-2 n[1-3]\n120\nran\nran");
}

#[test]
fn nodes_in_housekeeping_are_not_available() {
    let config = r#"job-manager.housekeeping.command = ["sleep", "600"]"#;
    let script = "
        flux run -N1 --requires=rank:1 true
        eventually 'flux resource status | grep housekeeping'; flux resource status -no '{state} {ranks}'
        flux housekeeping kill --all";
    assert_eq!(configured("-s2", config, script), "avail 0\nhousekeeping 1");
}
