//! At an interactive shell, on a pseudo-terminal.

use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use pty_process::Size;
use pty_process::blocking::{Command, Pty, open};

use crate::site::{Site, eventually};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";
/// Its output differs from the echo of what is typed.
const ASK: &str = r#"echo $$ >child; echo rea""dy; read answer </dev/tty; echo "got:$answer""#;

pub struct Shell {
    terminal: Arc<Pty>,
    unread: Arc<Mutex<String>>,
    process: Child,
}

impl Shell {
    pub fn start(site: &Site) -> Self {
        let (terminal, device) = open().unwrap();
        terminal.resize(Size::new(24, 120)).unwrap();
        let shell = Command::new("bash").args(["--norc", "--noediting", "-i"]).env_clear();
        let shell = shell.envs(site.environment()).env("TERM", "xterm").env("PS1", "prompt>");
        let process = shell.env("HOME", site.path("")).current_dir(site.path("")).spawn(device);
        let (terminal, unread) = (Arc::new(terminal), Arc::<Mutex<String>>::default());
        let (source, sink) = (terminal.clone(), unread.clone());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = (&*source).read(&mut bytes) {
                sink.lock().unwrap().push_str(&String::from_utf8_lossy(&bytes[..count]));
            }
        });
        let shell = Self { terminal, unread, process: process.unwrap() };
        shell.expect("prompt>");
        shell
    }

    pub fn press(&self, keys: &str) -> &Self {
        (&*self.terminal).write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn enter(&self, line: &str) -> &Self {
        self.press(line).press("\n")
    }

    /// Reads up to the end of `text`.
    #[track_caller]
    pub fn expect(&self, text: &str) -> &Self {
        eventually(text, || {
            let mut unread = self.unread.lock().unwrap();
            unread.find(text).map(|at| unread.drain(..at + text.len()).count()).is_some()
        });
        self
    }

    #[track_caller]
    pub fn expect_exit(&self, code: u8) {
        self.expect("prompt>").enter("echo code=$?.").expect(&format!("code={code}."));
        self.expect("prompt>");
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("unread on the terminal: {:?}", self.unread.lock().unwrap());
        }
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[test]
fn a_command_reads_the_terminal_and_gives_it_back() {
    let site = Site::single();
    let shell = Shell::start(&site);
    std::fs::write(site.path("ask"), ASK).unwrap();
    for line in ["dlock run x sh ask", "dlock run x sh ask | cat", "dlock run x nothing; sh ask"] {
        shell.enter(&format!("sh -c '{line}; read more; echo then:$more'")).expect("ready");
        shell.enter("yes").expect("got:yes").enter("no").expect("then:no").expect_exit(0);
    }
}

#[test]
fn a_pager_keeps_the_terminal() {
    let site = Site::single();
    let shell = Shell::start(&site);
    shell.enter(&format!("dlock run x yes | sh -c 'read first; {ASK}'")).expect("ready");
    shell.enter("q").expect("got:q").expect_exit(0);
}

#[test]
fn ctrl_c_ends_the_command_and_the_script_around_it() {
    let site = Site::single();
    let shell = Shell::start(&site);
    std::fs::write(site.path("ask"), ASK).unwrap();
    shell.enter("bash -c 'while :; do dlock run x sh ask; done'").expect("ready");
    shell.press(CTRL_C).expect_exit(130);
    site.sh("dlock run -n x true").exits(0);
}

#[test]
fn ctrl_z_and_fg_work() {
    let site = Site::single();
    let shell = Shell::start(&site);
    for pipe in ["", "| cat"] {
        shell.enter(&format!("dlock run x -c '{ASK}' {pipe}")).expect("ready");
        shell.press(CTRL_Z).expect("resume within").expect("prompt>");
        eventually("the command's stop", || site.process("child").is_stopped());
        shell.enter("fg").enter("back").expect("got:back").expect_exit(0);
    }
}

#[test]
fn a_suspended_command_dies_with_its_lock() {
    let site = Site::single();
    let shell = Shell::start(&site);
    shell.enter(&format!("dlock run --lease 3 x -c '{ASK}'")).expect("ready");
    shell.press(CTRL_Z).expect("prompt>");
    site.sh("dlock run x -c 'ps -o stat= -p $(cat child) | grep -v Z'").prints("");
    shell.enter("fg").expect("not renewed").expect_exit(75);
}

#[test]
fn an_orphan_that_needs_the_terminal_is_hung_up() {
    let site = Site::single();
    let shell = Shell::start(&site);
    let script = format!("until [ -e orphaned ]; do sleep 0.05; done; {ASK}");
    shell.enter(&format!("(dlock run x -c '{script}' &); touch orphaned"));
    shell.expect("needs the terminal");
    site.sh("dlock run -w 20 x true").exits(0);
}

#[test]
fn a_wait_shows_the_holder_and_the_place_in_line() {
    let site = Site::single();
    let (holder, _first) = (site.hold("--label backup x"), site.queue("x"));
    site.await_waiters("x", 1);
    let shell = Shell::start(&site);
    shell.enter("dlock run x true").expect("2 of 2 in line");
    shell.expect(&format!(":{} (backup)", holder.pid())).press(CTRL_C).expect_exit(130);
}

#[test]
fn a_wait_in_a_pause_says_why() {
    let site = Site::single();
    site.pause_grants("1h");
    let shell = Shell::start(&site);
    for options in ["", "--once-per 1h"] {
        shell.enter(&format!("dlock run {options} x true")).expect("new locks are paused for");
        shell.expect("may have lost data").press(CTRL_C).expect_exit(130);
    }
}

#[test]
fn top_follows_the_locks_and_restores_the_terminal() {
    let site = Site::single();
    site.sh("dlock top").exits(64).mentions("terminal");
    let shell = Shell::start(&site);
    shell.enter("dlock top -d 0.1").expect("contended");
    let _holder = site.hold("'QZ\x07XJ'");
    shell.expect(r"QZ\u{7}XJ").press("q").expect("\x1b[?1049l").expect_exit(0);
}
