// SPDX-License-Identifier: MPL-2.0
//! `flux module` (RFC 5).

use std::io::{self, Write};
use std::path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ferroflux_client::{Client, Errno, Target};
use ferroflux_format::text;
use ferroflux_wire::proto::broker::Publish;
use ferroflux_wire::proto::module::{self, DebugOp, ModuleStatus, Rusage, StatsClear, StatsGet, Who};
use ferroflux_wire::{Json, Rpc};

use super::fluxion;
use crate::command::Run;

/// Load a built-in module, or start a program as one
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux module load job-list\n  flux module load --name=tally ./counter 10")]
pub struct ModuleLoadArgs {
    /// The name that a program goes by [default: that of its file]
    #[arg(short, long)]
    name: Option<String>,
    /// Require that it runs as a process of its own
    #[arg(long)]
    exec: bool,
    /// A built-in module, the path of a program, or a name in FLUX_MODULE_PATH; then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "MODULE")]
    words: Vec<String>,
}

impl ModuleLoadArgs {
    fn request(mut self) -> Result<module::LoadModule> {
        let mut path = self.words.remove(0);
        if path.contains('/') {
            path = path::absolute(&path)?
                .to_str()
                .context("the module's path is not UTF-8")?
                .into();
        }
        Ok(module::LoadModule {
            path,
            name: self.name,
            args: self.words,
            exec: self.exec,
        })
    }
}

impl Run for ModuleLoadArgs {
    fn run(self) -> Result<ExitCode> {
        load(&mut Client::connect()?, &self.request()?).map(|()| ExitCode::SUCCESS)
    }
}

fn load(flux: &mut Client, request: &module::LoadModule) -> Result<()> {
    match flux.call(request) {
        Ok(_) => Ok(()),
        Err(error) if fluxion::is_missing(&request.path, &error) => fluxion::load(flux, request),
        Err(error) => Err(error.into()),
    }
}

/// Stop a module and load it again. Requests for it wait meanwhile
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux module reload job-list", long_about = None)]
pub struct ModuleReloadArgs {
    /// Load it even if it is not loaded
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    load: ModuleLoadArgs,
}

impl Run for ModuleReloadArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, request) = (Client::connect()?, self.load.request()?);
        match flux.call(&module::ReloadModule(request.clone())) {
            Err(error) if error.errno == Errno::ENOSYS => {
                let name = request.name.clone().unwrap_or_else(|| request.path.clone());
                let removal = ModuleRemoveArgs {
                    force: self.force,
                    cancel: false,
                    name,
                };
                remove(&mut flux, &removal)?;
                load(&mut flux, &request)?;
            }
            Err(error) if error.errno == Errno::ENOENT && self.force => load(&mut flux, &request)?,
            Err(error) if fluxion::is_missing(&request.path, &error) => load(&mut flux, &request)?,
            Err(error) => return Err(error.into()),
            Ok(_) => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Stop a module
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux module remove job-list")]
pub struct ModuleRemoveArgs {
    /// Succeed even if it is not loaded
    #[arg(short, long)]
    force: bool,
    /// Kill its process, rather than ask it to stop
    #[arg(long)]
    cancel: bool,
    /// The module
    name: String,
}

fn remove(flux: &mut Client, ModuleRemoveArgs { force, cancel, name }: &ModuleRemoveArgs) -> Result<()> {
    match flux.call(&module::Remove {
        name: name.clone(),
        cancel: *cancel,
    }) {
        // With --force, a script only makes sure that Fluxion is not there.
        Err(error) if !*force && fluxion::is_missing(name, &error) => fluxion::remove(flux),
        Err(error) if !(*force && error.errno == Errno::ENOENT) => Err(error.into()),
        _ => Ok(()),
    }
}

impl Run for ModuleRemoveArgs {
    fn run(self) -> Result<ExitCode> {
        remove(&mut Client::connect()?, &self).map(|()| ExitCode::SUCCESS)
    }
}

/// List the broker's modules
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux module list")]
pub struct ModuleListArgs {
    /// Show each one's program too
    #[arg(short, long)]
    long: bool,
}

impl Run for ModuleListArgs {
    fn run(self) -> Result<ExitCode> {
        let (modules, mut out) = (Client::connect()?.call(&module::List)?.mods, io::stdout().lock());
        let mut row = |[name, idle, status, sending, receiving, services, path]: [&str; 7]| {
            let last = if self.long {
                format!("{services:<24} {path}")
            } else {
                services.into()
            };
            let line = format!("{name:<24} {idle:>5} {status:>2} {sending:>5} {receiving:>5} {last}");
            writeln!(out, "{}", text::escape(line.trim_end()))
        };
        row(["Module", "Idle", "S", "Sendq", "Recvq", "Service", "Path"])?;
        for module in modules {
            let idle = if module.idle < 100 {
                module.idle.to_string()
            } else {
                "idle".into()
            };
            let status = match module.status {
                ModuleStatus::Init => "I",
                ModuleStatus::Running => "R",
                ModuleStatus::Finalizing => "F",
                ModuleStatus::Exited => "X",
            };
            let [sending, receiving] = [module.sendqueue, module.recvqueue].map(|count| count.to_string());
            row([
                &module.name,
                &idle,
                status,
                &sending,
                &receiving,
                &module.services.join(","),
                &module.path,
            ])?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Print a module's statistics as JSON
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux module stats --parse=active_jobs job-manager")]
pub struct ModuleStatsArgs {
    /// Print only the value at this dotted key
    #[arg(short, long, value_name = "KEY")]
    parse: Option<String>,
    /// Print that value as a number of this type
    #[arg(short = 't', long = "type", value_name = "TYPE", value_parser = ["int", "double"], requires = "parse")]
    kind: Option<String>,
    /// Multiply that value by this
    #[arg(short, long, value_name = "FACTOR", requires = "parse")]
    scale: Option<f64>,
    /// Print its resource usage instead
    #[arg(short = 'R', long, value_name = "WHO", num_args = 0..=1, require_equals = true, default_missing_value = "self")]
    #[arg(value_parser = |who: &str| serde_json::from_value::<Who>(who.into()))]
    rusage: Option<Who>,
    /// Reset its counters
    #[arg(short, long, conflicts_with_all = ["parse", "rusage"])]
    clear: bool,
    /// Reset its counters on every rank
    #[arg(short = 'C', long, conflicts_with_all = ["parse", "rusage", "clear"])]
    clear_all: bool,
    /// The module
    name: String,
}

impl Run for ModuleStatsArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        if self.clear {
            self.ask(&mut flux, &StatsClear)?;
        } else if self.clear_all {
            flux.call(&Publish {
                topic: format!("{}.stats-clear", self.name),
                flags: 0,
                payload: None,
            })?;
        } else {
            let all = match self.rusage {
                Some(who) => self.ask(&mut flux, &Rusage { who })?,
                None => self.ask(&mut flux, &StatsGet)?,
            };
            writeln!(io::stdout(), "{}", self.show(&all)?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl ModuleStatsArgs {
    fn ask<R: Rpc>(&self, flux: &mut Client, request: &R) -> Result<R::Reply> {
        let pending = flux.send_to_service(Target::Any, &self.name, request)?;
        Ok(flux.wait(&pending)?)
    }

    fn show(&self, all: &Json) -> Result<String> {
        let key = self.parse.as_deref().unwrap_or_default();
        let value = key.split_terminator('.').try_fold(all, |value, name| value.get(name));
        let value = value.with_context(|| format!("the statistics of {} have no {key}", self.name))?;
        if self.kind.is_none() && self.scale.is_none() {
            return Ok(serde_json::to_string_pretty(value)?);
        }
        let number = value.as_f64().with_context(|| format!("{key} is not a number"))? * self.scale.unwrap_or(1.0);
        Ok(if self.kind.as_deref() == Some("int") {
            number.trunc().to_string()
        } else {
            format!("{number:.6}")
        })
    }
}

/// Print or change a module's debug flags, whose meaning is the module's own
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux module debug --setbit=0x2 job-list")]
pub struct ModuleDebugArgs {
    /// Clear them all
    #[arg(short = 'C', long, group = "change")]
    clear: bool,
    /// Set exactly these
    #[arg(short = 'S', long, value_name = "MASK", group = "change", value_parser = mask)]
    set: Option<i32>,
    /// Set these too
    #[arg(short, long, value_name = "MASK", group = "change", value_parser = mask)]
    setbit: Option<i32>,
    /// Clear these
    #[arg(short, long, value_name = "MASK", group = "change", value_parser = mask)]
    clearbit: Option<i32>,
    /// The module
    name: String,
}

fn mask(text: &str) -> Result<i32, std::num::ParseIntError> {
    let radix = if text.starts_with('0') { 8 } else { 10 };
    let (digits, radix) = text.strip_prefix("0x").map_or((text, radix), |digits| (digits, 16));
    u32::from_str_radix(digits, radix).map(u32::cast_signed)
}

impl Run for ModuleDebugArgs {
    fn run(self) -> Result<ExitCode> {
        let (op, flags) = match (self.set, self.clearbit) {
            _ if self.clear => (DebugOp::Clr, 0),
            (Some(flags), _) => (DebugOp::Set, flags),
            (_, Some(flags)) => (DebugOp::Clrbit, flags),
            _ => (DebugOp::Setbit, self.setbit.unwrap_or(0)),
        };
        let flags = Client::connect()?
            .call(&module::Debug {
                name: self.name,
                op,
                flags,
            })?
            .flags;
        writeln!(io::stdout(), "{flags:#x}")?;
        Ok(ExitCode::SUCCESS)
    }
}
