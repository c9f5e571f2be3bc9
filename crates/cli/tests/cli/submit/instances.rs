// SPDX-License-Identifier: MPL-2.0
//! `flux batch` and `flux alloc`.

use serde_json::{Value, json};

use super::on_two_nodes;
use crate::harness::{Sandbox, assert_mentions, outside};

#[test]
fn directives_are_defaults_that_the_command_line_overrides() {
    let sandbox = Sandbox::new();
    let directives =
        "#flux: -x --job-name='a b' --env=A=1 -t 5\n#flux: -N2 --conf='''\n#flux: [x]\n#flux: y = 1\n#flux: '''";
    let script = format!("#!/bin/sh\n{directives}\ntrue\n");
    sandbox.write("job.sh", format!("\u{feff}{}", script.replace('\n', "\r\n")));
    let output =
        sandbox.outside("flux batch --dry-run -t 1 --env=B=2 --conf=x.z=2 --broker-opts=-v,-Sa=0,1 --dump job.sh -N9");
    let jobspec: Value = serde_json::from_str(&output).unwrap();
    let options = [
        "-v",
        "-Sa=0,1",
        "-Scontent.dump=flux-{{jobid}}-dump.tgz",
        "-c{{tmpdir}}/conf.json",
    ];
    assert_eq!(
        jobspec["tasks"][0]["command"],
        json!([&["flux", "broker"][..], &options, &["{{tmpdir}}/script", "-N9"]].concat())
    );
    let system = &jobspec["attributes"]["system"];
    assert_eq!(
        json!([
            jobspec["resources"][0]["count"],
            system["duration"],
            system["job"]["name"]
        ]),
        json!([2, 60, "a b"])
    );
    assert_eq!(
        json!([system["environment"]["A"], system["environment"]["B"]]),
        json!(["1", "2"])
    );
    assert_eq!(system["files"]["conf.json"]["data"], json!({"x": {"y": 1, "z": 2}}));
    assert_eq!(system["files"]["script"]["data"], script);
}

#[test]
fn a_script_that_cannot_be_submitted_is_told_what_to_write() {
    for (script, advice) in [
        (
            "#!/bin/sh\\n#SBATCH -N1",
            "line 2 is a directive for Slurm, which Flux does not read: write lines such as `#flux:",
        ),
        (
            "#!/bin/sh\\n#flux: -N1\\n#flux: --nope",
            "line 3: unexpected argument '--nope'",
        ),
        (
            "#!/bin/sh\\n#flux: -N1 --job-name=a b",
            "line 2: a directive holds only options",
        ),
        (
            "#!/bin/sh\\n#flux: -N1\\nls\\n#flux: -x",
            "line 4: this directive comes after line 3",
        ),
        ("#!/bin/sh", "-N for nodes"),
        ("hostname", "use --wrap"),
    ] {
        assert_mentions(
            &outside(&format!("printf '{script}\\n' | fails flux batch --dry-run")),
            &[advice],
        );
    }
}

#[test]
fn a_script_runs_in_an_instance_of_its_own() {
    let output = on_two_nodes(
        r#"printf '#!/bin/sh\n#flux: -N2\necho $1 $(flux getattr size) $(flux getattr instance-level); exit 4\n' >job.sh
           id=$(flux batch job.sh word); flux job status $id || echo $?; cat flux-$id.out; field $id name
           flux job attach $(flux batch -n1 --output=kvs --wrap 'echo a; echo' b)"#,
    );
    assert_eq!(output, "4\nword 2 1\njob.sh\na\nb");
}

#[test]
fn an_allocation_runs_a_command_or_stays_in_the_background() {
    let output = on_two_nodes(
        "echo in | flux alloc -N2 sh -c 'cat; flux getattr size; exit 5' 2>/dev/null || echo $?
         id=$(flux alloc --bg -n1); flux proxy $id flux getattr instance-level; flux cancel $id
         fails flux alloc --bg -n1 --conf=nonsense.key=1",
    );
    assert_mentions(
        &output,
        &["in\n2\n5\n1\n", "nonsense", "ended before its instance was ready"],
    );
}

/// The outer job only supplies the terminal that a user would have.
#[test]
fn an_allocation_takes_over_the_terminal_and_gives_it_back() {
    let output = on_two_nodes(
        r#"cat >user.sh <<'END'
stty rows 31 cols 97; before=$(stty -g)
flux alloc -n1 sh -c 'trap "echo interrupted; exit 6" INT; until test "$(stty size)" = "31 97"; do sleep 0.02; done
                      touch ready; while :; do sleep 0.05; done'
echo code $?; test "$before" = "$(stty -g)" && echo restored
END
           { eventually 'test -e ready'; printf '\003'; } | flux run -o pty sh user.sh"#,
    );
    assert_mentions(&output, &["interrupted", "code 6", "restored"]);
}

#[test]
fn an_instance_on_this_host_is_not_sought_by_ssh_once_its_socket_has_gone() {
    let script = r#"
        id=$(flux submit sleep 300); event $id start
        flux job memo $id uri=ssh://$(uname -n)/no/such/socket; flux uri $id"#;
    assert_eq!(crate::harness::inside(script), "local:///no/such/socket");
}
