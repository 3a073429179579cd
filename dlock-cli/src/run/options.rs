//! The options of `dlock run`.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use clap::ValueHint;

use crate::duration;
use crate::request::Request;

const USAGE: &str = "\
dlock run [OPTIONS] <NAME> [--] <COMMAND>...
       dlock run [OPTIONS] <NAME> -c <SCRIPT>
       dlock run [OPTIONS] --ticket <TICKET> [--] <COMMAND>...";

const AFTER_HELP: &str = "\
The command gets DLOCK_NAME and DLOCK_TOKEN, the fencing token. It never outlives its lock: if that
is lost, or dlock is signalled or killed, its process group gets TERM and then KILL.

Examples:
  dlock run deploy -- ./deploy.sh             Wait for the lock
  dlock run -n -E 0 sync -- rsync -a a/ b/    Skip this turn if it is busy
  dlock run -w 2m db -c 'pg_dump | gzip >db'  Wait two minutes at most
  dlock run db --and cache -- ./migrate       Both locks, or neither
  dlock run --permits 3 builds -- make        Three at a time
  dlock run --once-per 1h report -- ./report  In the crontab of every host

Exit codes:
  The command's own, or 128 + n after signal n. Else 1 busy, 69 server unreachable, 75 lock lost,
  126 command cannot be run, 127 command not found.";

#[derive(clap::Args)]
#[command(override_usage = USAGE, after_help = AFTER_HELP, args_override_self = true)]
pub struct Run {
    #[command(flatten)]
    pub(super) request: Request,
    /// Skip the command, with exit code 0 or that of -E, if it is running or has succeeded in this
    /// period on any host. With -w, stand by in case that run fails
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    #[arg(conflicts_with_all = ["kind", "others"])]
    pub(super) once_per: Option<Duration>,
    /// With --once-per: do not run it again in this period if it fails or its host dies
    #[arg(long, requires = "once_per")]
    pub(super) no_retry: bool,
    /// NAME is a ticket from `dlock acquire`; its hold is kept afterwards
    #[arg(long, conflicts_with_all = ["kind", "exclusive", "others", "once_per", "label"])]
    pub(super) ticket: bool,
    /// How long the lock outlasts a host that dies; it is renewed while the command runs
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, default_value = "30s")]
    pub(super) lease: Duration,
    /// The time between TERM and KILL, as long as the lock is renewed [default: a sixth of the lease]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(super) grace: Option<Duration>,
    /// End the command, with exit code 75, once it has run for this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_hold_time)]
    pub(super) max_hold: Option<Duration>,
    /// Pass signals on to the command, and leave it to the command when to end and with what code
    #[arg(long)]
    pub(super) forward_signals: bool,
    /// Run this through $SHELL, or /bin/sh
    #[arg(short = 'c', long = "command", conflicts_with = "words")]
    #[arg(value_hint = ValueHint::CommandString)]
    script: Option<OsString>,
    /// The program and its arguments, with no shell
    #[arg(value_name = "COMMAND", required_unless_present = "script", trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    words: Vec<OsString>,
}

impl Run {
    pub(super) fn command(&self) -> Command {
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        let words = match &self.script {
            Some(script) => &[shell.unwrap_or("/bin/sh".into()), "-c".into(), script.clone()],
            None => &self.words[..],
        };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    /// The default leaves out the arguments, which may hold secrets.
    pub(super) fn label(&self) -> String {
        self.request.label.clone().unwrap_or_else(|| {
            let command = self.command();
            let program = Path::new(command.get_program()).file_name();
            program.unwrap_or_default().to_string_lossy().into()
        })
    }
}
