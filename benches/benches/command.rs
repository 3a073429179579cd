//! The `dlock` command, from its start to its exit, at a usual size and at a large one.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use criterion::{BenchmarkId, SamplingMode, criterion_main};
use dlock::blocking::Block;
use dlock::{Client, Guard};
use dlock_benches::brief_criterion;
use dlock_benches::program::target_dir;
use dlock_testkit::Server;
use futures::future::try_join_all;
use xshell::{Shell, cmd};

const HOUR: Duration = Duration::from_secs(3600);

/// An empty server, and the command and a client on it.
struct Site {
    program: PathBuf,
    server: Server,
    locks: Client,
}

/// Prepares a site for a size, and gives the work that is timed.
type Case = fn(&Site, usize) -> Result<Work<'_>>;
type Work<'a> = Box<dyn FnMut() -> Result<String> + 'a>;

const CASES: [(&str, [usize; 2], Case); 9] = [
    ("run_with_names", [1, 1000], |site, names| {
        repeat(site, format!("run {} -- true", and(names)))
    }),
    ("run_plain_with_names", [1, 1000], |site, names| {
        repeat(site, format!("run --plain {} -- true", and(names)))
    }),
    ("run_shared_among_readers", [1, 1000], run_shared_among_readers),
    ("runs_inside_each_other", [2, 20], |site, depth| {
        repeat(site, format!("{}run a -- true", "run a -- dlock ".repeat(depth - 1)))
    }),
    ("tick_among_records", [100, 100_000], tick_among_records),
    ("acquire_run_extend_and_release_of_names", [1, 1000], pipeline_of_names),
    ("ls_of_locks", [100, 10_000], ls_of_locks),
    ("ls_among_records", [100, 100_000], |site, records| {
        site.record(records).and_then(|()| repeat(site, "ls".into()))
    }),
    ("ls_waiting_with_a_cycle_of_processes", [10, 1000], ls_with_a_cycle),
];

fn time_commands() {
    let shell = Shell::new().expect("there is a working directory");
    cmd!(shell, "cargo build --release --package dlock-cli").run().expect("the command builds");
    let mut criterion = brief_criterion(Duration::from_millis(300));
    for (title, sizes, case) in CASES {
        let mut group = criterion.benchmark_group(title);
        group.sampling_mode(SamplingMode::Flat);
        for size in sizes {
            let site = Site::start().expect("a server starts");
            let mut work = None;
            group.bench_function(BenchmarkId::from_parameter(size), |bencher| {
                let work = work.get_or_insert_with(|| case(&site, size).expect("it is prepared"));
                bencher.iter(|| work().expect("it succeeds"));
            });
        }
    }
}

impl Site {
    fn start() -> Result<Self> {
        let server = Server::start()?;
        let locks = dlock::blocking::connect(server.url())?;
        Ok(Self { program: target_dir().join("release/dlock"), server, locks })
    }

    /// Returns what the command has printed.
    fn run(&self, arguments: &str) -> Result<String> {
        let program = self.program.to_string_lossy();
        let words = arguments.split(' ').map(|word| if word == "dlock" { &program } else { word });
        let mut command = Command::new(&self.program);
        command.args(words).env("DLOCK_URL", self.server.url()).stdin(Stdio::null());
        let output = command.output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
    }

    fn record(&self, records: usize) -> Result<()> {
        let record = |number| async move {
            let once = self.locks.once(format!("order:{number}"), HOUR);
            once.run(|_| async { Ok::<_, dlock::Error>(()) }).await
        };
        for from in (0..records).step_by(1000) {
            drop(try_join_all((from..records.min(from + 1000)).map(record)).block()?);
        }
        Ok(())
    }

    /// Runs the command again and again while `guards` are held.
    fn repeat_under(&self, guards: Vec<Guard>, arguments: &'static str) -> Result<Work<'_>> {
        Ok(Box::new(move || {
            ensure!(guards.iter().all(|guard| guard.is_held()), "a hold was lost");
            self.run(arguments)
        }))
    }
}

fn repeat(site: &Site, arguments: String) -> Result<Work<'_>> {
    Ok(Box::new(move || site.run(&arguments)))
}

fn and(names: usize) -> String {
    (0..names).map(|number| format!("name:{number}")).collect::<Vec<_>>().join(" --and ")
}

fn run_shared_among_readers(site: &Site, readers: usize) -> Result<Work<'_>> {
    let read = |number| site.locks.rwlock("a").read().label(format!("reader {number}"));
    site.repeat_under(try_join_all((0..readers).map(read)).block()?, "run -s a -- true")
}

fn tick_among_records(site: &Site, records: usize) -> Result<Work<'_>> {
    let mut job = site.record(records).map(|()| 0)?;
    Ok(Box::new(move || {
        job += 1;
        site.run(&format!("run --once-per 1h job:{job} -- true"))
    }))
}

fn pipeline_of_names(site: &Site, names: usize) -> Result<Work<'_>> {
    Ok(Box::new(move || {
        let ticket = site.run(&format!("acquire {} --for 1m", and(names)))?;
        site.run(&format!("run --ticket {} -- true", ticket.trim()))?;
        site.run(&format!("extend {} --for 2m", ticket.trim()))?;
        site.run(&format!("release {}", ticket.trim()))
    }))
}

fn ls_of_locks(site: &Site, locks: usize) -> Result<Work<'_>> {
    let all = site.locks.multi((0..locks).map(|number| format!("name:{number}")));
    site.repeat_under(vec![all.lock().block()?], "ls")
}

/// The labels make one client look like the nested runs of many processes.
fn ls_with_a_cycle(site: &Site, processes: usize) -> Result<Work<'_>> {
    let lock = |name: usize, process: usize| {
        site.locks.mutex(format!("name:{name}")).lock().label(format!("job, inside {process}"))
    };
    let guards = try_join_all((0..processes).map(|it| lock(it, it))).block()?;
    let mut waits: Vec<_> = (0..processes).map(|it| lock((it + 1) % processes, it)).collect();
    waits.iter_mut().for_each(|wait| drop(futures::FutureExt::now_or_never(wait)));
    // Younger waits are not counted.
    std::thread::sleep(Duration::from_millis(1200));
    Ok(Box::new(move || {
        let (printed, _kept) = (site.run("ls --waiting")?, (&guards, &waits));
        ensure!(printed.contains("possible deadlock"), "no cycle was found");
        Ok(printed)
    }))
}

criterion_main!(time_commands);
