//! Builds the client against the previous release, which is taken from this repository's history.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// dlock 0.1.0, which knows nothing of terms.
const COMMIT: &str = "292003f";

/// Its profile is the workspace's, so a dependency with the same features is not compiled again.
const MANIFEST: &str = r#"
[package]
name = "previous-client"
edition = "2024"

[dependencies]
dlock = { package = "dlock-rs", path = "../release/dlock" }

[profile.dev]
debug = false

[workspace]
"#;

const MAIN: &str = "
mod client;

fn main() -> dlock::Result<()> {
    client::serve(&std::env::args().skip(1).collect::<Vec<_>>())
}
";

/// Returns the program's path.
pub fn previous_client() -> Result<PathBuf> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let own = env::current_exe()?.canonicalize()?;
    let target = own.ancestors().nth(2).context("this program is not in a target directory")?;
    let home = target.join(format!("dlock-{COMMIT}"));
    let (archive, release, package) =
        (home.join("release.tar"), home.join("release"), home.join("client"));
    fs::create_dir_all(&release)?;
    fs::create_dir_all(package.join("src"))?;

    run(Command::new("git").current_dir(&repository).args(["archive", COMMIT, "-o"]).arg(&archive))
        .context("the previous release is not in this clone; is it a shallow one?")?;
    run(Command::new("tar").current_dir(&release).arg("-xf").arg(&archive))?;
    fs::copy(repository.join("Cargo.lock"), package.join("Cargo.lock"))?;
    let client = include_str!("client.rs");
    for (file, text) in [("Cargo.toml", MANIFEST), ("src/main.rs", MAIN), ("src/client.rs", client)]
    {
        fs::write(package.join(file), text)?;
    }
    let mut cargo = Command::new(env!("CARGO"));
    run(cargo.current_dir(&package).args(["build", "--quiet", "--target-dir"]).arg(target))?;
    Ok(target.join("debug/previous-client"))
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed");
    Ok(())
}
