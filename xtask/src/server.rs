//! `cargo xtask server`: finds a Redis or Valkey server, or installs one.
//!
//! Progress goes to standard error, so that standard output is only the path.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use xshell::{Shell, cmd};

const PROGRAMS: [&str; 2] = ["redis-server", "valkey-server"];
const CONDA_CLIENTS: [&str; 3] = ["micromamba", "mamba", "conda"];
const DEFAULT_SPEC: &str = "redis-server";
const DEBIAN_FOLDER: &str = "debian";

/// Prints the path of the server for a conda-forge `spec`, or of the default one.
pub fn run(shell: &Shell, spec: Option<&str>) -> anyhow::Result<()> {
    let server = spec.map_or_else(|| find_or_install(shell), |spec| from_conda(shell, spec))?;
    println!("{}", server.display());
    Ok(())
}

/// The server that `DLOCK_TEST_SERVER` names, one on `PATH`, an earlier install, or a new one.
pub fn find_or_install(shell: &Shell) -> anyhow::Result<PathBuf> {
    if let Some(chosen) = shell.var_os("DLOCK_TEST_SERVER").filter(|path| !path.is_empty()) {
        return which::which(&chosen)
            .with_context(|| format!("DLOCK_TEST_SERVER is {chosen:?}, which is no program"));
    }
    let earlier = [folder(shell, DEFAULT_SPEC)?, folder(shell, DEBIAN_FOLDER)?];
    let found = on_path(shell, &PROGRAMS)
        .or_else(|| earlier.iter().find_map(|prefix| server_in(shell, prefix).ok()));
    found.map_or_else(|| install(shell), Ok)
}

/// The server of a conda-forge package, such as `redis-server=6.2` or `valkey-server`.
/// It is installed under `target/servers` the first time.
pub fn from_conda(shell: &Shell, spec: &str) -> anyhow::Result<PathBuf> {
    ensure!(
        PROGRAMS.iter().any(|program| spec.starts_with(program)),
        "{spec:?} is no server package: try redis-server=6.2 or valkey-server"
    );
    let prefix = folder(shell, spec)?;
    if let Ok(server) = server_in(shell, &prefix) {
        return Ok(server);
    }
    let conda = on_path(shell, &CONDA_CLIENTS)
        .with_context(|| format!("installing {spec} needs micromamba, mamba or conda on PATH"))?;
    eprintln!("Installing {spec} from conda-forge into {}", prefix.display());
    shell.remove_path(&prefix)?;
    let channel = ["--override-channels", "--channel", "conda-forge"];
    cmd!(shell, "{conda} create --yes --quiet --prefix {prefix} {channel...} {spec}").read()?;
    server_in(shell, &prefix)
}

fn install(shell: &Shell) -> anyhow::Result<PathBuf> {
    type Installer = fn(&Shell) -> anyhow::Result<PathBuf>;
    let installers: [(&[&str], Installer); 3] = [
        (&CONDA_CLIENTS, |shell| from_conda(shell, DEFAULT_SPEC)),
        (&["apt-get"], from_debian),
        (&["brew"], from_homebrew),
    ];
    eprintln!("Found neither redis-server nor valkey-server on PATH");
    for (_, installer) in installers.iter().filter(|(tools, _)| on_path(shell, tools).is_some()) {
        match installer(shell) {
            Ok(server) => return Ok(server),
            Err(error) => eprintln!("That failed: {error:#}"),
        }
    }
    let advice = manual_step(shell);
    bail!("could not install a Redis or Valkey server. Run this, then try again:\n\n    {advice}")
}

/// Unpacks the package, and the libraries that the system lacks, which needs no root.
fn from_debian(shell: &Shell) -> anyhow::Result<PathBuf> {
    let prefix = folder(shell, DEBIAN_FOLDER)?;
    eprintln!("Unpacking the system's redis-server package into {}", prefix.display());
    shell.remove_path(&prefix)?;
    let scratch = shell.create_temp_dir()?;
    let archives = shell.create_dir(scratch.path().join("archives"))?;
    let _in_archives = shell.push_dir(&archives);
    if download_debs(shell, &[]).is_err() {
        eprintln!("The package lists are missing or old: fetching a private copy");
        let scratch = scratch.path();
        shell.create_dir(scratch.join("lists/partial"))?;
        let private = [
            format!("-oDir::State::Lists={}/lists", scratch.display()),
            format!("-oDir::Cache={}", scratch.display()),
        ];
        let options = &private;
        cmd!(shell, "apt-get -qq {options...} update").read()?;
        download_debs(shell, options)?;
    }
    let root = shell.create_dir(prefix.join("root"))?;
    for archive in shell.read_dir(&archives)?.iter().filter(|path| path.is_file()) {
        cmd!(shell, "dpkg-deb --extract {archive} {root}").read()?;
    }
    let launcher = prefix.join("bin/redis-server");
    shell.write_file(&launcher, DEBIAN_LAUNCHER)?;
    cmd!(shell, "chmod +x {launcher}").read()?;
    server_in(shell, &prefix)
}

/// Runs the unpacked server with the unpacked libraries.
const DEBIAN_LAUNCHER: &str = r#"#!/bin/sh
root="${0%/*}/../root"
for libraries in "$root"/usr/lib/*-linux-* "$root"/lib/*-linux-*; do
    export LD_LIBRARY_PATH="$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
done
exec "$root/usr/bin/redis-server" "$@"
"#;

fn download_debs(shell: &Shell, options: &[String]) -> anyhow::Result<()> {
    // The program itself is in redis-tools; redis-server holds a link to it.
    let wanted = ["redis-server", "redis-tools"];
    let flags = ["--simulate", "--reinstall", "--no-install-recommends"];
    let plan = cmd!(shell, "apt-get {options...} install {flags...} {wanted...}").read()?;
    let packages = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    cmd!(shell, "apt-get -qq {options...} download {packages...}").read()?;
    Ok(())
}

fn from_homebrew(shell: &Shell) -> anyhow::Result<PathBuf> {
    eprintln!("Running `brew install redis`, which starts no service");
    cmd!(shell, "brew install --quiet redis").read()?;
    server_in(shell, Path::new(&cmd!(shell, "brew --prefix redis").read()?))
}

fn manual_step(shell: &Shell) -> &'static str {
    let commands = [
        ("apt-get", "sudo apt-get update && sudo apt-get install redis-server"),
        ("dnf", "sudo dnf install valkey"),
        ("pacman", "sudo pacman -S valkey"),
        ("zypper", "sudo zypper install redis"),
        ("apk", "sudo apk add redis"),
        ("brew", "brew install redis"),
    ];
    let known = commands.into_iter().find(|(tool, _)| on_path(shell, &[tool]).is_some());
    known.map_or("export DLOCK_TEST_SERVER=/path/to/redis-server", |(_, command)| command)
}

fn on_path(shell: &Shell, programs: &[&str]) -> Option<PathBuf> {
    let find = |program| which::which_in(program, shell.var_os("PATH"), shell.current_dir()).ok();
    programs.iter().find_map(find)
}

/// The server installed under `prefix`, if it runs: an interrupted install may not.
fn server_in(shell: &Shell, prefix: &Path) -> anyhow::Result<PathBuf> {
    let mut candidates = PROGRAMS.iter().map(|program| prefix.join("bin").join(program));
    let server = candidates
        .rfind(|path| path.exists())
        .with_context(|| format!("{} holds no server", prefix.display()))?;
    cmd!(shell, "{server} --version").read()?;
    Ok(server)
}

fn folder(shell: &Shell, spec: &str) -> anyhow::Result<PathBuf> {
    let name = spec.replace('<', "-below-").replace('>', "-above-");
    let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '.', "-");
    Ok(fs::canonicalize(shell.current_dir())?.join("target/servers").join(name))
}
