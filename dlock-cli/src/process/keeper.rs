//! A second process that ends the command when the wrapper cannot, being killed or stopped.
//!
//! It reads orders from a pipe. If the pipe closes it ends the group, and if the deadline passes
//! with no later one ordered it kills the group.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, slice};

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{self, Pid};

use super::Moment;
use super::group::Group;

/// Its name in `ps`, chosen so that killing every `dlock` by name spares it.
const NAME: &str = "lock-keeper";
/// A sleep does not count the time for which the machine is suspended.
const LONGEST_SLEEP_MS: u128 = 500;

// An order is one of these bytes, and then a number.
const GROUP: u8 = b'g';
const GRACE_MS: u8 = b'p';
const DEADLINE: u8 = b'd';
const DISMISS: u8 = b'x';
type Order = [u8; 9];

/// The wrapper's end. Dropping it dismisses the keeper, which then ends nothing.
pub struct Keeper {
    process: Child,
    orders: PipeWriter,
}

impl Keeper {
    pub fn start(grace: Duration, deadline: Moment) -> io::Result<Self> {
        let (input, orders) = io::pipe()?;
        send(&orders, GRACE_MS, grace.as_millis() as u64)?;
        send(&orders, DEADLINE, deadline.0)?;
        let mut command = Command::new(own_program()?);
        // In a group of its own, it is spared whatever the wrapper's job is sent.
        command.arg0(NAME).process_group(0).stdin(input).stdout(Stdio::null());
        Ok(Self { process: command.stderr(Stdio::null()).spawn()?, orders })
    }

    /// For the command's process to call before it executes anything, so that there is no moment
    /// at which it runs unknown to the keeper. It only makes two system calls.
    pub fn enrolment(&self) -> io::Result<impl Fn() -> io::Result<()> + use<>> {
        let orders = self.orders.try_clone()?;
        Ok(move || send(&orders, GROUP, std::process::id().into()))
    }

    pub fn postpone(&self, deadline: Moment) {
        // If the keeper is gone, the wrapper still does its own part.
        let _ = send(&self.orders, DEADLINE, deadline.0);
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if send(&self.orders, DISMISS, 0).is_ok() {
            let _ = self.process.wait();
        }
    }
}

fn send(mut orders: &PipeWriter, kind: u8, number: u64) -> io::Result<()> {
    let mut order: Order = [kind; 9];
    order[1..].copy_from_slice(&number.to_ne_bytes());
    orders.write_all(&order)
}

/// On Linux this finds the program even if an upgrade replaced it during the wait for the lock.
fn own_program() -> io::Result<PathBuf> {
    let running = Path::new("/proc/self/exe");
    if running.exists() { Ok(running.into()) } else { env::current_exe() }
}

pub fn is_this_process() -> bool {
    env::args_os().next().is_some_and(|name| name == NAME)
}

pub fn serve() -> ExitCode {
    let (mut group, mut grace, mut deadline) = (None, Duration::ZERO, Moment(u64::MAX));
    let input = io::stdin();
    loop {
        let mut readable = PollFd::new(input.as_fd(), PollFlags::POLLIN);
        let sleep_ms = deadline.remaining().as_millis().min(LONGEST_SLEEP_MS) as u16;
        if poll(slice::from_mut(&mut readable), group.map(|_| sleep_ms)) != Ok(1) {
            if group.is_some() && deadline.remaining().is_zero() {
                break;
            }
            continue;
        }
        // A pipe delivers so short a write whole.
        let mut order = Order::default();
        if unistd::read(&input, &mut order) != Ok(order.len()) {
            break;
        }
        let [kind, number @ ..] = order;
        match (kind, u64::from_ne_bytes(number)) {
            (GROUP, leader) => group = Some(Group(Pid::from_raw(leader as i32))),
            (GRACE_MS, millis) => grace = Duration::from_millis(millis),
            (DEADLINE, moment) => deadline = Moment(moment),
            _ => return ExitCode::SUCCESS,
        }
    }
    let is_gone = group.is_none_or(|group| group.end(deadline.min(Moment::now() + grace)));
    if is_gone { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
