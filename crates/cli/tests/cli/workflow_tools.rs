// SPDX-License-Identifier: MPL-2.0
//! The command lines that workflow tools run, and the output that they parse. `python/tests` runs the tools themselves.

use crate::harness::{assert_mentions, configured, inside, outside};

const QUEUES: &str = "queues.short = {}\nqueues.long = {}\npolicy.jobspec.defaults.system.queue = 'short'";

#[test]
fn nextflow_submits_polls_and_kills() {
    let script = r#"
        submit() {
            flux submit --setattr=cwd="$PWD/work" --job-name=nf-x --output=.command.log --cores-per-task=1 \
                --time-limit=01 --queue=long "$@"
        }
        poll() { flux jobs --suppress-header --format="{id.f58} {status_abbrev}" --since="-15m" --user=$(id -un) "$@"; }
        mkdir work; flux queue start --all --quiet
        done=$(LANG=C submit /bin/sh -c 'basename $PWD'); event $done clean; cat work/.command.log
        killed=$(unset LANG; submit sleep 600); event $killed start
        echo ${done:0:1}${killed:0:1} $(LC_ALL=C flux job id --to=f58 1) $(field $done duration)
        flux job cancel $killed; event $killed clean
        poll --queue=long | sed "s/$done/done/; s/$killed/killed/"; poll --queue=short"#;
    assert_eq!(configured("", QUEUES, script), "work\nƒƒ f2 60.0\nkilled CA\ndone CD");
}

#[test]
fn aiida_submits_a_script_and_splits_the_listing() {
    let script = r#"
        printf '%s\n' '#!/bin/bash' '#flux: --job-name=aiida-7' '#flux: --output=_out' '#flux: --error=_err' \
            '#flux: -q long' '#flux: -B physics' '#flux: --urgency=0' '#flux: -N 1' '#flux: -n 1' '#flux: -c 1' \
            '#flux: -t 1.50h' 'echo said; echo warned >&2' >submit.sh
        format='{id}|{status_abbrev}|{annotations}|{username}|{nnodes}|{ncores}|{nodelist}|{queue}|{duration}'
        format+='|{runtime}|{t_run}|{name}|{t_submit}'
        row() { flux jobs "$@" --format "$format" | sed "1d; s/^$id|/ID|/; s/|$(id -un)|/|ME|/; s/|$(hostname)|/|HOST|/"; }
        id=$(flux batch submit.sh); event $id priority
        row -u $(id -un) | cut -d'|' -f1,2,4-12
        flux queue start --all --quiet; flux job urgency $id 16; event $id clean; cat _out _err
        row $id ƒ2 2>unknown | sed -E 's/\|[0-9]+\.[0-9]+/|FLOAT/g' | cut -d'|' -f1,2,4-; cat unknown
        row $id | awk -F'|' '{print NF}'; fails flux jobs f2 >/dev/null
        flux job info $id jobspec | grep -o '"bank":"physics"'
        flux cancel $(flux batch submit.sh) 2>&1"#;
    let expected = "ID|S|ME|1|1||long|5400.0|0.0|0.0|aiida-7\nsaid\nwarned
ID|CD|ME|1|1|HOST|long|FLOAT|FLOAT|FLOAT|aiida-7|FLOAT\nJobID ƒ2 unknown\n13\n\"bank\":\"physics\"";
    assert_eq!(configured("", QUEUES, script), expected);
}

#[test]
fn pysqa_reads_the_first_four_columns() {
    let script = r#"
        printf '%s\n' '#!/bin/bash' '# flux: --job-name=pysqa' '# flux: --env=CORES=1' '# flux: --output=time.out' \
            '# flux: --nslots=1' '# flux: --time-limit=600s' >first.sh
        cp first.sh second.sh; echo 'echo $CORES' >>first.sh
        held=$(flux submit --urgency=hold true); first=$(flux batch first.sh); event $first clean; cat time.out
        printf '# flux: --dependency=afterok:%s\ntrue\n' $(flux job id $held) >>second.sh
        event $(flux batch second.sh) dependency-add
        flux jobs -a --no-header | while read -r id user name state rest; do
            [[ $id == ƒ* && $user == $(id -un) ]] && echo $name $state
        done | sort"#;
    assert_eq!(inside(script), "1\npysqa CD\npysqa D\ntrue S");
}

#[test]
fn maestro_and_executorlib_launch_tasks() {
    let script = "flux run -N 1 -n 1 -c 1 --setopt=cpu-affinity=off --setattr=user.step=1 echo a
        flux run -N 1 -n 1 --exclusive echo b
        flux run -n 1 -c 1 -g 1 --dry-run true | grep -o '\"gpu\"'
        flux alloc -N1 --conf=tbon.topo=kary:3 flux config get tbon.topo </dev/null
        for mode in pmi1 pmi2 pmix; do flux run -o pmi=$mode -n 1 printenv PMI_SIZE; done";
    assert_eq!(inside(script), "a\nb\n\"gpu\"\nkary:3\n1\n1\n1");
}

#[test]
fn radical_pilot_starts_an_instance_and_reads_its_address() {
    let script = r#"flux --version >/dev/null; flux start bash -c "echo FLUX_URI=\$FLUX_URI && flux resource list""#;
    assert_mentions(&outside(script), &["FLUX_URI=local:///", "STATE", "free"]);
}
