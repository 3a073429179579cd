//! `cargo xtask package`: uses dlock as someone with no checkout would.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::server;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const FILES_OF_EVERY_PACKAGE: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];
const BACKENDS: [&str; 3] = ["redis-rs", "fred", "memory"];
const RUNTIMES: [&str; 2] = ["tokio", "async-std"];
const MISSING_FEATURE: &str = "dlock needs a backend feature";
/// The workspace's own, so that what it has built is not built again.
const PROFILE: &str = r#"
[profile.dev]
debug = "line-tables-only"
[profile.dev.package."*"]
debug = false
"#;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Package the crates, install the command, and run a lock from a new project
    Crates,
    /// Check every set of the facade's features
    Features,
}

pub fn run(shell: &Shell, only: Option<Part>) -> anyhow::Result<()> {
    let metadata = cmd!(shell, "cargo metadata --format-version 1 --no-deps").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    // Each of these builds happens once.
    let _whole = shell.push_env("CARGO_INCREMENTAL", "0");
    if only != Some(Part::Features) {
        check_crates(shell, &metadata)?;
    }
    if only != Some(Part::Crates) {
        check_features(shell, &metadata)?;
    }
    Ok(())
}

fn published(metadata: &Value) -> impl Iterator<Item = &Value> {
    metadata["packages"].as_array().into_iter().flatten().filter(|it| it["publish"].is_null())
}

fn check_crates(shell: &Shell, metadata: &Value) -> anyhow::Result<()> {
    let path = |key: &str| metadata[key].as_str().map(PathBuf::from).context("odd cargo metadata");
    let (checkout, target) = (path("workspace_root")?, path("target_directory")?);
    let names: Vec<_> = published(metadata).filter_map(|it| it["name"].as_str()).collect();
    let _server = shell.push_env("DLOCK_TEST_SERVER", server::find_or_install(shell)?);
    let _target = shell.push_env("CARGO_TARGET_DIR", &target);
    let scratch = shell.create_temp_dir()?;
    let outside = Outside { shell, checkout, target, scratch: scratch.path() };
    outside.package(&names)?;
    let command = outside.install()?;
    outside.consume("registry/consumer", &format!("version = {VERSION:?}"), &command)?;
    outside.consume("git-consumer", &format!("git = {:?}", outside.commit()?), &command)?;
    println!("{} crates work as packages and through git, and the command installs", names.len());
    Ok(())
}

struct Outside<'a> {
    shell: &'a Shell,
    checkout: PathBuf,
    target: PathBuf,
    scratch: &'a Path,
}

impl Outside<'_> {
    /// Unpacks the crates into a folder under which they stand in for those of crates.io.
    fn package(&self, names: &[&str]) -> anyhow::Result<()> {
        let (shell, registry) = (self.shell, self.shell.create_dir(self.scratch.join("registry"))?);
        let selection = names.iter().flat_map(|name| ["--package", name]);
        // Cargo's verification would build each crate apart. The later steps build them together.
        cmd!(shell, "cargo package --quiet --allow-dirty --no-verify {selection...}").run()?;
        let mut config = String::from("[patch.crates-io]\n");
        for name in names {
            let folder = format!("{name}-{VERSION}");
            let archive = self.target.join(format!("package/{folder}.crate"));
            cmd!(shell, "tar -xmzf {archive} -C {registry}").quiet().run()?;
            for file in FILES_OF_EVERY_PACKAGE {
                ensure!(registry.join(&folder).join(file).is_file(), "{name} lacks {file}");
            }
            config += &format!("{name}.path = {folder:?}\n");
        }
        Ok(shell.write_file(registry.join(".cargo/config.toml"), config + PROFILE)?)
    }

    fn install(&self) -> anyhow::Result<PathBuf> {
        let (shell, root) = (self.shell, self.scratch.join("installed"));
        let package = self.scratch.join(format!("registry/dlock-cli-{VERSION}"));
        let _inside = shell.push_dir(&package);
        cmd!(shell, "cargo install --quiet --debug --path . --root {root}").run()?;
        Ok(root.join("bin/dlock"))
    }

    /// Makes a repository of the working tree, committed or not, and returns its URL.
    fn commit(&self) -> anyhow::Result<String> {
        let (shell, repository) = (self.shell, self.scratch.join("dlock.git"));
        cmd!(shell, "git init --quiet --bare {repository}").run()?;
        let _repository = shell.push_env("GIT_DIR", &repository);
        let _tree = shell.push_env("GIT_WORK_TREE", &self.checkout);
        let _no_hooks_or_signing = shell.push_env("GIT_CONFIG_GLOBAL", "/dev/null");
        cmd!(shell, "git add --all").run()?;
        cmd!(shell, "git -c user.name=xtask -c user.email= commit --quiet -m Snapshot").run()?;
        Ok(format!("file://{}", repository.display()))
    }

    /// Runs a new project that has dlock from `source`.
    fn consume(&self, folder: &str, source: &str, command: &Path) -> anyhow::Result<()> {
        let shell = self.shell;
        let _inside = shell.push_dir(shell.create_dir(self.scratch.join(folder))?);
        let manifest = format!(
            r#"
            [package]
            name = "consumer"
            edition = "2024"
            [dependencies]
            dlock = {{ package = "dlock-rs", {source} }}
            dlock-testkit = {{ {source} }}
            tokio = {{ version = "1", features = ["macros", "rt"] }}
            [workspace]
            {PROFILE}"#
        );
        shell.write_file("Cargo.toml", manifest)?;
        shell.write_file("src/main.rs", include_str!("package/consumer.rs"))?;
        shell.copy_file(self.checkout.join("Cargo.lock"), "Cargo.lock")?;
        Ok(cmd!(shell, "cargo run --quiet -- {command}").run()?)
    }
}

/// Each subset builds, or else lacks a backend or a runtime and fails with that one error.
fn check_features(shell: &Shell, metadata: &Value) -> anyhow::Result<()> {
    let facade = published(metadata).find(|package| package["name"] == "dlock-rs");
    let all = facade.and_then(|facade| facade["features"].as_object()).context("no facade")?;
    let all: Vec<_> = all.keys().map(String::as_str).filter(|name| *name != "default").collect();
    let subsets = 1 << all.len();
    eprintln!("checking {subsets} sets of features");
    for subset in 0..subsets {
        let chosen = all.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1);
        let chosen: Vec<_> = chosen.map(|(_, feature)| *feature).collect();
        let is_whole =
            [&BACKENDS[..], &RUNTIMES].iter().all(|of| of.iter().any(|it| chosen.contains(it)));
        let features = chosen.join(",");
        let check = cmd!(shell, "cargo check --quiet --message-format short --package dlock-rs");
        let check = check.args(["--no-default-features", "--features", &features]);
        let output = check.ignore_status().output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let complaints: Vec<_> = log.lines().filter(|line| line.contains(".rs:")).collect();
        let is_right = match complaints[..] {
            [] => is_whole && output.status.success(),
            [only] => !is_whole && only.contains(MISSING_FEATURE),
            _ => false,
        };
        let expected = if is_whole { "a clean build" } else { "one error, for what is missing" };
        ensure!(is_right, "with the features [{features}], expected {expected}:\n{log}");
    }
    println!("{subsets} sets of features build, or name what is missing");
    Ok(())
}
