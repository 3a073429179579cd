//! The Lua scripts, put together from their parts.

use std::sync::{Arc, LazyLock};

use super::codes::{OpCode, Report, Shortcut};
use crate::backend::Command;

#[derive(Debug)]
pub(crate) struct Script {
    source: String,
    sha: String,
}

macro_rules! lua {
    ($part:literal) => {
        include_str!(concat!("lua/", $part, ".lua"))
    };
}

pub(crate) static LOCK: LazyLock<Arc<Script>> = LazyLock::new(|| Script::new(expand(lua!("lock"))));
pub(crate) static STATUS: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("status"))));
pub(crate) static LATCH: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("latch"))));
pub(crate) static EXPIRE: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("expire"))));
pub(crate) static SWEEP: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("sweep"))));
pub(crate) static TERM: LazyLock<Arc<Script>> = LazyLock::new(|| Script::new(expand(lua!("term"))));
pub(crate) static RECEIPT: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("receipt"))));
pub(crate) static INCARNATION: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("incarnation"))));
pub(crate) static ENLIST: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(expand(lua!("enlist"))));

/// Wraps a user's script so that it runs only while a hold stands.
pub(crate) fn fenced(body: &str) -> Arc<Script> {
    static FENCE: LazyLock<String> = LazyLock::new(|| expand(lua!("fence")));
    // The body comes first, so that it sees none of our names and keeps its line numbers.
    Script::new(format!("local function body(KEYS, ARGV) {body}\nend\n{}", *FENCE))
}

/// Replaces each line `--include NAME` by that part, since Redis has no `require`.
fn expand(source: &str) -> String {
    let expand_line = |line: &str| match line.trim().strip_prefix("--include ") {
        None => format!("{line}\n"),
        Some("shortcut codes") => Shortcut::lua() + "\n",
        Some("operation codes") => OpCode::lua() + "\n",
        Some("report codes") => Report::lua() + "\n",
        Some("batch") => lua!("batch").into(),
        Some("ending") => lua!("ending").into(),
        Some("control") => lua!("control").into(),
        Some("entry") => lua!("entry").into(),
        Some("expired") => lua!("expired").into(),
        Some("finish") => lua!("finish").into(),
        Some("format") => lua!("format").into(),
        Some("general") => lua!("general").into(),
        Some("handoff") => lua!("handoff").into(),
        Some("plain") => lua!("plain").into(),
        Some("queue") => lua!("queue").into(),
        Some("report") => lua!("report").into(),
        Some("store") => lua!("store").into(),
        Some("thin") => lua!("thin").into(),
        Some("unqueued") => lua!("unqueued").into(),
        Some(unknown) => unreachable!("no part of a script is named {unknown}"),
    };
    source.lines().map(expand_line).collect()
}

impl Script {
    fn new(source: String) -> Arc<Self> {
        Arc::new(Self { sha: sha1_smol::Sha1::from(&source).hexdigest(), source })
    }

    /// Starts a call with this many keys, and room for arguments of about this size.
    pub(crate) fn call(&self, keys: usize, bytes: usize) -> Command {
        Command::with_capacity("EVALSHA", keys + 10, bytes + 128).arg(&self.sha).number(keys as u64)
    }

    /// The same call for a server that does not have the script.
    pub(crate) fn with_source(&self, call: &Command) -> Command {
        call.arguments().skip(1).fold(Command::new("EVAL").arg(&self.source), Command::arg)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{self, Stdio};

    use super::*;

    #[test]
    #[ignore = "needs luacheck; `cargo xtask lint` runs it"]
    fn every_script_passes_luacheck() {
        let fence = fenced("return KEYS, ARGV");
        for script in [
            &*LOCK,
            &*STATUS,
            &*LATCH,
            &*TERM,
            &*RECEIPT,
            &*INCARNATION,
            &*ENLIST,
            &*EXPIRE,
            &*SWEEP,
            &fence,
        ] {
            // A script need not use every constant of a part that it shares with others.
            let unused = if Arc::ptr_eq(script, &LOCK) { "211/[A-Z_]+" } else { "211" };
            let options =
                format!("- --std lua51 --read-globals redis struct KEYS ARGV --ignore {unused}");
            let mut luacheck = process::Command::new("luacheck");
            let luacheck =
                luacheck.args(options.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut luacheck = luacheck.spawn().expect("luacheck is installed");
            luacheck.stdin.take().unwrap().write_all(script.source.as_bytes()).unwrap();
            let output = luacheck.wait_with_output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        }
    }
}
