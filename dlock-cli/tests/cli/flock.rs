//! What `dlock run` has in common with flock(1).

use std::time::{Duration, Instant};

use crate::site::Site;

#[test]
fn input_output_and_exit_code_pass_through() {
    let site = Site::single();
    let outcome = site.sh("echo in | dlock run x -- sh -c 'cat; echo err >&2; exit 7'").exits(7);
    assert_eq!((&*outcome.out, &*outcome.err), ("in\n", "err\n"));
    site.sh("dlock run x -c 'kill -KILL $$'").exits(137).prints("");
    site.sh("dlock run x -c 'kill -PIPE $$'").exits(141).prints("");
}

#[test]
fn arguments_reach_the_command_untouched() {
    let site = Site::single();
    site.sh("dlock run x printf '%s|' -n --url '$HOME *' ''").prints("-n|--url|$HOME *||");
    site.sh(r#"dlock run x -- test "$(printf '\377')" != ''"#).exits(0);
    site.sh("dlock run x -n -- echo options may follow the name").exits(0);
    site.sh("dlock run -- -x printenv DLOCK_NAME").prints("-x\n");
}

#[test]
fn a_script_goes_to_the_users_shell() {
    let site = Site::single();
    site.sh("dlock run x -c 'echo $0'").prints("/bin/sh\n");
    site.sh("SHELL=echo dlock run x --command 'a b'").prints("-c a b\n");
    site.sh("dlock run x -c true extra").exits(64);
}

#[test]
fn the_command_learns_its_name_and_a_rising_token() {
    let site = Site::single();
    let token = || -> u64 {
        let out = site.sh("dlock run 'a b' -c 'echo $DLOCK_NAME=$DLOCK_TOKEN'").out;
        out.strip_prefix("a b=").unwrap().trim().parse().unwrap()
    };
    assert!(token() < token());
}

#[test]
fn a_busy_lock_is_a_silent_failure() {
    let site = Site::single();
    let _holder = site.hold("x");
    for options in ["-n", "--nb", "--nonblock", "-w 0", "--wait .05", "-n -w 1h", "-xn", "-e -n"] {
        site.sh(&format!("dlock run {options} x echo ran")).exits(1).prints("");
    }
    site.sh("dlock run -n -E 0 x echo ran").exits(0).prints("");
    site.sh("dlock run -n --verbose x true").exits(1).mentions("held by");

    let started = Instant::now();
    site.sh("dlock run --timeout 0.7 --conflict-exit-code 9 x echo ran").exits(9).prints("");
    assert!(started.elapsed() >= Duration::from_millis(700));
}

#[test]
fn a_command_that_cannot_start_frees_the_lock() {
    let site = Site::single();
    site.sh("dlock run x no-such-program").exits(127).mentions("no-such-program");
    site.sh("dlock run -n x /").exits(126);
    site.sh("dlock run -n x true").exits(0);
}

#[test]
fn bad_usage_names_its_cause() {
    let site = Site::single();
    for (arguments, cause) in [
        ("x", "<COMMAND>"),
        ("'' true", "name"),
        ("-w soon x true", "90s"),
        ("-w -1 x true", "90s"),
        ("-E 256 x true", "255"),
        ("--lease 1ms x true", "lease"),
        ("--once-per 1h x --and y true", "--and"),
        ("--plain --redisson x true", "--plain"),
        ("--ticket x true", "damaged"),
        ("--permits 0 x true", "--permits"),
        ("-s --permits 2 x true", "--permits"),
        ("--no-retry x true", "--once-per"),
        ("--max-hold 0 x true", "--max-hold"),
    ] {
        site.sh(&format!("dlock run {arguments}")).exits(64).mentions(cause);
    }
}

#[test]
fn help_completions_and_man_pages_cover_the_subcommands() {
    let site = Site::single();
    site.sh("dlock run --help").exits(0).mentions("Examples:");
    for shell in ["bash", "zsh", "fish"] {
        site.sh(&format!("dlock completions {shell}")).exits(0).mentions("once-per");
    }
    site.sh("dlock man").exits(0).mentions(".TH dlock");
    site.sh("dlock man pages && cat pages/dlock-run.1").exits(0).mentions(r"once\-per");
}
