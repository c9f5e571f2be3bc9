// SPDX-License-Identifier: MPL-2.0
//! Our equivalents of Slurm's options. docs/user/from-slurm.md has the same in a table.

use anyhow::{Result, bail};

/// The spellings of an option of Slurm's, and the advice for it.
type Advice = (&'static [&'static str], &'static str);

/// For the commands that run tasks.
const FOR_TASKS: &[Advice] = &[
    (
        &["--cpus-per-task"],
        "use --cores-per-task (-c), which counts cores and not hardware threads",
    ),
    (&["--ntasks-per-node"], "use --tasks-per-node"),
    (&["--ntasks-per-core"], "use --tasks-per-core"),
    (
        &["--gres", "--gpus", "-G"],
        "use --gpus-per-task (-g), or --gpus-per-node with -N",
    ),
    (
        &["--mem-per-cpu", "--mem-per-gpu"],
        "use --mem for each task, or --mem-per-node",
    ),
    (&["--distribution", "-m"], "use --taskmap=block or --taskmap=cyclic"),
    (&["--pty"], "use -o pty.interactive"),
];

/// For the commands that start an instance.
const FOR_INSTANCES: &[Advice] = &[
    (
        &["--cpus-per-task", "--cores-per-task"],
        "use --cores-per-slot (-c) here, and --cores-per-task for the jobs inside",
    ),
    (&["--ntasks"], "use --nslots (-n)"),
    (
        &["--ntasks-per-node", "--tasks-per-node"],
        "ask for whole nodes with -N, and give --tasks-per-node to `flux run` inside",
    ),
    (
        &["--gres", "--gpus", "-G", "--gpus-per-task"],
        "use --gpus-per-slot (-g), or --gpus-per-node with -N",
    ),
    (
        &["--mem-per-cpu", "--mem-per-gpu"],
        "use --mem for each slot, or --mem-per-node",
    ),
];

const FOR_ALL: &[Advice] = &[
    (&["--partition", "-p"], "use --queue (-q)"),
    (&["--account", "-A"], "use --bank (-B)"),
    (&["-J"], "use --job-name"),
    (&["-e"], "use --error"),
    (&["-i"], "use --input"),
    (&["-d"], "use --dependency"),
    (&["-b"], "use --begin-time"),
    (&["--chdir", "-D"], "use --cwd"),
    (
        &["--export"],
        "use --env; a job has the submitter's variables by default",
    ),
    (&["--constraint", "-C"], "use --requires=PROPERTY"),
    (&["--nodelist", "-w"], "use --requires=host:HOSTS"),
    (&["--exclude"], "use --requires='not host:HOSTS'"),
    (
        &["--array", "-a"],
        "use `flux submit --cc=1-100` or `flux batch --cc=1-100`, or `flux bulksubmit`",
    ),
    (&["--hold", "-H"], "use --urgency=hold"),
    (&["--nice", "--priority"], "use --urgency=N, where the default is 16"),
    (&["--cpu-bind"], "use -o cpu-affinity=MODE"),
    (&["--gpu-bind"], "use -o gpu-affinity=MODE"),
    (&["--open-mode"], "use -o output.mode=append"),
    (&["--kill-on-bad-exit", "-K"], "use -o exit-on-error"),
    (&["--mpi"], "leave it out: PMI is on"),
    (&["--parsable"], "leave it out: only the job's id is printed"),
    (&["--test-only"], "use --dry-run"),
    (&["--mail-type", "--mail-user"], "leave it out: no mail is sent"),
    (&["--qos"], "there is no QOS; a site may offer queues (-q) instead"),
];

fn find(table: &[Advice], option: &str) -> Option<&'static str> {
    table
        .iter()
        .chain(FOR_ALL)
        .find(|(spellings, _)| spellings.contains(&option))
        .map(|&(_, advice)| advice)
}

/// The advice for an option that `flux run`, `flux submit` and `flux bulksubmit` lack.
pub fn advice_for_tasks(option: &str) -> Option<&'static str> {
    find(FOR_TASKS, option)
}

/// The advice for an option that `flux batch` and `flux alloc` lack.
pub fn advice_for_instances(option: &str) -> Option<&'static str> {
    find(FOR_INSTANCES, option)
}

/// Refuses a name with Slurm's pattern for the job's id. Every job would write over one file of that very name.
pub fn check_file_name(path: &str) -> Result<()> {
    for (start, _) in path.match_indices('%') {
        let mut letters = path[start + 1..].chars();
        // An escape such as the `%A0` of a URL is no pattern.
        if let Some(letter @ ('j' | 'J' | 'A' | 'a')) = letters.next()
            && !letters.next().is_some_and(|next| next.is_ascii_alphanumeric())
        {
            bail!(
                "%{letter} is Slurm's pattern: write {{{{id}}}} for the job's id, and {{cc}} for the number of a copy"
            );
        }
    }
    Ok(())
}
