//! `dlock run` inside `dlock run`.

use std::fs;

use crate::site::Site;

#[test]
fn a_name_that_an_ancestor_holds_is_entered() {
    let site = Site::single();
    fs::write(site.path("inner"), "dlock run y dlock run -n x printenv DLOCK_TOKEN").unwrap();
    let out = site.sh("dlock run x -c 'echo $DLOCK_TOKEN; sh inner; sh inner'").exits(0).out;
    assert_eq!(out, out[..=out.find('\n').unwrap()].repeat(3));
    site.sh("dlock run x dlock run -n -s x sh -c 'exit 7'").exits(7);
    site.sh("dlock run --permits 1 x dlock run -n --permits 1 x true").exits(0);
    site.sh("dlock run x dlock run -n x no-such-program").exits(127);
}

#[test]
fn only_the_other_names_are_taken_and_released() {
    let list = "dlock ls | cut -c 1 | tr -d \"\\n\"";
    let site = Site::single();
    fs::write(site.path("inner"), format!("dlock run -n x --and y -c '{list}'; {list}")).unwrap();
    site.sh("dlock run x sh inner").exits(0).prints("NxyNx");
}

#[test]
fn a_reader_cannot_become_a_writer() {
    Site::single().sh("dlock run -s x dlock run x true").exits(64).mentions("another way");
}

#[test]
fn options_that_cannot_work_inside_a_run_are_not_passed_over() {
    let site = Site::single();
    site.sh("dlock run x dlock run --once-per 1h x true").exits(64).mentions("another name");
    site.sh("dlock run x dlock run --max-hold 1h x true").exits(0).mentions("no effect");
}

#[test]
fn a_hold_that_has_ended_is_not_entered() {
    let site = Site::single();
    site.sh("dlock run x -c 'echo \"$DLOCK_HELD\" >held'").exits(0);
    let _later = site.hold("x");
    site.sh("DLOCK_HELD=$(cat held) dlock run x echo entered").exits(75).omits("entered");
}

#[test]
fn the_same_name_elsewhere_is_another_lock() {
    let site = Site::single();
    for options in ["--prefix other:", "--plain"] {
        site.sh(&format!("dlock run x dlock run {options} x true")).exits(0);
        let _holder = site.hold(&format!("{options} x"));
        site.sh(&format!("dlock run x dlock run -n {options} x true")).exits(1);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_daemon_that_has_left_the_session_does_not_enter() {
    Site::single().sh("dlock run x setsid -w dlock run -n x true").exits(1);
}
