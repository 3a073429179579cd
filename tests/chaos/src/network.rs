//! A network of the run's own, in which any processes can be cut off from any others.
//!
//! Everything listens on one loopback address, so an address does not say who is calling. Each
//! process therefore runs in a group of its own. The kernel's packet filter marks a connection with
//! the group that opened it, and drops its packets, both ways, by that mark and the port called.

use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

use anyhow::{Context, ensure};

/// Names the namespace that this program has left.
const OUTSIDE_VARIABLE: &str = "DLOCK_CHAOS_OUTER_NETWORK";
const NEEDS: &str = "partitions need Linux, root, and the programs unshare, ip and nft \
    (packages util-linux, iproute2 and nftables); --faults can choose a run without them";
/// The groups that can be cut off, which take in every port that the testkit picks.
const GROUPS: std::ops::Range<u32> = 10_000..22_000;

/// Proof that this process is in a network namespace of its own, with nothing but loopback.
#[derive(Clone, Copy)]
pub struct Network(());

/// A process, as the packet filter knows it.
pub struct Host {
    pub group: u32,
    /// The ports at which others reach it.
    pub ports: Vec<u16>,
}

/// Heals when it is dropped.
#[must_use]
pub struct Partition {
    table: String,
}

impl Network {
    /// Starts this program again in a new namespace, and returns only there.
    pub fn enter() -> anyhow::Result<Self> {
        Self::try_to_enter().context(NEEDS)
    }

    fn try_to_enter() -> anyhow::Result<Self> {
        let present = fs::read_link("/proc/self/ns/net")?;
        let Some(outside) = env::var_os(OUTSIDE_VARIABLE) else {
            ensure!(rustix::process::geteuid().is_root(), "this user is not root");
            // Once this process has become `unshare`, it cannot explain a refusal.
            execute("unshare", &["--net", "true"], "")?;
            let mut again = Command::new("unshare");
            again.arg("--net").arg(env::current_exe()?).args(env::args_os().skip(1));
            return Err(again.env(OUTSIDE_VARIABLE, present).exec().into());
        };
        let links = execute("ip", &["-oneline", "link", "show", "up"], "")?;
        ensure!(present != outside && links.is_empty(), "this network namespace is not a new one");
        execute("ip", &["link", "set", "lo", "up"], "")?;
        // nft does not take a group for a mark, except through a map.
        let marks = set_of(GROUPS.map(|group| format!("{group} : {group}")));
        let rule = format!("ct state new ct mark set meta skgid map {marks}");
        filter(&table_of("marks", "output", &rule))?;
        Ok(Self(()))
    }

    /// Silently drops every packet between the two sides. Each side needs a host with a port.
    pub fn partition(self, left: &[Host], right: &[Host]) -> anyhow::Result<Partition> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let table = format!("partition{}", COUNT.fetch_add(1, Relaxed));
        let mut rules = String::new();
        for (callers, called) in [(left, right), (right, left)] {
            let groups = set_of(callers.iter().map(|host| host.group));
            let ports = set_of(called.iter().flat_map(|host| &host.ports));
            writeln!(rules, "ct mark {groups} tcp dport {ports} drop")?;
            writeln!(rules, "ct mark {groups} tcp sport {ports} drop")?;
        }
        filter(&table_of(&table, "input", &rules))?;
        Ok(Partition { table })
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        if let Err(error) = filter(&format!("delete table ip {}", self.table)) {
            eprintln!("a partition did not heal: {error:#}");
        }
    }
}

fn table_of(name: &str, hook: &str, rules: &str) -> String {
    format!(
        "table ip {name} {{\nchain {hook} {{\ntype filter hook {hook} priority 0\n{rules}\n}}\n}}"
    )
}

fn set_of(members: impl Iterator<Item: ToString>) -> String {
    format!("{{ {} }}", members.map(|it| it.to_string()).collect::<Vec<_>>().join(", "))
}

fn filter(script: &str) -> anyhow::Result<()> {
    execute("nft", &["--file", "-"], &format!("{script}\n")).map(drop)
}

/// Returns what the program printed.
fn execute(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<Vec<u8>> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    child.stdin.take().expect("the input is piped").write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", complaint.trim());
    Ok(output.stdout)
}
