//! Fetches the other libraries, and starts a worker for each.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use dlock_benches::Executor;
use dlock_benches::process::Worker;
use dlock_benches::program::{self, GoWorker};
use dlock_benches::protocol::{Connect, Library};
use dlock_benches::servers::Servers;
use xshell::{Shell, cmd};

pub struct Peers {
    go: GoWorker,
}

fn source(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(file)
}

fn packages(language: &str) -> PathBuf {
    program::target_dir().join("peers").join(language)
}

impl Peers {
    pub fn fetch() -> Result<Self> {
        if let Some(tool) = program::missing(&["python3", "node", "npm", "go"]) {
            bail!(
                "`{tool}` is not on PATH: plain locks need Python with pip, Node with npm, and Go"
            );
        }
        eprintln!("Fetching redis-py and node-redlock");
        let (shell, python, node) = (Shell::new()?, packages("python"), packages("node"));
        let requirements = source("python/requirements.txt");
        cmd!(shell, "python3 -m pip install --upgrade --target {python} -r {requirements}")
            .args(["--quiet", "--quiet", "--disable-pip-version-check"])
            .quiet()
            .run()?;
        fs::copy(source("node/package.json"), shell.create_dir(&node)?.join("package.json"))?;
        cmd!(shell, "npm install --prefix {node} --loglevel=error --no-audit --ignore-scripts")
            .ignore_stdout()
            .quiet()
            .run()?;
        Ok(Self { go: GoWorker::build()? })
    }

    /// With no `retry_ms`, a library polls at its default pace.
    pub fn start(
        &self,
        library: Library,
        servers: &Servers,
        retry_ms: Option<u64>,
    ) -> Result<Worker> {
        let script = |program, file, (variable, path): (&str, PathBuf)| {
            let mut command = Command::new(program);
            command.arg(source(file)).env(variable, path);
            command
        };
        let worker = Worker::spawn(match library {
            Library::RedisPy => {
                script("python3", "python/worker.py", ("PYTHONPATH", packages("python")))
            }
            Library::NodeRedlock => {
                script("node", "node/worker.js", ("NODE_PATH", packages("node/node_modules")))
            }
            Library::Redsync => self.go.command(1),
            _ => program::rust_worker(Executor::Tokio, 1, "")?,
        })?;
        worker.connect(Connect { retry_ms, ..servers.connection(library, 1) })?;
        Ok(worker)
    }
}
