//! Builds one of the workspace's programs.

use std::env;
use std::path::PathBuf;

use xshell::{Shell, cmd};

#[derive(Clone, Copy)]
pub enum Build<'a> {
    /// This package alone, with these options for Cargo.
    Package(&'a str, &'a [&'a str]),
    /// With the features of `cargo xtask test`, so that nothing is compiled again after it.
    LikeTests,
}

/// Returns the program's path.
pub fn program(
    shell: &Shell,
    name: &str,
    build: Build<'_>,
    release: bool,
) -> anyhow::Result<PathBuf> {
    let (profile, folder) = if release { ("release", "release") } else { ("dev", "debug") };
    let selection = match build {
        Build::Package(package, options) => [&["--package", package], options].concat(),
        // With a test among its targets, Cargo picks the features that it does for the tests.
        Build::LikeTests => vec!["--workspace", "--all-features", "--test=arguments"],
    };
    cmd!(shell, "cargo build --profile={profile} --bin={name} {selection...}").quiet().run()?;
    Ok(env::current_exe()?.with_file_name("..").join(folder).join(name))
}
