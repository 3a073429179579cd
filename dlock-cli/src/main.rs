//! The `dlock` command. Each subcommand is one module.

#[cfg(not(unix))]
compile_error!("the dlock command needs a Unix system; the library does not");

mod arguments;
mod connection;
mod doctor;
mod duration;
mod exit;
mod inspect;
mod latch;
mod manual;
mod process;
mod request;
mod run;
mod text;
mod ticket;
mod unlock;
mod waiting;

use std::process::ExitCode;

use arguments::{Arguments, Subcommand};

fn main() -> ExitCode {
    if process::keeper::is_this_process() {
        return process::keeper::serve();
    }
    Arguments::read().and_then(start).unwrap_or_else(|error| exit::report(&error)).into()
}

fn start(Arguments { connection, subcommand }: Arguments) -> anyhow::Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        match subcommand {
            Subcommand::Run(run) => run.execute(&connection).await,
            Subcommand::Acquire(acquire) => acquire.execute(&connection).await,
            Subcommand::Extend(extend) => extend.execute(&connection).await,
            Subcommand::Release(release) => release.execute(&connection).await,
            Subcommand::Ls(list) => list.execute(&connection).await,
            Subcommand::Show(show) => show.execute(&connection).await,
            Subcommand::Top(top) => top.execute(&connection).await,
            Subcommand::Unlock(unlock) => unlock.execute(&connection).await,
            Subcommand::Latch(latch) => latch.execute(&connection).await,
            Subcommand::Doctor(doctor) => doctor::execute(doctor, &connection).await,
            Subcommand::Completions { shell } => manual::print_completions(shell),
            Subcommand::Man { directory } => manual::write_pages(directory.as_deref()),
        }
    });
    // Dropping it would wait for a name lookup that hangs.
    runtime.shutdown_background();
    outcome
}
