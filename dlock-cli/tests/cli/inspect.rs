//! `dlock ls` and `dlock show`.

use futures::executor::block_on;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::site::Site;

#[test]
fn holders_and_waiters_are_shown() {
    let site = Site::single();
    let (holder, waiter) = (site.hold("--label backup x"), site.queue("x"));
    site.await_waiters("x", 1);
    let status = site.status("x");
    let (first, second) = (&status["holders"][0], &status["waiters"][0]);
    assert_eq!(
        json!([status["kind"], first["pid"], first["label"], second["pid"], second["label"]]),
        json!(["mutex", holder.pid(), "backup", waiter.pid(), "sh"])
    );
    assert!((10_000..=30_000).contains(&first["lease_left_ms"].as_u64().unwrap()));

    let process = format!("{}:{}", first["host"].as_str().unwrap(), holder.pid());
    site.sh("dlock ls").mentions(&process).mentions(&first["token"].to_string());
    site.sh("dlock show x").mentions(&process).mentions("waiter 1");
    site.sh("dlock show y").exits(0).prints("y: free\n");
    site.sh("dlock ls 'y*'; dlock ls --json 'y*'").prints("[]\n");
}

#[test]
fn names_and_labels_cannot_drive_the_terminal() {
    let (site, text) = (Site::single(), "é\x1b[2J\n\t\u{9b}\u{202e}\x7f");
    let _holder = site.hold(&format!("--label '{text}' '{text}'"));
    let escaped = r"é\u{1b}[2J\n\t\u{9b}\u{202e}\u{7f}";
    let listed = site.sh("dlock ls --json").omits("\u{9b}").omits("\u{202e}").omits("\x7f");
    assert_eq!(serde_json::from_str::<Value>(&listed.out).unwrap()[0]["name"], text);
    for command in ["ls".into(), format!("show '{text}'"), format!("unlock --force '{text}'")] {
        let outcome = site.sh(&format!("dlock {command}"));
        assert_eq!(outcome.exits(0).omits("\x1b").out.matches(escaped).count(), 2);
    }
}

#[test]
fn a_long_list_is_whole_and_survives_a_closed_pipe() {
    let site = Site::single();
    let locks = dlock::builder(&site.urls[0]).connect_blocking().unwrap();
    let taking = (0..3000).map(|number| locks.mutex(format!("lock:{number}")).lock());
    let _guards = block_on(try_join_all(taking)).unwrap();
    assert_eq!(site.sh("dlock ls").out.lines().count(), 3001);
    for options in ["", "--json"] {
        site.sh(&format!("(dlock ls {options}; echo $? >code) | true; cat code")).prints("0\n");
    }
}
