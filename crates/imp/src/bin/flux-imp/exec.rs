// SPDX-License-Identifier: MPL-2.0
//! `flux-imp exec`: runs a job shell as the user who signed J, in a cgroup that ends with it.
//!
//! The shell's standard input is the checked request. Its standard output and error are the caller's.

use std::fs::{DirBuilder, File};
use std::io::{PipeReader, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use ferroflux_format::{UserId, size};
use ferroflux_imp::cgroup::{Cgroup, OwnCgroups};
use ferroflux_imp::gpus;
use ferroflux_imp::input::{KernelLimits, SHELL_ARGUMENT, ShellInput};
use ferroflux_imp::{NODE_FAULT, POSSIBLE_NODE_FAULT};
use ferroflux_sign::{EnvelopeHeader, SignSettings, site};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::audit::Audit;
use crate::label::{self, CgroupName};
use crate::limits::CallersLimits;
use crate::monitor::{self, ProgramKind};
use crate::system::Account;
use crate::{Result, config, frontend, node_fault, possible_node_fault, print_error};

pub fn exec(
    config: &config::ExecConfig,
    owner: UserId,
    limits: &CallersLimits,
    mut frontend: PipeReader,
    audit: &mut Audit,
) -> Result<u8> {
    let home = owned_home(config, owner)?;
    let request = frontend::receive(&mut frontend)?;
    audit.note("job", request.job.0);
    audit.note("R", serde_json::to_string(&request.limits)?);
    // These are only claims, unless the request is granted.
    let header = EnvelopeHeader::of(request.signed.as_bytes())?;
    audit.note("user", header.userid);
    if let Some(terms) = &header.terms {
        audit.note("uuid", terms.uuid);
    }

    let settings = SignSettings::of_site().map_err(node_fault)?;
    let verified = settings.verify(request.signed.as_bytes(), request.purpose(), owner, SystemTime::now());
    if verified.is_err() {
        settings.check_daemon().map_err(node_fault)?;
    }
    let verified = verified?;
    if verified.userid == UserId(0) {
        return Err("a guest's job may not run as root".into());
    }
    let account = Account::of(verified.userid).map_err(possible_node_fault)?;
    verified.check_host(&rustix::system::uname().nodename().to_string_lossy())?;
    let shell = choose_shell(config, verified.terms.as_ref().and_then(|terms| terms.shell.as_deref()))?;
    audit.note("shell", shell.display());
    check_ownership(&home, &request.limits).map_err(possible_node_fault)?;
    audit.grant().map_err(node_fault)?;

    let label = CgroupName::new(owner, account.id, request.job)?;
    let directory = label.directory();
    // The guest may have filled the file system, or be over a quota.
    let made = account.acting(|| DirBuilder::new().mode(0o700).create(&directory));
    made.map_err(|error| possible_node_fault(format_args!("{}: {error}", directory.display())))?;
    let mut cgroup = match home.create(&label.to_string(), &request.limits) {
        Ok(cgroup) => cgroup,
        Err(error) => {
            label.remove_directory();
            return Err(possible_node_fault(format_args!("can't contain the job: {error}")));
        }
    };
    let shell_input = ShellInput {
        counters: cgroup.counters(&request.limits),
        request,
        owner,
        directory,
    };
    let code = run_shell(shell, &account, &mut cgroup, &shell_input, limits, frontend);
    // A shell that ends normally has reported this itself.
    let out_of_memory = if matches!(code, Ok(0)) {
        None
    } else {
        shell_input.counters.out_of_memory_message()
    };
    label::revoke(&cgroup);
    // The owner may have removed the cgroup as soon as it was empty.
    label.remove_directory();
    if let Some(message) = out_of_memory {
        print_error(&message);
    }
    // The guest controls the shell's exit code, so it must not pass for one of ours. A shell that could not reach MUNGE
    // exits with `NODE_FAULT`, which is believed only if it is so.
    match code? {
        NODE_FAULT => settings.check_daemon().map(|()| 1).map_err(node_fault),
        POSSIBLE_NODE_FAULT => Ok(1),
        code => Ok(code),
    }
}

/// The caller's cgroups, if it may give their resources to guests: it is a system owner, or they are its own job's.
pub fn owned_home(config: &config::ExecConfig, owner: UserId) -> Result<OwnCgroups> {
    let (account, home) = (Account::of(owner)?, OwnCgroups::find(owner));
    if !config.allowed_users.include(&account) {
        if !config.nested_users.include(&account) && !config.nested_users.has_wildcard() {
            let name = &account.name;
            return Err(possible_node_fault(format_args!(
                "the user {name:?} is not in exec.allowed-users or exec.nested-users"
            )));
        }
        if home
            .enclosing()
            .find_map(CgroupName::parse)
            .is_none_or(|label| label.user != owner)
        {
            return Err(format!(
                "the user {:?} owns no resources outside a job of their own",
                account.name
            )
            .into());
        }
    }
    if home.is_empty() {
        Err(node_fault(
            "can't contain a job, since no cgroup file system is writable",
        ))
    } else {
        Ok(home)
    }
}

fn choose_shell<'a>(config: &'a config::ExecConfig, wanted: Option<&str>) -> Result<&'a Path> {
    let mut shells = config.allowed_shells.iter();
    let shell = match wanted {
        Some(path) => shells
            .find(|shell| *shell == path)
            .ok_or(format!("{path:?} is not in exec.allowed-shells"))?,
        None => shells
            .next()
            .ok_or_else(|| node_fault("exec.allowed-shells is empty"))?,
    };
    site::check_path(shell).map_err(possible_node_fault)?;
    Ok(shell)
}

/// The kernel would hold the job to its owner's resources in any case. This names the cause.
fn check_ownership(home: &OwnCgroups, limits: &KernelLimits) -> Result<()> {
    let lacks = |what: String| Err(format!("the caller does not own {what}").into());
    if let Some(cpus) = &limits.cpus {
        let foreign = home.cpus().map(|own| cpus.difference(&own)).unwrap_or_default();
        if cpus.is_empty() {
            return Err("R has no processor".into());
        } else if !foreign.is_empty() {
            return lacks(format!("the processors {foreign}"));
        }
    }
    if let Some((wanted, own)) = limits.memory.zip(home.memory()).filter(|(wanted, own)| wanted > own) {
        return lacks(format!("{} of memory, but {}", size::format(wanted), size::format(own)));
    }
    let all = gpus::all();
    match limits
        .gpus
        .iter()
        .flatten()
        .find(|path| !all.contains_key(*path) || gpus::is_withheld(path))
    {
        Some(path) => lacks(format!("the GPU {path:?}")),
        None => Ok(()),
    }
}

fn run_shell(
    shell: &Path,
    user: &Account,
    cgroup: &mut Cgroup,
    shell_input: &ShellInput,
    limits: &CallersLimits,
    frontend: PipeReader,
) -> Result<u8> {
    cgroup.delegate(user.id).map_err(possible_node_fault)?;
    let mut input = File::from(memfd_create("request", MemfdFlags::CLOEXEC)?);
    input.write_all(&serde_json::to_vec(shell_input)?)?;
    input.rewind()?;
    let procs_files = cgroup.procs_files()?;
    let prepare = || user.assume(&procs_files).and_then(|()| limits.restore());
    monitor::run(
        user.command(shell).arg(SHELL_ARGUMENT).stdin(input),
        prepare,
        frontend,
        ProgramKind::Shell,
    )
}
