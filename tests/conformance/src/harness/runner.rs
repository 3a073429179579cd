//! Runs each test in each cell and topology.

use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, panic, thread};

use anyhow::{Result, bail, ensure};
use dlock_testkit::Topology;
use libtest_mimic::{Arguments, Completion, Trial};

use super::admission::Admission;
use super::cell::{Cell, widen_async_std};
use super::context::Context;
use super::memory::NeedsRealServer;
use super::registry::Test;
use super::worker;

/// Tests mostly sleep, so far more may run at once than there are cores.
const TESTS_AT_ONCE: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(300);
const IN_OWN_PROCESS: &str = "DLOCK_CONFORMANCE_OWN_PROCESS";

static STRAY_PANICS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn main(modules: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    if let Some(code) = worker::run_if_asked() {
        return code;
    }
    record_stray_panics();
    widen_async_std();
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(TESTS_AT_ONCE);
    let trials = modules.into_iter().flatten().flat_map(|test| trials_of(&test)).collect();
    let conclusion = libtest_mimic::run(&arguments, trials);
    if let panics @ [_, ..] = &stray_panics()[..] {
        eprintln!("error: code outside the tests panicked: {panics:#?}");
        return ExitCode::FAILURE;
    }
    conclusion.exit_code()
}

/// Panics outside the suite's own code. A runtime would swallow those in dlock's tasks.
pub fn stray_panics() -> Vec<String> {
    STRAY_PANICS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

fn record_stray_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|at| at.file().starts_with("tests/conformance")) {
            STRAY_PANICS.lock().unwrap_or_else(PoisonError::into_inner).push(panic.to_string());
        }
        print(panic);
    }));
}

fn trials_of(test: &Test) -> Vec<Trial> {
    let trial = |topology, cell| {
        let (name, body) = (format!("{topology}::{cell}::{}", test.name), test.clone());
        Trial::ignorable_test(name.clone(), move || {
            let _admission = Admission::wait();
            let outcome = match body.needs_own_process && env::var_os(IN_OWN_PROCESS).is_none() {
                true => run_in_own_process(&name),
                false => run(name, body, Context::new(cell, topology)),
            };
            outcome.map_err(|error| format!("{error:?}").into())
        })
        .with_ignored_flag(test.is_ignored)
    };
    let cells = || Cell::all().filter(|cell| (test.runs_in)(*cell));
    let in_each_cell = |&topology| {
        let cells = cells().filter(move |cell| !cell.is_in_memory || topology == Topology::Single);
        cells.map(move |cell| trial(topology, cell))
    };
    test.topologies.iter().flat_map(in_each_cell).collect()
}

/// On a thread of its own, so that even a test that blocks for ever is given up.
fn run(name: String, test: Test, cx: Context) -> Result<Completion> {
    let (sender, outcome) = mpsc::channel();
    let body = move || sender.send(cx.cell.block_on((test.body)(cx)));
    let thread = thread::Builder::new().name(name).spawn(body)?;
    match outcome.recv_timeout(TIME_LIMIT) {
        Ok(outcome) => outcome.map(|()| Completion::Completed),
        Err(RecvTimeoutError::Timeout) => bail!("not finished within {TIME_LIMIT:?}"),
        Err(RecvTimeoutError::Disconnected) => {
            match thread.join().expect_err("only a panic ends it with no outcome") {
                cause if cause.is::<NeedsRealServer>() => Ok(Completion::ignored()),
                cause => panic::resume_unwind(cause),
            }
        }
    }
}

fn run_in_own_process(name: &str) -> Result<Completion> {
    let mut command = Command::new(env::current_exe()?);
    let output = command.args(["--exact", name]).env(IN_OWN_PROCESS, "1").output()?;
    let printed = [output.stdout, output.stderr].concat();
    // Marked, so that its summary is not taken for the suite's.
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&printed).replace('\n', "\n| "));
    let is_ignored = String::from_utf8_lossy(&printed).contains("; 1 ignored;");
    Ok(if is_ignored { Completion::ignored() } else { Completion::Completed })
}
