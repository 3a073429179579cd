//! Exit codes, and the last words that go with them.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
use dlock::Error;
use nix::sys::signal::Signal;

use crate::connection::name_options;
use crate::process::signals::{self, Interrupted};
use crate::text::escape;

pub const SUCCESS: u8 = 0;
/// Busy, timed out, or nothing to do.
pub const NO: u8 = 1;
// These are from sysexits.h, as flock's are.
const USAGE: u8 = 64;
const UNREACHABLE: u8 = 69;
const LOCAL_ERROR: u8 = 74;
pub const LOST: u8 = 75;
const REFUSED: u8 = 77;
pub const UNSAFE: u8 = 78;
// These are a shell's.
pub const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// Enough to undo an attempt on a server that does answer, as one whose replica hangs does.
const TIME_FOR_RELEASES: Duration = Duration::from_millis(250);

/// A hold that was given up because it was about to run out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Abandoned(pub String);

pub fn by_signal(signal: i32) -> u8 {
    128 + signal as u8
}

pub fn bad_usage(cause: impl Into<String>) -> anyhow::Error {
    Error::BadInput(cause.into().into()).into()
}

pub fn code_of(error: &Error) -> u8 {
    match error {
        Error::TimedOut(_) | Error::NoLatch(_) => NO,
        Error::Lost(_) => LOST,
        Error::Refused(_) => REFUSED,
        Error::UnsafeServer(_) => UNSAFE,
        Error::BadInput(_) | Error::WrongKind { .. } => USAGE,
        _ => UNREACHABLE,
    }
}

/// Says what went wrong, and returns the exit code for it.
pub fn report(error: &anyhow::Error) -> u8 {
    if let Some(error) = error.downcast_ref() {
        return report_usage(error);
    }
    if let Some(&Interrupted(signal)) = error.downcast_ref() {
        if signal == Signal::SIGINT {
            // A shell leaves a loop or a script only if its child dies of the Ctrl-C.
            signals::suffer(signal, signals::Reach::Process);
        }
        return by_signal(signal as i32);
    }
    // The message of dlock's own error already has those of its sources.
    let depth = error.chain().position(|it| it.is::<Error>()).unwrap_or(usize::MAX - 1);
    warn(error.chain().take(depth + 1).map(ToString::to_string).collect::<Vec<_>>().join(": "));
    if let Some(Error::Unreachable(_)) = error.downcast_ref() {
        hasten_exit(UNREACHABLE);
    }
    let other = if error.is::<Abandoned>() { LOST } else { LOCAL_ERROR };
    error.downcast_ref().map_or(other, code_of)
}

/// At the exit the library waits for the answers to its releases, which would go far past a timeout.
#[expect(unsafe_code, reason = "only `_exit` cuts the handlers of `atexit` short")]
fn hasten_exit(code: u8) {
    thread::spawn(move || {
        thread::sleep(TIME_FOR_RELEASES);
        // SAFETY: It only ends the process, and all output has been flushed.
        unsafe { nix::libc::_exit(code.into()) }
    });
}

/// Writes one line to standard error, which may be closed.
pub fn warn(message: impl AsRef<str>) {
    let line = format!("dlock: {}\n", presentable(message.as_ref()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Makes a message fit to print: in this command's terms, with no URL and no control character.
pub fn presentable(message: &str) -> String {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(|it| it.to_string_lossy()).collect();
    escape(&name_options(&hide_urls(message, &arguments))).into_owned()
}

fn report_usage(error: &clap::Error) -> u8 {
    if !error.use_stderr() || error.kind() == DisplayHelpOnMissingArgumentOrSubcommand {
        let _ = error.print();
    } else {
        for line in error.to_string().lines() {
            let _ = writeln!(io::stderr(), "{}", presentable(line));
        }
    }
    if error.use_stderr() { USAGE } else { SUCCESS }
}

/// A URL in the wrong place is quoted as a bad value, a subcommand, a name or a program.
fn hide_urls(message: &str, arguments: &[impl AsRef<str>]) -> String {
    let values = arguments.iter().map(|argument| match argument.as_ref().split_once('=') {
        Some((option, value)) if option.starts_with('-') => value,
        _ => argument.as_ref(),
    });
    let may_hold_password = |value: &&str| {
        let has_login = value.rsplit_once('@').is_some_and(|(login, _)| login.contains(':'));
        has_login
            || value.to_lowercase().contains("password=")
            || value.split_once(":/").is_some_and(|(_, rest)| rest.len() > 1)
    };
    let mut urls: Vec<_> = values.filter(may_hold_password).collect();
    urls.sort_by_key(|url| std::cmp::Reverse(url.len()));
    urls.iter().fold(message.into(), |message, url| message.replace(url, "<URL>"))
}
