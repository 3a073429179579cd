//! `cargo xtask test`: every test of the workspace, with the conformance suite as a matrix.

use std::{
    collections::BTreeMap,
    fmt,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    thread::available_parallelism,
};

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::server;

// Listed here and not asked of the suite, so that one that it forgets is noticed.
const CELLS: [&str; 6] = [
    "redis-rs/tokio",
    "redis-rs/async-std",
    "fred/tokio",
    "fred/async-std",
    "memory/tokio",
    "memory/async-std",
];
const TOPOLOGIES: [&str; 5] = ["single", "replicated", "sentinel", "cluster", "quorum"];
/// Tests with real servers mostly sleep, so one for each core would leave a small machine idle.
const FEWEST_THREADS: usize = 6;

/// With a cell, a topology or a filter, only the conformance suite runs.
#[derive(clap::Args)]
pub struct Options {
    /// The redis-server or valkey-server to test on
    #[arg(long, value_name = "PATH")]
    server: Option<PathBuf>,
    /// Run the conformance suite on this backend and runtime only
    #[arg(long, value_name = "BACKEND/RUNTIME", value_parser = CELLS)]
    cell: Option<String>,
    /// Run the conformance suite on this topology only
    #[arg(long, value_parser = TOPOLOGIES)]
    topology: Option<String>,
    /// Run the conformance suite in a release build, where some races only show
    #[arg(long)]
    release: bool,
    /// Run only the conformance tests whose names contain this
    filter: Option<String>,
}

impl Options {
    fn is_selection(&self) -> bool {
        self.release || self.cell.is_some() || self.topology.is_some() || self.filter.is_some()
    }

    fn includes(&self, (cell, topology): Square) -> bool {
        self.cell.as_ref().is_none_or(|chosen| chosen == cell)
            && self.topology.as_ref().is_none_or(|chosen| chosen == topology)
    }

    fn cargo_arguments(&self) -> Vec<String> {
        if !self.is_selection() {
            return Vec::new();
        }
        let left_out = squares().filter(|square| !self.includes(*square));
        let skips = left_out.map(|square| format!("--skip={}", name_prefix(square)));
        let suite = ["--test", "conformance", "--"].map(String::from);
        suite.into_iter().chain(skips).chain(self.filter.clone()).collect()
    }
}

pub fn run(shell: &Shell, options: &Options) -> anyhow::Result<()> {
    let server = match &options.server {
        Some(path) => which::which(path).with_context(|| format!("{path:?} is no program"))?,
        None => server::find_or_install(shell)?,
    };
    ensure!(squares().any(|it| options.includes(it)), "that cell does not have that topology");
    let version = cmd!(shell, "{server} --version").read()?;
    // In a debug build always the same packages and features, so that nothing is compiled twice.
    let packages: &[&str] = match options.release {
        true => &["--release", "--package", "dlock-conformance"],
        false => &["--workspace", "--all-features"],
    };
    let mut cargo: Command = cmd!(shell, "cargo test {packages...} --no-fail-fast")
        .args(options.cargo_arguments())
        .env("DLOCK_TEST_SERVER", &server)
        // Resolving one backtrace takes long enough to cost the tests beside it their leases.
        .env("RUST_BACKTRACE", "0")
        .env("RUST_TEST_THREADS", FEWEST_THREADS.max(available_parallelism()?.get()).to_string())
        .into();
    let mut cargo = cargo.stdout(Stdio::piped()).spawn()?;

    let mut matrix = Matrix::default();
    for line in BufReader::new(cargo.stdout.take().context("its output is piped")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match matrix.record(&line) {
            Some((_, Verdict::Passed)) => {}
            // There, every test that needs a real server is ignored.
            Some(((cell, _), Verdict::Ignored)) if is_in_memory(cell) => {}
            _ => println!("{line}"),
        }
    }
    let status = cargo.wait()?;
    println!("Conformance on {version}\n\n{matrix}");

    ensure!(status.success(), "some tests failed");
    let (ran, empty): (Vec<_>, Vec<_>) =
        squares().filter(|it| options.includes(*it)).partition(|it| matrix.has_passes(*it));
    // A filter may well pick tests that do not apply everywhere.
    let is_complete = if options.filter.is_some() { !ran.is_empty() } else { empty.is_empty() };
    ensure!(is_complete, "no conformance test ran for {empty:?}");
    Ok(())
}

/// A cell and a topology.
type Square = (&'static str, &'static str);

fn squares() -> impl Iterator<Item = Square> {
    let all = CELLS.into_iter().flat_map(|cell| TOPOLOGIES.map(|topology| (cell, topology)));
    all.filter(|(cell, topology)| !is_in_memory(cell) || *topology == "single")
}

fn is_in_memory(cell: &str) -> bool {
    cell.starts_with("memory/")
}

fn name_prefix((cell, topology): Square) -> String {
    format!("{topology}::{}::", cell.replace('/', "::"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Passed,
    Failed,
    Ignored,
}

#[derive(Default)]
struct Matrix(BTreeMap<(Square, Verdict), usize>);

impl Matrix {
    /// Counts `line` if it is the verdict on a conformance test.
    fn record(&mut self, line: &str) -> Option<(Square, Verdict)> {
        let (name, verdict) = line.strip_prefix("test ")?.split_once(" ... ")?;
        let square = squares().find(|square| name.starts_with(&name_prefix(*square)))?;
        let verdict = match verdict {
            "ok" => Verdict::Passed,
            "ignored" => Verdict::Ignored,
            _ => Verdict::Failed,
        };
        *self.0.entry((square, verdict)).or_default() += 1;
        Some((square, verdict))
    }

    fn has_passes(&self, square: Square) -> bool {
        self.0.contains_key(&(square, Verdict::Passed))
    }

    fn summary(&self, square: Square) -> String {
        let words =
            [(Verdict::Passed, "ok"), (Verdict::Failed, "FAILED"), (Verdict::Ignored, "ignored")];
        let count = |(verdict, word)| Some(format!("{} {word}", self.0.get(&(square, verdict))?));
        let counts: Vec<_> = words.into_iter().filter_map(count).collect();
        if counts.is_empty() { "-".into() } else { counts.join(", ") }
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths = squares().map(|square| self.summary(square).len().max(square.1.len()));
        let width = widths.max().unwrap_or_default();
        let mut row = |title: &str, columns: [String; TOPOLOGIES.len()]| {
            let columns = columns.map(|column| format!("{column:width$}")).join("  ");
            writeln!(f, "{title:20}{}", columns.trim_end())
        };
        row("", TOPOLOGIES.map(String::from))?;
        CELLS
            .into_iter()
            .try_for_each(|cell| row(cell, TOPOLOGIES.map(|it| self.summary((cell, it)))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_conformance_verdicts_are_counted() {
        let mut matrix = Matrix::default();
        for line in [
            "test cluster::fred::tokio::mutex::a   ... ok",
            "test cluster::fred::tokio::mutex::bc  ... FAILED",
            "test quorum::fred::tokio::mutex::a    ... ignored",
            "test cluster::tests::a_unit_test ... ok",
            "test result: ok. 1 passed",
        ] {
            matrix.record(line);
        }
        assert_eq!(matrix.summary(("fred/tokio", "cluster")), "1 ok, 1 FAILED");
        assert_eq!(squares().filter(|square| matrix.has_passes(*square)).count(), 1);
    }
}
