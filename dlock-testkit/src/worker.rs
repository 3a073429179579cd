use std::{
    io::{BufRead, BufReader, Write},
    process::{ChildStdin, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::Signal;

use crate::{Error, Result, process::Process, wait::wait_for};

/// A process to talk to in lines, pause and kill. It is killed on drop, or when this process dies.
///
/// ```
/// # use std::{process::Command, time::Duration};
/// let worker = dlock_testkit::Worker::spawn(&mut Command::new("cat"))?;
/// worker.write_line("hello")?;
/// assert_eq!(worker.read_line(Duration::from_secs(5))?, "hello");
/// # Ok::<(), dlock_testkit::Error>(())
/// ```
#[derive(Debug)]
pub struct Worker {
    process: Mutex<Process>,
    input: Mutex<Option<ChildStdin>>,
    output: Mutex<Receiver<String>>,
}

impl Worker {
    /// Starts `command` with its standard input and output piped to this handle.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut process =
            Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()), None)?;
        let input = process.child.stdin.take();
        let stdout = BufReader::new(process.child.stdout.take().expect("stdout is piped"));
        let (lines, output) = mpsc::channel();
        thread::spawn(move || {
            stdout
                .split(b'\n')
                .map_while(Result::ok)
                .try_for_each(|line| lines.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { process: process.into(), input: input.into(), output: output.into() })
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.process.lock().child.id()
    }

    /// The next line of output. Fails if none comes within `limit`, or if the output has ended.
    pub fn read_line(&self, limit: Duration) -> Result<String> {
        self.output.lock().recv_timeout(limit).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                Error::TimedOut { what: "a line from the worker".into(), limit, cause: None }
            }
            RecvTimeoutError::Disconnected => Error::invalid("the worker's output has ended"),
        })
    }

    /// Sends `line` and a line break to the worker's input.
    pub fn write_line(&self, line: &str) -> Result<()> {
        let mut input = self.input.lock();
        let input = input.as_mut().ok_or_else(|| Error::invalid("the worker's input is closed"))?;
        Ok(input.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Ends the worker's input.
    pub fn close_input(&self) {
        *self.input.lock() = None;
    }

    /// Freezes the worker with SIGSTOP, and returns once it has stopped.
    pub fn pause(&self) -> Result<()> {
        self.process.lock().pause()
    }

    /// Lets a paused worker go on.
    pub fn resume(&self) -> Result<()> {
        self.process.lock().resume()
    }

    /// Sends SIGTERM, and does not wait for the effect.
    pub fn terminate(&self) -> Result<()> {
        self.process.lock().signal(Signal::TERM).map(drop)
    }

    /// Sends SIGKILL to the worker alone, as a crash would, and returns once it is gone.
    /// Processes that it started live on until the handle is dropped.
    pub fn kill(&self) -> Result<()> {
        let child = &mut self.process.lock().child;
        child.kill()?;
        child.wait()?;
        Ok(())
    }

    /// Waits at most `limit` for the worker to exit.
    pub fn wait(&self, limit: Duration) -> Result<ExitStatus> {
        wait_for("the worker to exit", limit, || Ok(self.process.lock().child.try_wait()?))
    }
}
