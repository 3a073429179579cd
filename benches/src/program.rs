//! Builds the workers, and says how to start each.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::executor::Executor;

/// The release that is measured, and the first that interop checks.
pub const REDISSON_VERSION: &str = "4.8.0";

pub fn target_dir() -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.with_file_name("target")
}

fn shell_in(peer: &str) -> Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(peer));
    Ok(shell)
}

/// The first of the programs that is not on `PATH`.
pub fn missing<'a>(tools: &[&'a str]) -> Option<&'a str> {
    tools.iter().copied().find(|tool| which::which(tool).is_err())
}

/// This program in its role as a worker, inside `wrapper` if that is not empty.
pub fn rust_worker(executor: Executor, threads: usize, wrapper: &str) -> Result<Command> {
    let this = env::current_exe()?;
    let mut words = wrapper.split_whitespace().map(Path::new).chain([this.as_path()]);
    let mut command = Command::new(words.next().expect("there is at least this program"));
    command.args(words).args(["worker", &executor.to_string(), &threads.to_string()]);
    command.env("ASYNC_STD_THREAD_COUNT", threads.to_string());
    Ok(command)
}

pub struct JavaWorker {
    output: PathBuf,
}

impl JavaWorker {
    pub const TOOLS: &[&str] = &["java", "mvn"];

    pub fn build(redisson: &str) -> Result<Self> {
        eprintln!("Building the worker for Redisson {redisson}");
        let output = target_dir().join("peers").join(format!("redisson-{redisson}"));
        let shell = shell_in("java")?;
        let maven = cmd!(shell, "mvn --quiet --batch-mode compile dependency:copy-dependencies")
            .arg(format!("-Dredisson.version={redisson}"))
            .arg(format!("-Doutput={}", output.display()))
            .ignore_status()
            .output()?;
        ensure!(
            maven.status.success(),
            "Maven could not build the worker, which needs a JDK of version 17 or later:\n{}",
            String::from_utf8_lossy(&[maven.stdout, maven.stderr].concat())
        );
        Ok(Self { output })
    }

    pub fn command(&self) -> Result<Command> {
        let classes = env::join_paths(["classes", "dependency/*"].map(|at| self.output.join(at)))?;
        let mut command = Command::new("java");
        command.arg("-cp").arg(classes).arg("dlock.peer.Worker");
        Ok(command)
    }
}

pub struct GoWorker {
    binary: PathBuf,
}

impl GoWorker {
    pub const TOOLS: &[&str] = &["go"];

    pub fn build() -> Result<Self> {
        eprintln!("Building the worker for rueidislock and redsync");
        let binary = target_dir().join("peers/go-worker");
        let shell = shell_in("go")?;
        cmd!(shell, "go build -o {binary} .").quiet().run()?;
        Ok(Self { binary })
    }

    pub fn command(&self, threads: usize) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("GOMAXPROCS", threads.to_string());
        command
    }
}
