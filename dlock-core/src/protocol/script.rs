//! The Lua scripts, put together from their parts.

use std::sync::{Arc, LazyLock};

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

pub(crate) static LOCK: LazyLock<Arc<Script>> = LazyLock::new(|| {
    Script::new(&[
        lua!("format"),
        lua!("batch"),
        lua!("thin"),
        "if deferred then",
        lua!("report"),
        lua!("handoff"),
        // In a function of its own, where Lua finds the names above without a search.
        "if not is_done then (function()",
        lua!("entry"),
        lua!("store"),
        lua!("queue"),
        lua!("unqueued"),
        lua!("general"),
        "end)() end end",
        lua!("finish"),
    ])
});

pub(crate) static STATUS: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(&[lua!("format"), lua!("entry"), lua!("status")]));

pub(crate) static LATCH: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(&[lua!("format"), lua!("entry"), lua!("latch")]));

pub(crate) static ROSTER: LazyLock<Arc<Script>> =
    LazyLock::new(|| Script::new(&[lua!("format"), lua!("roster")]));

/// Wraps a user's script so that it runs only while a hold stands.
pub(crate) fn fenced(body: &str) -> Arc<Script> {
    // The body comes first, so that it sees none of our names and keeps its line numbers.
    let body = format!("local function body(KEYS, ARGV) {body}\nend");
    Script::new(&[&body, lua!("format"), lua!("entry"), lua!("fence")])
}

impl Script {
    fn new(parts: &[&str]) -> Arc<Self> {
        let source = parts.join("\n");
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
