//! A deployment and a directory in which to run `dlock`.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use dlock_testkit::{Deployment, Server, Topology, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_dlock");
/// Only a failure waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_until(what, PATIENCE, || Ok(is_so())).unwrap();
}

pub struct Site {
    pub urls: Vec<String>,
    deployment: Option<Deployment>,
    directory: TempDir,
}

impl Site {
    pub fn single() -> Self {
        Self::of(Deployment::start(Topology::Single).unwrap())
    }

    pub fn of(deployment: Deployment) -> Self {
        let site = Self::at(&deployment.urls().join(" "));
        Self { urls: deployment.urls(), deployment: Some(deployment), ..site }
    }

    pub fn at(url: &str) -> Self {
        Self { urls: vec![url.into()], deployment: None, directory: TempDir::new().unwrap() }
    }

    pub fn deployment(&self) -> &Deployment {
        self.deployment.as_ref().unwrap()
    }

    pub fn server(&self) -> &Server {
        &self.deployment().servers()[0]
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join(file)
    }

    /// All of it, so that no `DLOCK_` setting of the developer's gets in.
    pub fn environment(&self) -> [(&str, String); 2] {
        let programs = PathBuf::from(PROGRAM).with_file_name("");
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
        [("DLOCK_URL", self.urls.join(" ")), ("PATH", path)]
    }

    /// Starts a line of shell in the site's directory.
    pub fn start(&self, line: &str) -> Running {
        let logs = TempDir::new().unwrap();
        let log = |name| File::create(logs.path().join(name)).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", line]).env_clear().envs(self.environment()).current_dir(self.path(""));
        let child = shell.stdin(Stdio::null()).stdout(log("out")).stderr(log("err")).spawn();
        Running { child: child.unwrap(), logs }
    }

    #[track_caller]
    pub fn sh(&self, line: &str) -> Outcome {
        self.start(line).finish()
    }

    /// Starts `dlock run`, and returns once it runs its command, which lasts until it is signalled.
    #[track_caller]
    pub fn hold(&self, arguments: &str) -> Running {
        let running = self.queue(arguments);
        running.await_start();
        running
    }

    /// Restarts the first server from a snapshot that shows recent use, so that it grants nothing
    /// for `horizon`.
    #[track_caller]
    pub fn pause_grants(&self, horizon: &str) {
        let holder = self.hold(&format!("--horizon {horizon} earlier"));
        eventually("a term", || !self.server().keys("dlock:term").unwrap().is_empty());
        holder.stop();
        self.server().query::<()>(&["SAVE"]).unwrap();
        self.server().restart().unwrap();
    }

    pub fn queue(&self, arguments: &str) -> Running {
        self.start(&format!("exec dlock run {arguments} -c 'echo started; exec sleep 600'"))
    }

    #[track_caller]
    pub fn status(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("dlock show --json {arguments}")).exits(0).out)
            .unwrap()
    }

    #[track_caller]
    pub fn count(&self, name: &str, role: &str) -> usize {
        self.status(name)[role].as_array().unwrap().len()
    }

    #[track_caller]
    pub fn await_waiters(&self, name: &str, waiters: usize) {
        eventually("the waiters", || self.count(name, "waiters") == waiters);
    }

    /// The process whose id a script has written to this file.
    #[track_caller]
    pub fn process(&self, file: &str) -> Process {
        let read = || fs::read_to_string(self.path(file)).unwrap_or_default();
        eventually(file, || read().ends_with('\n'));
        Process(read().trim().parse().unwrap())
    }
}

pub struct Process(u32);

impl Process {
    fn state(&self) -> Option<char> {
        let ps = Command::new("ps").args(["-o", "stat=", "-p", &self.0.to_string()]).output();
        String::from_utf8(ps.unwrap().stdout).unwrap().trim().chars().next()
    }

    pub fn is_alive(&self) -> bool {
        self.state().is_some_and(|state| state != 'Z')
    }

    pub fn is_stopped(&self) -> bool {
        self.state() == Some('T')
    }
}

pub struct Running {
    child: Child,
    logs: TempDir,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn has_started(&self) -> bool {
        self.log("out").contains("started")
    }

    #[track_caller]
    pub fn await_start(&self) {
        eventually("the command's start", || self.has_started() || !self.log("err").is_empty());
        assert!(self.has_started(), "{}", self.log("err"));
    }

    #[track_caller]
    pub fn stop(self) {
        self.signal(Signal::SIGTERM);
        self.finish().exits(143);
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        eventually("the end of dlock", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Outcome {
            code,
            is_by_signal: status.signal().is_some(),
            out: self.log("out"),
            err: self.log("err"),
        }
    }

    fn log(&self, name: &str) -> String {
        fs::read_to_string(self.logs.path().join(name)).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub is_by_signal: bool,
    pub out: String,
    pub err: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    /// Exactly this on standard output, and nothing on standard error.
    #[track_caller]
    pub fn prints(self, out: &str) -> Self {
        assert_eq!((&*self.out, &*self.err), (out, ""), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn mentions(self, text: &str) -> Self {
        assert!(self.out.contains(text) || self.err.contains(text), "no {text:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn omits(self, text: &str) -> Self {
        assert!(!self.out.contains(text) && !self.err.contains(text), "{text:?} in {self:#?}");
        self
    }
}
