//! Gives each run a worker: a new process, or for Java the same warm one.

use std::cell::RefCell;
use std::process::Command;

use anyhow::{Context, Result};

use super::contender::Host;
use crate::process::Worker;
use crate::program::{self, GoWorker, JavaWorker, REDISSON_VERSION};
use crate::protocol::Request;

pub struct Workers {
    wrapper: String,
    java: Option<JavaWorker>,
    go: Option<GoWorker>,
    warm_jvm: RefCell<Option<Worker>>,
}

impl Host {
    pub fn missing_tool(self) -> Option<&'static str> {
        program::missing(match self {
            Self::Rust(_) => &[],
            Self::Java => JavaWorker::TOOLS,
            Self::Go => GoWorker::TOOLS,
        })
    }
}

impl Workers {
    pub fn build(hosts: &[Host], wrapper: &str) -> Result<Self> {
        let java = hosts.contains(&Host::Java).then(|| JavaWorker::build(REDISSON_VERSION));
        let go = hosts.contains(&Host::Go).then(GoWorker::build);
        Ok(Self {
            wrapper: wrapper.into(),
            java: java.transpose()?,
            go: go.transpose()?,
            warm_jvm: RefCell::default(),
        })
    }

    pub fn fresh(&self, host: Host, threads: usize) -> Result<Worker> {
        Worker::spawn(self.command(host, threads)?)
    }

    pub fn has_warm_jvm(&self) -> bool {
        self.warm_jvm.borrow().is_some()
    }

    /// A worker whose run fails is not used again.
    pub fn with_warm<T>(
        &self,
        host: Host,
        threads: usize,
        run: impl FnOnce(&Worker) -> Result<T>,
    ) -> Result<T> {
        if host != Host::Java {
            return run(&self.fresh(host, threads)?);
        }
        let jvm = self.warm_jvm.take().map_or_else(|| self.fresh(host, threads), Ok)?;
        let outcome = run(&jvm)?;
        jvm.ask::<()>(&Request::Disconnect)?;
        self.warm_jvm.replace(Some(jvm));
        Ok(outcome)
    }

    fn command(&self, host: Host, threads: usize) -> Result<Command> {
        match host {
            Host::Rust(executor) => program::rust_worker(executor, threads, &self.wrapper),
            Host::Java => self.java.as_ref().context("the Java worker is not built")?.command(),
            Host::Go => {
                Ok(self.go.as_ref().context("the Go worker is not built")?.command(threads))
            }
        }
    }
}
