//! One crontab on every host.

use nix::sys::signal::Signal::SIGKILL;
use serde_json::json;

use crate::site::{Site, eventually};

#[test]
fn once_records_only_success() {
    let site = Site::single();
    site.sh("dlock run --once-per 1h job -c 'echo ran; exit 3'").exits(3).prints("ran\n");

    let interrupted = site.start(
        "exec dlock run --once-per 1h job -c 'trap \"exit 0\" TERM; echo started; sleep 600 & wait'",
    );
    interrupted.await_start();
    site.sh("dlock run --once-per 1h job echo ran").exits(0).prints("");
    interrupted.stop();

    site.sh("dlock run --once-per 1h job echo ran").exits(0).prints("ran\n");
    site.sh("dlock run --once-per 1h job echo ran").exits(0).prints("");
    site.sh("dlock run --once-per 1h -E 4 job echo ran").exits(4).prints("");
}

#[test]
fn once_runs_again_in_the_next_period() {
    let site = Site::single();
    let has_run = || site.sh("dlock run --once-per 1s job echo ran").exits(0).out == "ran\n";
    assert!(has_run());
    eventually("the next run", has_run);
}

#[test]
fn a_standby_takes_over_from_a_runner_that_dies() {
    let site = Site::single();
    let runner = site.hold("--once-per 1h --lease 3s job");
    site.sh("dlock run --once-per 1h -w 0.2 job echo ran").exits(0).prints("");
    let standbys = [(); 2].map(|()| site.start("dlock run --once-per 1h -w 1m job echo ran"));
    site.await_waiters("job", 2);
    runner.signal(SIGKILL);
    assert_eq!(standbys.map(|it| it.finish().exits(0).out).concat(), "ran\n");
}

#[test]
fn a_job_that_must_not_be_retried_is_not() {
    let site = Site::single();
    site.sh("dlock run --once-per 1h --no-retry fails false").exits(1);
    let runner = site.hold("--once-per 1h --no-retry --lease 3s dies");
    runner.signal(SIGKILL);
    eventually("the end of its lease", || site.status("dies")["kind"] == "once");
    for name in ["fails", "dies"] {
        site.sh(&format!("dlock run --once-per 1h -w 1m {name} echo ran")).exits(0).prints("");
    }
    site.sh("dlock show dies").mentions("no end is known");
}

#[test]
fn show_has_the_last_run_and_ls_hides_its_record() {
    let site = Site::single();
    assert!(site.status("job")["last_run"].is_null());
    for code in [3, 0] {
        let job = site
            .start(&format!("exec dlock run --once-per 1h --label report job -c 'exit {code}'"));
        let pid = job.pid();
        job.finish().exits(code);
        let run = &site.status("job")["last_run"];
        assert_eq!(
            json!([run["pid"], run["exit_code"], run["succeeded"]]),
            json!([pid, code, code == 0])
        );
        let [started, host] = ["started", "host"].map(|field| run[field].as_str().unwrap());
        let age = humantime::parse_rfc3339(started).unwrap().elapsed().unwrap();
        assert!(age.as_secs() < 60);
        site.sh("dlock show job")
            .mentions(&format!("{started} by {host}:{pid} (report), exit code {code}"));
    }
    site.sh("dlock ls; dlock ls --json").prints("[]\n");
    site.sh("dlock ls --all").mentions("job   once");
    site.sh("dlock unlock --force job").exits(0).mentions("done by");
    site.sh("dlock run --once-per 1h job echo ran").prints("ran\n");
}

#[test]
fn a_tick_behind_one_that_hangs_is_no_silent_success() {
    let site = Site::single();
    let hung = site.hold("--once-per 1s job");
    eventually("the next tick", || site.status("job")["holders"][0]["age_ms"].as_u64() > Some(900));
    for options in ["", "-w 0.1"] {
        let tick = site.sh(&format!("dlock run --once-per 1s {options} job echo ran"));
        assert_eq!(tick.exits(1).mentions(&hung.pid().to_string()).out, "");
    }
}

#[test]
fn max_hold_ends_a_job_that_hangs() {
    let site = Site::single();
    for (options, name) in [("", "x"), ("--once-per 1h", "job")] {
        let script = "trap \"echo termed; exit 0\" TERM; sleep 600 & wait";
        site.sh(&format!("dlock run {options} --max-hold 1s {name} -c '{script}'"))
            .exits(75)
            .mentions("termed")
            .mentions("--max-hold");
        assert_eq!(site.count(name, "holders"), 0);
    }
    assert_eq!(site.status("job")["last_run"]["exit_code"], 75);
    site.sh("dlock run --max-hold 1m x sleep 0.3").exits(0);
}
